"""Whether a set of tensors is exactly what a skeleton needs."""

from collections.abc import Mapping

from bitkiln.model import internals
from bitkiln.model.names import Names
from bitkiln.records.tensors import FLOATS, TensorInfo


def first_misfit(names: Names, infos: Mapping[str, TensorInfo]) -> str | None:
    """The first missing or misshapen tensor, in words; None when all fit. Extras are no fault."""
    if missing := missing_paths(names):
        more = f" and {len(missing) - 1:,} more tensors are" if len(missing) > 1 else " is"
        return f"{missing[0]}{more} missing"
    for path, keys in names.keys.items():
        wanted = names.skeleton.tensors[path]
        for key in keys:
            if wanted.is_floating_point() and wanted.ndim > 1 and infos[key].dtype not in FLOATS:
                return f"{key} holds {infos[key].dtype} values and not floating-point weights"
        if names.expert_of(keys[0]):
            shapes = {infos[key].shape for key in keys}
            if sum(infos[key].numel for key in keys) != wanted.numel() or len(shapes) > 1:
                return f"the experts behind {path} do not add up to {list(wanted.shape)}"
        elif keys[0] not in names.converted:
            if len(keys) > 1:
                return f"{keys[0]} and {keys[1]} are two copies of one parameter"
            if (shape := infos[keys[0]].shape) != tuple(wanted.shape):
                return f"{keys[0]} is {list(shape)} and the model needs {list(wanted.shape)}"
    return None


def missing_paths(names: Names) -> list[str]:
    skeleton = names.skeleton
    supplied = {skeleton.ties.get(path, path) for path in names.keys}
    # A key that the loader splits is listed under the first of the siblings that it fills.
    split = {
        path.rsplit(".", 2)[0]
        for key in names.converted
        if not names.expert_of(key) and (path := names.paths[key])
    }
    return [
        path
        for path, _ in skeleton.module.named_parameters(remove_duplicate=False)
        if skeleton.ties.get(path, path) not in supplied
        and path.rsplit(".", 2)[0] not in split
        and not internals.may_be_missing(skeleton.module, path)
        # Encoders are often saved without these two, which inference does not use.
        and "pooler" not in path.split(".")
        and not path.endswith("masked_spec_embed")
    ]
