"""The two trials of a tiny model, each against transformers' own loader and forward pass."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bitkiln.compat.transformers import build
from bitkiln.formats.encoder import Encoder
from bitkiln.formats.reading.source import Model
from bitkiln.formats.registry import format_for
from bitkiln.formats.vllm.served import Served
from bitkiln.inputs.text.windows import model_inputs
from bitkiln.model.skeleton import Skeleton
from bitkiln.model.stacks import unsplit
from bitkiln.model.walk import supported
from bitkiln.model.walk.replay import BatchState, Replay, first_tensor
from bitkiln.numerics.dtypes import TORCH_DTYPES
from bitkiln.numerics.sparsity import SparsityTally
from bitkiln.planning.assign.weights import decide
from bitkiln.records.errors import BitkilnError
from bitkiln.records.recipe import Recipe
from bitkiln.records.types import BITSANDBYTES
from bitkiln.source.open import open_source
from bitkiln.source.repos import Repos
from bitkiln.storage.repo import FolderRepo
from bitkiln.storage.tensors.source import Chunked

_CPU = torch.device("cpu")
_TOKENS = 24
_WALK_TOLERANCE, _OUTPUT_TOLERANCE = 1e-3, 0.02


class Mismatch(Exception):
    """The tiny model's result is wrong. The message says how, as a clause."""


class Inconclusive(Exception):
    """The tiny model shows nothing about the real one."""


def random_model(config: Mapping[str, Any], dtype: str) -> Any:
    skeleton = Skeleton(config, dtype)
    torch.default_generator.manual_seed(0)
    model = build(type(skeleton.module), skeleton.config, dtype=torch.float32)
    for name, parameter in model.requires_grad_(False).named_parameters():
        # Some start as zeros, or so small that a wrong one would not show.
        if parameter.ndim > 1 and (not parameter.any() or "experts" in name):
            parameter.normal_(0, 0.05)
    return model.eval()


class TinyModel:
    """A random model of `config`, saved in `folder`."""

    def __init__(self, config: Mapping[str, Any], dtype: str, folder: Path) -> None:
        self._folder, self._dtype = folder, TORCH_DTYPES[dtype]
        with _inconclusive():
            model = random_model(config, dtype)
            self._class = type(model)
            model.to(self._dtype).save_pretrained(folder / "source")
            self._source = self._open("source", Recipe(type="none"))
            skeleton = self._source.skeleton
            self._runs = not supported.obstacle(skeleton)
            tokens = torch.arange(4, 4 + 2 * _TOKENS, device=_CPU).view(2, -1)
            self._inputs = model_inputs(tokens, skeleton)
            self._expected = self._output(self._dense_model(self._source, torch.float32))

    def try_walk(self) -> None:
        if self._expected is None:
            raise Inconclusive
        replay = Replay(Skeleton(self._source.config), self._source.tensors, _CPU)
        state = BatchState(self._inputs)
        for index in range(len(replay.blocks)):
            with replay.loaded(index):
                state = replay.step(state)
        _compare(replay.first_output(state), self._expected, _WALK_TOLERANCE)

    def try_output(self, recipe: Recipe) -> None:
        """Write and load an output, and compare it with a dense model of the rounded weights."""
        with _inconclusive(BitkilnError):
            format = format_for(recipe, self._open("source", recipe))
            assert isinstance(format, Served)
            weights = decide(format)
        out = self._folder / recipe.type
        out.mkdir()
        stored = [weight for weight in weights if weight.action in ("keep", "quantize")]
        encoder = Encoder(format, stored, _CPU)
        with format.writer(out / "model.safetensors", stored) as add:
            for weight in stored:
                tensors = (
                    encoder.nearest(weight, SparsityTally())
                    if weight.codec
                    else {weight.key: Chunked.of(format.source.tensors.read(weight.key))}
                )
                add(weight, format.outputs(weight, tensors))
        quantization = {"quantization_config": format.quantization_config(weights)}
        (out / "config.json").write_text(json.dumps(format.source.config | quantization))
        twin = self._dense_model(self._open(recipe.type, Recipe(type="none")), self._dtype)
        model, info = self._class.from_pretrained(out, device_map="cpu", output_loading_info=True)
        for fault, keys in (("finds no", "missing_keys"), ("has no place for", "unexpected_keys")):
            if info[keys]:
                raise Mismatch(f"it {fault} {min(info[keys])}")
        # compressed-tensors unpacks its weights in the first pass.
        if self._output(model) is not None:
            if format.method == BITSANDBYTES:
                # A pass on a CPU with AVX-512 repacks the weights, and `dequantize` misreads them.
                model = self._class.from_pretrained(out, device_map="cpu").dequantize()
            for layer in model.modules():
                layer.quantization_enabled = False
            found, expected = (self._output(torch.nn.Module.float(m)) for m in (model, twin))
            assert found is not None and expected is not None
            _compare(found, expected, _OUTPUT_TOLERANCE)

    def _open(self, name: str, recipe: Recipe) -> Model:
        source = open_source(Repos(FolderRepo(self._folder / name)), recipe, pickles=False)
        assert isinstance(source, Model)
        return source

    def _dense_model(self, source: Model, dtype: torch.dtype) -> Any:
        tensors = unsplit(source.tensors)
        state = {key: tensors.read(key) for key in tensors.infos}
        config = Skeleton(source.config).config
        return self._class.from_pretrained(None, config=config, state_dict=state, dtype=dtype)

    @torch.no_grad()
    def _output(self, model: Any) -> Tensor | None:
        if not self._runs:
            return None
        answer = first_tensor(model(**self._inputs, use_cache=False, return_dict=True)).float()
        if not answer.isfinite().all():
            raise Mismatch("its answers are not finite")
        return answer


def _compare(found: Tensor, expected: Tensor, tolerance: float) -> None:
    # The median, since a last bit can send one token to another expert.
    error = ((found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-20)).median()
    if not error <= tolerance:
        raise Mismatch(f"its answers are {error:.1%} off")


@contextmanager
def _inconclusive(kind: type[Exception] = Exception) -> Iterator[None]:
    try:
        yield
    except kind as error:
        raise Inconclusive from error
