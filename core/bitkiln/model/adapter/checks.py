"""Whether an adapter's tensors are complete and fit the base, from headers alone."""

from collections.abc import Mapping

from bitkiln.model.adapter.changes import RIGHT_BASE, Change
from bitkiln.model.adapter.keys import BIAS, MAGNITUDE, TOKENS, WHOLE, A, B, Part
from bitkiln.model.adapter.settings import CONFIG, CORRECT_IT, USE_PEFT, Settings
from bitkiln.records.errors import BitkilnError
from bitkiln.records.tensors import FLOATS, TensorInfo

Shape = tuple[int, ...]
Infos = Mapping[str, TensorInfo]

SAVE_EMBEDDINGS = (
    "If the vocabulary was resized for training, save the adapter again with "
    "save_embedding_layers=True."
)
_LABELS = {A: "lora_A", B: "lora_B", MAGNITUDE: "lora_magnitude_vector", BIAS: "lora_B.bias"}
_FLAGS = {MAGNITUDE: "use_dora", BIAS: "lora_bias"}


def check_parts(parts: list[Part], settings: Settings, infos: Infos) -> None:
    """Every adapted layer has just the tensors that the settings call for."""
    wanted = {A, B} | {role for role, flag in _FLAGS.items() if getattr(settings, flag)}
    layers: dict[tuple[str, int], set[str]] = {}
    for part in parts:
        if part.role not in WHOLE:
            check_float(part.key, infos[part.key])
        if part.role in _LABELS:
            layers.setdefault((part.owner[:200], part.depth), set()).add(part.role)
    for (layer, _), roles in layers.items():
        if missing := sorted(wanted - roles):
            raise BitkilnError(
                f"The adapter has no {_LABELS[missing[0]]} for {layer}, so it is incomplete or "
                f"does not match its {CONFIG}. Download it again, or save it with save_pretrained."
            )
        if extra := sorted(roles - wanted):
            raise BitkilnError(
                f"The adapter has {_LABELS[extra[0]]} for {layer}, but {_FLAGS[extra[0]]} is off "
                f"in its {CONFIG}. {CORRECT_IT}"
            )
    if not layers:
        raise BitkilnError(
            "The adapter holds no lora_A and lora_B tensors, so it matches no layer. "
            "Save it again with save_pretrained; under DeepSpeed or FSDP, gather it first."
        )


def check_float(key: str, info: TensorInfo) -> None:
    if info.dtype not in FLOATS:
        raise BitkilnError(
            f"{key[:200]} is stored as {info.dtype}, and merging needs 16-bit or 32-bit floats. "
            "Use the unquantized original."
        )


def check_shapes(change: Change, shape: Shape, infos: Infos) -> None:
    """`shape` is that of the parameter."""
    keys = change.keys
    wanted = {key: shape for key in (change.whole, keys.get(BIAS)) if key}
    if A in keys:
        wanted |= _factor_shapes(change, shape, infos)
    if TOKENS in keys:
        _check_tokens(change, shape)
        wanted[keys[TOKENS]] = (len(change.tokens), *shape[1:])
    for key, expected in wanted.items():
        if (found := infos[key].shape) != expected:
            hint = f" {SAVE_EMBEDDINGS}" if "embed" in key or "lm_head" in key else ""
            raise BitkilnError(
                f"The adapter's tensor {key[:200]} has the shape {list(found)}, and the base "
                f"needs {list(expected)}. {RIGHT_BASE}{hint}"
            )


def is_stacked(change: Change, shape: Shape, infos: Infos) -> bool:
    """Whether the factors hold one pair for each expert of a fused parameter."""
    return A in change.keys and len(shape) == 3 and len(infos[change.keys[A]].shape) == 2


def _factor_shapes(change: Change, shape: Shape, infos: Infos) -> dict[str, Shape]:
    if len(shape) < 2:
        raise BitkilnError(f"The adapter's {change.label} matches no matrix. {RIGHT_BASE}")
    experts = shape[0] if is_stacked(change, shape, infos) else 1
    matrix = shape[1:] if is_stacked(change, shape, infos) else shape
    outputs, inputs, *kernel = matrix[::-1] if change.transposed else matrix
    rank, ones = change.rank * experts, [1] * len(kernel)
    first, second = infos[change.keys[A]].shape, infos[change.keys[B]].shape
    if first[1:] == (inputs, *kernel) and second == (outputs, first[0], *ones) and first[0] != rank:
        raise BitkilnError(
            f"{change.label} has the rank {first[0] / experts:g}, and {CONFIG} gives "
            f"{change.rank}. {CORRECT_IT}"
        )
    shapes = {A: (rank, inputs, *kernel), B: (outputs, rank, *ones)}
    shapes[MAGNITUDE] = (1, outputs, *ones) if kernel else (outputs,)
    return {change.keys[role]: shapes[role] for role in shapes if role in change.keys}


def _check_tokens(change: Change, shape: Shape) -> None:
    tokens = change.tokens
    if A in change.keys:
        raise BitkilnError(
            f"The layer of {change.label} has both LoRA and trainable tokens, which bitkiln "
            f"does not combine. {USE_PEFT}"
        )
    if not tokens or len(set(tokens)) < len(tokens):
        raise BitkilnError(
            f"trainable_token_indices in {CONFIG} must name each row of "
            f"{change.keys[TOKENS][:200]} once. {CORRECT_IT}"
        )
    if max(tokens) >= shape[0]:
        raise BitkilnError(
            f"The adapter trains token {max(tokens)}, and the base has {shape[0]} tokens. "
            f"{SAVE_EMBEDDINGS}"
        )
