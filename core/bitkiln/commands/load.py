"""Loading a whole model through transformers, to use it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from bitkiln.commands.temporary_model import TemporaryModel, temporary_model
from bitkiln.model.adapter.adapter import Adapter
from bitkiln.model.config import without_redirects
from bitkiln.model.experts import has_experts
from bitkiln.model.skeleton import CAUSAL, VISION_LANGUAGE
from bitkiln.numerics.dtypes import TORCH_DTYPES
from bitkiln.numerics.matmul import fast_at_bf16
from bitkiln.planning.cost.devices import choose_device
from bitkiln.records import types
from bitkiln.records.access import Access
from bitkiln.records.errors import BitkilnError
from bitkiln.records.events import Emit, ignore
from bitkiln.records.recipe import Recipe
from bitkiln.storage.tensors.safetensors import read_header
from bitkiln.storage.text_files import has_tokenizer, read_json, write_json

_NARROW = (torch.bfloat16, torch.float16)


def load_model(source: str, recipe: Recipe, access: Access, device: str) -> tuple[Any, Any]:
    """`recipe.type` is what to quantize to while loading."""
    if types.TYPES[recipe.type].format not in (types.BITSANDBYTES, types.DENSE):
        raise BitkilnError(
            f"transformers cannot quantize to {recipe.type} while loading. Use nf4, fp4 or int8."
        )
    with temporary_model(source, access, recipe) as temporary:
        return load_temporary(temporary, recipe, device, ignore)


def load_temporary(
    temporary: TemporaryModel, recipe: Recipe, device: str, emit: Emit
) -> tuple[Any, Any]:
    source, on_cpu = temporary.source, choose_device(device) == "cpu"
    checkpoint = source.checkpoint
    if checkpoint.rounded and recipe.type != "none":
        raise BitkilnError(f"{temporary.name} is already quantized. Load it without `quantize`.")
    tokenizer = _tokenizer(temporary) if has_tokenizer(temporary.side_files()) else None
    dtype = working_dtype(source.skeleton.dtype, recipe, on_cpu)
    options: dict[str, Any] = {"dtype": dtype, "device_map": "cpu" if on_cpu else "auto"}
    if recipe.type != "none":
        options["quantization_config"] = _bitsandbytes_config(recipe.type, dtype)
    temporary.fetch(emit)
    model_class = type(source.skeleton.module)
    packed = checkpoint.format == types.BITSANDBYTES and _peft_reads(source.adapter)
    if packed or _stock_loader_reads(temporary, on_cpu):
        _link_checkpoint(temporary)
        model = model_class.from_pretrained(temporary.folder, local_files_only=True, **options)
    else:
        state = {key: _cast(source.tensors.read(key), dtype) for key in source.names.paths}
        model = model_class.from_pretrained(
            None, config=source.skeleton.config, state_dict=state, **options
        )
        if model.can_generate() and (temporary.folder / "generation_config.json").exists():
            model.generation_config = transformers.GenerationConfig.from_pretrained(
                temporary.folder
            )
    if packed:
        _compute_in(model, dtype)
    model.name_or_path = model.config.name_or_path = str(
        checkpoint.repo.folder or checkpoint.repo.name
    )
    if source.adapter and packed:
        model = _attach_adapter(model, source.adapter, temporary.folder / "adapter")
    return model.eval(), tokenizer


def working_dtype(stored: str, recipe: Recipe, on_cpu: bool) -> torch.dtype:
    native = stored == "BF16" and fast_at_bf16(torch.device("cpu"))
    widen = recipe.dtype == "auto" and on_cpu and not native
    return torch.float32 if widen else TORCH_DTYPES[stored]


def _compute_in(model: Any, dtype: torch.dtype) -> None:
    """transformers ignores the dtype that it is given for a bitsandbytes checkpoint."""
    for parameter in model.parameters():
        if type(parameter) is torch.nn.Parameter and parameter.dtype in _NARROW:
            parameter.data = parameter.data.to(dtype)
    for layer in model.modules():
        if hasattr(layer, "compute_dtype"):
            layer.compute_dtype = dtype


def _peft_reads(adapter: Adapter | None) -> bool:
    """Whether the adapter consists of only peft's config and weights files."""
    return not adapter or adapter.is_plain


