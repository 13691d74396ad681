"""Checkpoints that transformers loads: their config, their check and their snippet."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from bitkiln.formats import vllm
from bitkiln.formats.base import Codec, expect, failed, kept
from bitkiln.formats.reading.source import Model
from bitkiln.formats.shards import Shards
from bitkiln.formats.snippets import SENTENCE_TRANSFORMERS, snippet
from bitkiln.model import classes
from bitkiln.model.config import without_redirects
from bitkiln.model.names import Names, first_misfit, unused_weights
from bitkiln.model.skeleton import Skeleton
from bitkiln.records import tasks
from bitkiln.records.plan import Plan, Weight
from bitkiln.records.tensors import CONFIG_NAMES, TensorInfo
from bitkiln.storage.text_files import parse_json

Quantization = Mapping[str, Any]


class HfCheckpoint(Shards[Model]):
    source_type = Model
    text_tensor = "\0"
    """A substring of the names of tensors that hold JSON text, whose length varies."""

    @cached_property
    def library(self) -> str:  # type: ignore[override]
        """The source's library, if that is known to load the output."""
        task, beside = self.source.task, self.source.beside
        if task not in (tasks.EMBEDDING, tasks.RANKING, tasks.ENTAILMENT):
            return "transformers"
        named = beside.card().get("library_name")
        usual = task is tasks.RANKING or bool(beside.modules)
        theirs = named == SENTENCE_TRANSFORMERS or (usual and named != "transformers")
        return SENTENCE_TRANSFORMERS if theirs else "transformers"

    def quantization_config(self, weights: Sequence[Weight]) -> dict[str, Any] | None:
        return None

    def loaded_codec(
        self, quantization: Quantization, skeleton: Skeleton, module: str, weight: Weight | None
    ) -> Codec | None:
        """The codec that a loader expects of a layer under the written config. None for dense.

        A tied layer has no `weight`. By default it is the plan's codec.
        """
        return self.codec(weight) if weight and weight.codec else None

    @property
    def _foreign_classes(self) -> list[str]:
        """The source's `architectures`, if its own code or another library picks a class by it."""
        source, config = self.source, self.source.checkpoint.config
        named = classes.declared(config)
        unknown = not classes.stock_class(named, source.skeleton.model_type)
        has_more = unknown and unused_weights(source.names, source.tensors.infos)
        return named if has_more or classes.declares_own_class(config) else []

    def config(self, plan: Plan) -> dict[str, Any]:
        source, dtype = self.source, CONFIG_NAMES[self.source.dtype]
        config = _with_dtype(without_redirects(source.config), dtype) | {"dtype": dtype}
        if not source.skeleton.remote:
            config["architectures"] = self._foreign_classes or [source.skeleton.architecture]
        if quantization := self.quantization_config(plan.weights):
            config["quantization_config"] = quantization
        return config

    def check(self, plan: Plan, folder: Path, written: Mapping[str, TensorInfo]) -> list[str]:
        config = parse_json((folder / "config.json").read_bytes(), "config.json")
        quantization = config.pop("quantization_config", {})
        if self._foreign_classes and not self.source.skeleton.remote:
            config["architectures"] = [self.source.skeleton.architecture]
        skeleton = Skeleton(config, self.source.dtype, self.source.code)
        left = dict(written)
        dense: dict[str, TensorInfo] = {}
        fused: dict[str, bool] = {}
        names = Names(skeleton, [weight.key for weight in plan.weights])
        for weight in plan.weights:
            key, codec = weight.key, None
            if weight.action == "drop" or (weight.action == "tie" and key not in left):
                continue
            module = names.module_of(key)
            is_layer = key.endswith("weight") and (module in skeleton.linears or weight.expert)
            if is_layer or weight.codec:
                codec = self.loaded_codec(quantization, skeleton, module, weight)
                if fused.setdefault(vllm.fused_name(module), not codec) != (not codec):
                    raise failed(f"vLLM fuses {module} with a layer in another format")
            for name, info in self.layout(kept(weight, ""), codec).items():
                found = left.pop(name, None)
                expect(name, found, found if found and self.text_tensor in name else info)
            dense[key] = TensorInfo(weight.shape, weight.dtype)
        if left:
            raise failed(f"{next(iter(left))} is unexpected")
        names = Names(skeleton, dense)
        if misfit := first_misfit(names, dense):
            raise failed(misfit)
        for module in skeleton.linears:
            absent = f"{module}.weight" not in names.keys
            if absent and self.loaded_codec(quantization, skeleton, module, None):
                raise failed(f"{module} has no tensors of its own, yet is not marked as dense")
        return []

    def snippet(self, plan: Plan, location: str) -> str:
        return snippet(plan, location, self.source, self.library)


def _with_dtype(config: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    return {
        key: _with_dtype(value, dtype)
        if isinstance(value, dict) and key.endswith(("config", "encoder", "decoder"))
        else dtype
        if key in ("dtype", "torch_dtype")
        else value
        for key, value in config.items()
    }
