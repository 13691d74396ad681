"""Writing a model as mlx-lm saves one."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from bitkiln.formats import mxfp4
from bitkiln.formats.base import Codec, expect, failed, kept
from bitkiln.formats.mlx import BITS, DEFAULT_GROUP_SIZE, GROUP_SIZES, PROMPT, arrange
from bitkiln.formats.mlx.codecs import Affine
from bitkiln.formats.mlx.config import Settings, is_known
from bitkiln.formats.mlx.families import FAMILIES, WRAPPED
from bitkiln.formats.mlx.read import dense_infos
from bitkiln.formats.reading.source import Model
from bitkiln.formats.shards import Shards
from bitkiln.formats.snippets import repo_line
from bitkiln.model import experts
from bitkiln.model.names import Names, first_misfit
from bitkiln.model.skeleton import Skeleton, within
from bitkiln.records.advice import Message, Use
from bitkiln.records.errors import BitkilnError
from bitkiln.records.plan import Plan, Weight
from bitkiln.records.recipe import Recipe
from bitkiln.records.tensors import FLOATS, TensorInfo
from bitkiln.runtimes import Runnable
from bitkiln.storage.tensors.source import Chunked

_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
_ROUTER_BITS = 8
_MXFP4 = {"group_size": 32, "bits": 4, "mode": "mxfp4"}
_TEMPLATE = "chat_template.jinja"
_SHARED = (
    "architectures",
    "dtype",
    "torch_dtype",
    "tie_word_embeddings",
    "eos_token_id",
    "vocab_size",
)
_SNIPPET = """\
from mlx_lm import generate, load