def _stock_loader_reads(temporary: TemporaryModel, on_cpu: bool) -> bool:
    """Whether transformers reads the files correctly. If not, it is given dense tensors."""
    checkpoint = temporary.source.checkpoint
    if temporary.source.tensors is not checkpoint.tensors or not _plain_files(temporary):
        return False
    # transformers misreads some layouts of quantized experts, and says nothing.
    if checkpoint.quantized and has_experts(temporary.source.skeleton):
        return False
    sparse = (checkpoint.quantization.get("sparsity_config") or {}).get(
        "format", "dense"
    ) != "dense"
    # On a CPU transformers would unpack it at the first pass anyway, and to bf16.
    return checkpoint.format == types.DENSE or (
        checkpoint.format == types.COMPRESSED and not sparse and not on_cpu
    )


def _plain_files(temporary: TemporaryModel) -> bool:
    """Whether the weights are safetensors whose keys carry no training wrapper's prefix."""
    files = _weight_files(temporary)
    if not all(file.endswith(".safetensors") for file in files):
        return False
    infos = temporary.source.checkpoint.stored.infos
    return all(key in infos for key in read_header(temporary.repos.model, files[0]))


def _weight_files(temporary: TemporaryModel) -> list[str]:
    stored = temporary.source.checkpoint.stored
    return list(dict.fromkeys(span.file for key in stored.infos for span in stored.spans(key)))


def _link_checkpoint(temporary: TemporaryModel) -> None:
    """Link only the checked files into a folder, so that no config can redirect the loader."""
    checkpoint, folder = temporary.source.checkpoint, temporary.folder
    folder.mkdir(exist_ok=True)
    config = without_redirects(checkpoint.config)
    if checkpoint.quantization:
        config["quantization_config"] = checkpoint.quantization
    write_json(folder / "config.json", config)
    names = {
        file: f"weights-{n}{Path(file).suffix}" for n, file in enumerate(_weight_files(temporary))
    }
    for file, name in names.items():
        (folder / name).symlink_to(checkpoint.repo.local_path(file).resolve())
    stored = checkpoint.stored
    weight_map = {key: names[stored.spans(key)[0].file] for key in stored.infos}
    pickled = not next(iter(names)).endswith(".safetensors")
    index = "pytorch_model.bin.index.json" if pickled else "model.safetensors.index.json"
    write_json(folder / index, {"metadata": {}, "weight_map": weight_map})


def _attach_adapter(model: Any, adapter: Adapter, folder: Path) -> Any:
    """Attach the adapter unmerged, since merging into 4 or 8 bits would round it away."""
    from peft import PeftModel

    folder.mkdir()
    repo, prefix = adapter.repo, adapter.prefix
    write_json(folder / "adapter_config.json", read_json(repo, f"{prefix}adapter_config.json"))
    for file in repo.files:
        if file.startswith(f"{prefix}adapter_model."):
            (folder / file.removeprefix(prefix)).symlink_to(repo.local_path(file).resolve())
    return PeftModel.from_pretrained(model, folder)


def _bitsandbytes_config(kind: str, dtype: torch.dtype) -> Any:
    settings: Mapping[str, Any] = {"load_in_8bit": True}
    if kind != "int8":
        settings = {
            "load_in_4bit": True,
            "bnb_4bit_quant_type": kind,
            "bnb_4bit_use_double_quant": True,
            "bnb_4bit_compute_dtype": dtype,
        }
    return transformers.BitsAndBytesConfig(**settings)


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    # Small tensors are left to the loader, which keeps some of them in fp32.
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.ndim > 1 else tensor


def _tokenizer(temporary: TemporaryModel) -> Any:
    tokenizer = temporary.tokenizer()
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    if temporary.source.skeleton.kind in (CAUSAL, VISION_LANGUAGE):
        tokenizer.padding_side = "left"
    return tokenizer