{repo}
model, tokenizer = load(repo)
prompt = "{prompt}"
if tokenizer.chat_template:
    messages = [{{"role": "user", "content": prompt}}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
print(generate(model, tokenizer, prompt, max_tokens=20))"""
_PICTURE_SNIPPET = """\
from mlx_vlm import apply_chat_template, generate, load

{repo}
model, processor = load(repo)
prompt = apply_chat_template(processor, model.config, "Describe this picture.", num_images=1)
print(generate(model, processor, prompt, ["photo.jpg"], max_tokens=40).text)"""


class Mlx(Shards[Model]):
    source_type = Model
    library = "mlx"
    framework = "mlx"
    roles = ("linear", "expert", "stack", "head", "embedding", "router")

    def __init__(self, recipe: Recipe, source: Model) -> None:
        super().__init__(recipe, source)
        self._settings = Settings(source.skeleton)
        self._family = self._settings.family
        self._tower = None if recipe.text_only else self._settings.tower()
        self._bits, self._group = BITS[recipe.type], recipe.group_size or DEFAULT_GROUP_SIZE
        self._in_mxfp4 = mxfp4.published(source)

    @classmethod
    def obstacle(cls, source: Model) -> str | None:
        skeleton = source.skeleton
        if not is_known(skeleton):
            return (
                f"bitkiln has not seen mlx-lm load {skeleton.architecture}, so it does not write "
                f"it for MLX. It handles the language models of {', '.join(FAMILIES)}"
            )
        ties = _HEAD in {*skeleton.ties, *skeleton.ties.values()}
        setting = Settings(skeleton).obstacle(ties)
        return setting and f"mlx-lm cannot run a {skeleton.model_type} model with {setting}"

    def codecs(self, weight: Weight) -> Sequence[Codec]:
        """A layer that the group size does not divide takes a smaller one."""
        bits = _ROUTER_BITS if weight.role == "router" else self._bits
        groups = (group for group in reversed(GROUP_SIZES) if group <= self._group)
        widths = dict.fromkeys([bits, *(BITS.values() if self.recipe.size else ())])
        return [Affine(width, group, self.source.dtype) for group in groups for width in widths]

    def mix_codecs(self, weight: Weight) -> Sequence[Codec]:
        if weight.role == "router":
            return super().mix_codecs(weight)
        return [codec for codec in self.codecs(weight) if codec.group == weight.group]

    def mix_unit(self, weight: Weight) -> str:
        return self._name(weight)

    def assign(self, weights: Sequence[Weight]) -> list[Weight]:
        weights = super().assign([self._placed(weight) for weight in weights])
        if setting := self._settings.obstacle(self._tied(weights)):
            raise BitkilnError(
                f"This model's head differs from its embedding, and mlx-lm cannot run a "
                f"{self.source.skeleton.model_type} model with {setting}. Use another type."
            )
        dense = {w.bundle for w in weights if w.role == "expert" and w.action == "keep"}
        return [
            kept(weight, "MLX stacks it with an expert that stays dense")
            if weight.role == "expert" and weight.action == "quantize" and weight.bundle in dense
            else weight
            for weight in weights
        ]

    @property
    def rounds_again(self) -> bool:
        return super().rounds_again and not mxfp4.is_all_published(self.source)

    @property
    def keeps_tower(self) -> bool:
        return bool(self._tower)

    @property
    def slides(self) -> bool:
        return self._family.slides

    def side_files(self, names: Collection[str]) -> tuple[set[str], dict[str, str]]:
        # mlx-lm loads every model*.safetensors, and never opens chat_template.json.
        stray = {name for name in names if re.fullmatch(r"model[^/]*\.safetensors", name)}
        beside = self.source.beside
        text = "chat_template.json" in names and beside.json("chat_template.json")
        if not text or _TEMPLATE in names or not isinstance(text.get("chat_template"), str):
            return stray, {}
        own = beside.json("tokenizer_config.json").get("chat_template")
        return stray, {} if own else {_TEMPLATE: text["chat_template"]}

    def notes(self, weights: Sequence[Weight]) -> list[str]:
        notes = self._settings.notes()
        if self._tower:
            alone = (
                "mlx-lm runs its text side" if self._tower.in_mlx_lm else "mlx-lm does not load it"
            )
            notes.append(f"mlx-vlm runs this model with pictures, and {alone}.")
        elif self.source.skeleton.language_model:
            notes.append("The output is this model's text side. It takes no pictures.")
        if finer := [w for w in weights if w.codec and w.group != self._group]:
            notes.append(
                f"Groups of {self._group} do not divide {len(finer)} of the layers, "
                f"{finer[0].module} among them. Those have smaller groups."
            )
        if self.source.dtype == "F32":
            notes.append(
                Message(
                    "The scales are in fp32. ",
                    Use("dtype", "bf16"),
                    " for a smaller, faster model.",
                )
            )
        return notes

    def outputs(self, weight: Weight, tensors: Mapping[str, Chunked]) -> Mapping[str, Chunked]:
        name = self._name(weight)
        if not self._is_text(weight):
            return {name: arrange.channels_last(tensors[weight.key])}
        # A codec's suffix replaces a key's `weight`, or follows a key that has none.
        stem = weight.key.removesuffix("weight")
        by_suffix = {key.removeprefix(stem) or "weight": tensor for key, tensor in tensors.items()}
        if parts := self._in_mxfp4.get(weight.key):
            by_suffix = arrange.mxfp4_tensors(self.source.checkpoint.stored, *parts)
        found: dict[str, Chunked] = {}
        for suffix, tensor in by_suffix.items():
            target = name.removesuffix("weight") + suffix if suffix != "weight" else name
            if expert := self.source.names.expert_of(weight.key):
                found[target] = replace(tensor, slot=(expert[0], self._expert_count))
            elif weight.role == "stack" or (arrange.GATE_UP in name and self._family.fused):
                found |= arrange.unfused(weight, target, tensor, self._family.alternates)
            else:
                found[target] = arrange.converted(name, tensor) if self._family.plus_one else tensor
        twice = self._tower and self._tower.needs_head and self.source.skeleton.ties
        if twice and weight.codec and name.endswith(_EMBEDDING):
            for key, tensor in list(found.items()):
                head = key.replace("model.embed_tokens", "lm_head")
                found[key] = found[head] = replace(tensor, chunks=list(tensor.chunks))
        return found

    def config(self, plan: Plan) -> dict[str, Any]:
        config = self._settings.config(self._tied(plan.weights))
        if self._tower:
            config = self._settings.with_tower(config)
        elif wrapper := self._family.wrapper:
            outer = {name: config[name] for name in _SHARED if name in config}
            config = outer | {"model_type": wrapper, "text_config": config}
        usual = {"group_size": self._group, "bits": self._bits}
        quantization: dict[str, Any] = usual | {"mode": "affine"}
        for weight in plan.quantized:
            if (own := {"group_size": weight.group, "bits": BITS[weight.codec]}) != usual:
                quantization |= {name.rpartition(".")[0]: own for name in self.layout(weight)}
        for weight in (w for w in plan.weights if w.key in self._in_mxfp4):
            quantization |= {name.rpartition(".")[0]: _MXFP4 for name in self.layout(weight)}
        return config | {"quantization": quantization, "quantization_config": quantization}

    def check(self, plan: Plan, folder: Path, written: Mapping[str, TensorInfo]) -> list[str]:
        """The files must be as planned, and must fit their own config when they are read back."""
        planned = self.file_layout([w for w in plan.weights if w.action in ("keep", "quantize")])
        for name, info in planned.items():
            expect(name, written.get(name), info)
        if tie := next(
            (w for w in plan.weights if w.action == "tie" and self._name(w) in written), None
        ):
            raise BitkilnError(
                f"config.json ties {tie.key} to {tie.bundle}, but their values differ. "
                "Set tie_word_embeddings to false there."
            )
        if extra := written.keys() - planned.keys():
            raise failed(f"{min(extra)} is unexpected")
        try:
            config, infos = dense_infos(folder, written)
            names = Names(Skeleton(config), infos)
        except BitkilnError as error:
            raise failed(str(error).rstrip(".")) from None
        tower = {self._name(w) for w in plan.weights if w.output_bytes and not self._is_text(w)}
        unused = (f"{key} is unexpected" for key in infos.keys() - names.paths.keys() - tower)
        if problem := first_misfit(names, infos) or next(unused, None):
            raise failed(problem)
        return []

    def snippet(self, plan: Plan, location: str) -> str:
        snippet = _PICTURE_SNIPPET if self._tower else _SNIPPET
        return snippet.format(repo=repo_line(location), prompt=PROMPT)

    def runnable(self, plan: Plan, location: str) -> Runnable:
        return replace(super().runnable(plan, location), sees=bool(self._tower))

    def _is_text(self, weight: Weight) -> bool:
        path = self.source.names.paths[weight.key]
        return within(path, self.source.skeleton.language_model) or path == _HEAD

    def _placed(self, weight: Weight) -> Weight:
        """Drop a weight that mlx-lm's model has no place for, since it would refuse the file."""
        if not (path := self.source.names.paths.get(weight.key)):
            reason = weight.reason if weight.action == "drop" else "not used by the model class"
            return replace(weight, action="drop", reason=reason)
        if not self._is_text(weight):
            # mlx-vlm has no place for the pooling head of Gemma's tower.
            if not self._tower or ".head." in path:
                return replace(weight, action="drop", reason="not a part of the text side")
            weight = kept(weight, "the vision tower, which mlx-vlm loads dense")
        elif weight.key in self._in_mxfp4:
            weight = kept(weight, mxfp4.COPIED)
        elif weight.action == "quantize" and (
            len(weight.shape) < 2 or weight.module.endswith(self._family.dense)
        ):
            weight = kept(weight, "mlx-lm does not load it quantized")
        # MLX computes in the widest dtype that it meets, so one fp32 norm would widen the rest.
        if weight.dtype in FLOATS and not path.endswith("A_log"):
            weight = replace(weight, dtype=self.source.dtype)
        return replace(weight, bundle=self._name(weight)) if weight.role == "expert" else weight

    def _tied(self, weights: Sequence[Weight]) -> bool:
        stored = (w for w in weights if w.action in ("keep", "quantize"))
        return not any(self._name(weight).endswith(_HEAD) for weight in stored)

    def _name(self, weight: Weight) -> str:
        """mlx-lm's name for the weight, or for the stack that it goes into."""
        names, family = self.source.names, self._family
        name = names.paths[weight.key]
        if self._tower and not self._is_text(weight):
            return self._tower.name(name)
        if text := names.skeleton.language_model:
            name = name.removeprefix(f"{text}.")
            name = name if name.startswith(("model.", "lm_head.")) else f"model.{name}"
        if name == _HEAD and not self._stores_embedding:
            name = _EMBEDDING
        if weight.expert:
            holder, _, matrix = name.rpartition(".experts.")
            block = holder if family.experts == "experts" else holder.rpartition(".")[0]
            if expert := names.expert_of(weight.key):
                kinds = (experts.GATE, experts.UP, experts.DOWN)
                matrix = next(kind[0] for kind in kinds if expert[1] in kind)
            name = f"{block}.{family.experts}.{family.stack}.{matrix}.weight"
        elif family.experts == "block_sparse_moe":
            name = name.replace(".mlp.", f".{family.experts}.")
            name = name.replace(".router.weight", ".router.layer.weight")
        elif family.fused:
            name = name.replace(family.fused, f"mlp.{arrange.GATE_UP}.weight")
            name = name.replace(f"{arrange.GATE_UP}_bias", f"{arrange.GATE_UP}.bias")
        name = family.renamed(name)
        if self._tower:
            return self._tower.text_name(name)
        return WRAPPED + name if family.wrapper else name

    @cached_property
    def _stores_embedding(self) -> bool:
        endings = ("embed_tokens.weight", "model.embeddings.weight")
        return any(path.endswith(endings) for path in self.source.names.keys)

    @cached_property
    def _expert_count(self) -> int:
        tensors = self.source.skeleton.tensors
        return next(len(t) for path, t in tensors.items() if experts.holds_experts(path, t))
