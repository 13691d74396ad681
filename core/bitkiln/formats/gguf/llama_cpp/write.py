"""A language model as one GGUF file for llama.cpp."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bitkiln.formats import mxfp4
from bitkiln.formats.base import Add, Codec, Peak, expect, failed, kept
from bitkiln.formats.gguf import LLAMA_CPP
from bitkiln.formats.gguf.codebooks import CODEBOOKS
from bitkiln.formats.gguf.codecs import CODECS
from bitkiln.formats.gguf.llama_cpp import mixes
from bitkiln.formats.gguf.llama_cpp.arrange import arranged, lazily, mxfp4_blocks
from bitkiln.formats.gguf.llama_cpp.contents import Contents
from bitkiln.formats.gguf.llama_cpp.families import family_of
from bitkiln.formats.gguf.llama_cpp.families.base import HEAD, Family, Shape, Target
from bitkiln.formats.gguf.llama_cpp.layout import Layout, is_written
from bitkiln.formats.gguf.llama_cpp.projectors.base import dtype_of
from bitkiln.formats.gguf.read import dense_view
from bitkiln.formats.gguf.write import GgufFile, kind_of, widened_note
from bitkiln.formats.reading.packed import Unpacked
from bitkiln.formats.reading.source import Model
from bitkiln.model.attention import sliding_window
from bitkiln.numerics.grid import COARSE_SCALE
from bitkiln.records import tasks
from bitkiln.records.advice import Option, Use
from bitkiln.records.errors import BitkilnError
from bitkiln.records.file_names import MODELFILE
from bitkiln.records.plan import Plan, Shard, Weight
from bitkiln.records.recipe import Recipe
from bitkiln.records.results.report import Calibration
from bitkiln.records.tensors import FROM_RECIPE, TensorInfo
from bitkiln.runtimes import RUNTIMES, Runnable
from bitkiln.storage.file_kinds import is_projector
from bitkiln.storage.repo import FolderRepo
from bitkiln.storage.tensors.gguf.read import read_file
from bitkiln.storage.tensors.gguf.write import header_size, padded, write_gguf
from bitkiln.storage.tensors.source import Chunked

_MANY_FALL_BACK = 0.1
_LONGEST_TEXT_NAME = 512
# The smallest peak that Q8_0 holds. One limit for all types lets a size budget choose any.
_CODECS: dict[str, Codec] = {**CODECS, **CODEBOOKS}
_SMALLEST_PEAK = COARSE_SCALE * CODECS["Q8_0"].max_level


class LlamaCpp(GgufFile[Model]):
    source_type = Model
    library = "gguf"
    roles = ("linear", "expert", "stack", "head", "embedding", "special")
    standalone = True
    snippet_language = "sh"
    # Calibrating is worth the wait only if it clearly beats llama.cpp's importance matrix.
    more_text = True

    @classmethod
    def obstacle(cls, source: Model) -> str | None:
        skeleton = source.skeleton
        family, pools = family_of(skeleton), source.task in (tasks.EMBEDDING, tasks.RANKING)
        if not family or not (pools or (family.generates and family.head)):
            return (
                f"bitkiln writes no GGUF for {skeleton.architecture}, only for the text "
                "generators, embedding models and rerankers of the families in its manual"
            )
        if excess := family.excess():
            return excess
        problem = family.obstacle()
        return problem and f"llama.cpp would not run this model as transformers does: {problem}"

    @cached_property
    def family(self) -> Family:
        family = family_of(self.source.skeleton)
        assert family
        return family

    @cached_property
    def contents(self) -> Contents:
        return Contents.of(self.source, self.family)

    @cached_property
    def _layout(self) -> Layout:
        return Layout(self.source, self.family, self.contents.pooled, self.recipe)

    @property
    def architecture(self) -> str:
        return self.family.architecture

    @property
    def label(self) -> str:
        return super().label.removeprefix("GGUF_")

    @property
    def rounds(self) -> bool:
        return self.label not in ("F16", "BF16")

    @property
    def loads_in(self) -> str:
        return LLAMA_CPP

    def caution_in(self, runtime: str) -> str | None:
        return self.contents.ollama.problem or None if runtime == "ollama" else None

    def recipe_for(self, runtime: str | None) -> Recipe:
        unloadable = runtime == "ollama" and self._layout.drafts
        return replace(self.recipe, skip_drafts=True) if unloadable else self.recipe

    def obstacle_in(self, runtime: str) -> str | None:
        if runtime == "ollama" and self.architecture.startswith("qwen3vl"):
            return "version 0.24 runs Qwen3-VL only from its own library"
        ranks = self.contents.pooled.task is tasks.RANKING and runtime != "llama.cpp"
        return "it has no way to rank" if ranks else None

    @property
    def keeps_tower(self) -> bool:
        return bool(self._layout.projector)

    @property
    def slides(self) -> bool:
        return self.family.slides

    @cached_property
    def _in_mxfp4(self) -> dict[str, tuple[str, ...]]:
        """The stored parts of each stack that llama.cpp can take as it is published."""
        tensors, merged = self.source.checkpoint.tensors, self.source.tensors
        if self.source.checkpoint.format != mxfp4.SCHEME or not isinstance(tensors, Unpacked):
            return {}
        return {key: w.parts for key, w in tensors.packed.items() if not merged.is_edited(key)}

    @property
    def rounds_again(self) -> bool:
        tensors = self.source.checkpoint.tensors
        copied = isinstance(tensors, Unpacked) and tensors.packed.keys() == self._in_mxfp4.keys()
        return super().rounds_again and not copied

    def _kind(self, weight: Weight) -> str:
        return "MXFP4" if weight.key in self._in_mxfp4 else kind_of(weight)

    def codecs(self, weight: Weight) -> Sequence[Codec]:
        return list(_CODECS.values())

    def mix_codecs(self, weight: Weight) -> Sequence[Codec]:
        if weight.key in self._layout.drafts:
            return super().mix_codecs(weight)
        fine = not CODECS[mixes.IN_SUPER_BLOCKS[0]].misfit(*weight.matrix)
        # Only the weights that are solved have the statistics that a codebook needs.
        solved = self.recipe.solves and weight.role in ("linear", "expert", "stack")
        names = (
            (*(CODEBOOKS if solved else ()), *mixes.IN_SUPER_BLOCKS) if fine else mixes.IN_BLOCKS
        )
        return [_CODECS[name] for name in names]

    def mix_unit(self, weight: Weight) -> str:
        return self._targets(weight)[0].name

    def left_dense(self, weight: Weight) -> Weight | None:
        return (dense := super().left_dense(weight)) and replace(dense, dtype="F16")

    def file_bytes(self, weight: Weight) -> int:
        return sum(padded(info.nbytes) for info in self.layout(weight).values())

    def header_bytes(self, weights: Sequence[Weight]) -> int:
        # The plan does not yet know what the calibration text will be called.
        unknown = Calibration(text="?" * _LONGEST_TEXT_NAME, tokens=0)
        return sum(header_size(*self._header(own, unknown)) for own in self._apart(weights) if own)

    def assign(self, weights: Sequence[Weight]) -> list[Weight]:
        if not self.recipe.keep and FROM_RECIPE.get(self.recipe.dtype) not in (None, self.label):
            raise BitkilnError(
                "In a file for llama.cpp, ",
                Option("dtype"),
                " applies only to the layers of ",
                Option("keep"),
                ". Leave it out, or for a file that is not quantized ",
                Use("type", ("gguf_f16", "gguf_bf16")),
                ".",
            )
        weights = [self._placed(weight) for weight in weights]
        types = self._wanted_types(weights)
        # All experts of a stack are one tensor, so keeping one keeps them all.
        reasons = {self._targets(w)[0].name: w.reason for w in weights if w.action == "keep"}
        return [self._with_type(w, types, reasons) if is_written(w) else w for w in weights]

    def _placed(self, weight: Weight) -> Weight:
        """Leave out what the files have no place for."""
        if weight.action == "drop":
            return weight
        if weight.key in self._layout.drafts:
            return replace(weight, action="quantize", reason="", linear=False, dtype="F32")
        if weight.role == "unused":
            return replace(kept(weight, "not used by the model class"), action="drop")
        if self._layout.sees_with(weight) and self._targets(weight):
            return replace(kept(weight, "the vision tower, in its own file"), linear=False)
        if not self.family.is_text(self.source.names.paths[weight.key]):
            return replace(kept(weight, "no part of the text model, so left out"), action="drop")
        rearranged = weight.key in self.source.names.converted and not weight.expert
        targets = [t for t in self._targets(weight) if t.name != HEAD or self.family.takes_head]
        if rearranged or not targets:
            raise BitkilnError(
                f"llama.cpp's {self.architecture} has no place for {weight.key}. "
                "Use a type that keeps the model's own layout, such as w4a16 or nf4."
            )
        return weight

    def _wanted_types(self, weights: Sequence[Weight]) -> dict[str, str]:
        calibrated = self.recipe.method != "nearest"
        mix = mixes.Mix(self.label, self.architecture, self._settings, calibrated)
        return mix.types(list(self._layout.shapes(self._apart(weights)[0])))

    def _with_type(self, weight: Weight, types: dict[str, str], reasons: dict[str, str]) -> Weight:
        target = self._targets(weight)[0]
        if self._layout.sees_with(weight):
            return replace(weight, dtype=dtype_of(target))
        if mixes.stays_fp32(target.name, target.shape):
            reason = weight.reason if weight.action == "keep" else "llama.cpp needs it in fp32"
            return replace(kept(weight, reason), dtype="F32")
        if weight.key in self._in_mxfp4:
            return replace(kept(weight, "already in MXFP4, and copied exactly"), dtype="U8")
        if target.name in reasons and (self.rounds or reasons[target.name].startswith("--keep")):
            return replace(kept(weight, reasons[target.name]), dtype=self.source.dtype)
        if not self.rounds:
            return replace(kept(weight, f"the type is {self.recipe.type}"), dtype=self.label)
        if target.dense or mixes.stays_dense(target.name, target.shape):
            return replace(kept(weight, target.dense or "llama.cpp keeps it dense"), dtype="F16")
        wanted = types[target.name]
        for codec in (_CODECS[name] for name in (wanted, mixes.FALLBACKS.get(wanted, wanted))):
            if not (misfit := codec.misfit(*weight.matrix)):
                return replace(weight, codec=codec.name, group=codec.group)
        return replace(kept(weight, misfit or ""), dtype="F16")

    def notes(self, weights: Sequence[Weight]) -> list[str]:
        notes = self.contents.notes(self._layout)
        if not self.family.slides and (window := sliding_window(self.family.config)):
            notes.append(
                f"llama.cpp does not apply this model's sliding window, so past {window:,} tokens "
                "its answers differ from the original's."
            )
        types, quantized = self._wanted_types(weights), [w for w in weights if w.codec]
        fallen = [w for w in quantized if w.codec != types[self._targets(w)[0].name]]
        share = sum(w.numel for w in fallen) / max(sum(w.numel for w in quantized), 1)
        if share > _MANY_FALL_BACK and not self.recipe.size:
            kinds = " and ".join(sorted({weight.codec for weight in fallen}))
            notes.append(
                f"{share:.0%} of the quantized weights lie in rows whose length is no multiple of "
                f"256. As in llama.cpp they fall back to {kinds}, so the file is larger than "
                f"{self.recipe.type} usually is."
            )
        return notes

    def revised(self, weight: Weight, peak: Peak) -> Weight:
        in_fp16 = weight.codec or weight.dtype == "F16"
        if not (is_written(weight) and in_fp16) or self._layout.sees_with(weight):
            return weight
        if (own := peak(weight.key)) > torch.finfo(torch.float16).max:
            raise BitkilnError(
                f"{weight.key} holds {own:.3g}, which is too large for the fp16 numbers of "
                f"{kind_of(weight)}. ",
                Use("type", "gguf_bf16"),
                ".",
            )
        if (
            own >= _SMALLEST_PEAK
            or not 0 < max(map(peak, self._stack_keys(weight))) < _SMALLEST_PEAK
        ):
            return weight
        return replace(kept(weight, "too small for fp16 scales"), dtype=self._wide_type(weight))

    def _wide_type(self, weight: Weight) -> str:
        """The dense type for a tensor that is too small for fp16 scales."""
        stored = {self.source.tensors.infos[key].dtype for key in self._stack_keys(weight)}
        return "F16" if stored == {"F16"} else "BF16"

    def _stack_keys(self, weight: Weight) -> list[str]:
        """The keys of the weights that share this one's tensor in the file, and so its type."""
        names = self.source.names
        if not (expert := names.expert_of(weight.key)):
            return [weight.key]
        fused = names.keys[names.paths[weight.key]]
        return [key for key in fused if (names.expert_of(key) or expert)[1] == expert[1]]

    def column_order(self, weight: Weight) -> Tensor | None:
        return self._targets(weight)[0].columns

    def file_entry(self, weight: Weight) -> tuple[str, int | None]:
        target = self._targets(weight)[0]
        return target.name, target.slot

    def outputs(self, weight: Weight, tensors: Mapping[str, Chunked]) -> Mapping[str, Chunked]:
        if weight.action == "tie":
            raise BitkilnError(
                f"config.json ties {weight.key} to {weight.bundle}, but their values differ. "
                "Set tie_word_embeddings to false in it."
            )
        (tensor,), targets = tensors.values(), self._targets(weight)
        if parts := self._in_mxfp4.get(weight.key):
            tensor = mxfp4_blocks(self.source.checkpoint.stored, *parts)
        outputs = arranged(weight, tensor, targets)
        tables = (table for name in outputs for table in self._layout.tables_after(name).items())
        return outputs | {name: lazily(*table) for name, table in tables}

    def _targets(self, weight: Weight) -> list[Target]:
        return self._layout.targets(weight)

    def _apart(self, weights: Sequence[Weight]) -> tuple[list[Weight], list[Weight]]:
        """Those of the model's file, and those of the projector's."""
        written = [
            (weight, self._layout.sees_with(weight)) for weight in filter(is_written, weights)
        ]
        return [w for w, sees in written if not sees], [w for w, sees in written if sees]

    def shards(self, groups: Sequence[Sequence[Weight]]) -> tuple[Shard, ...]:
        name, files = self.contents.name, dict[str, list[str]]()
        own = f"{name}-{self.label}.gguf"
        for weight in groups[0]:
            file = f"mmproj-{name}-F16.gguf" if self._layout.sees_with(weight) else own
            files.setdefault(file, []).append(weight.key)
        ordered = sorted(files, key=lambda file: file != own)
        return tuple(Shard(file=file, keys=tuple(files[file])) for file in ordered)

    def _header(
        self, weights: Sequence[Weight], calibration: Calibration | None
    ) -> tuple[str, str, dict[str, Shape], dict[str, Any]]:
        """The architecture, type, shapes and metadata of the file with these weights."""
        layout, shapes = self._layout, self._layout.shapes(weights)
        if layout.projector and layout.sees_with(weights[0]):
            return "clip", "F16", shapes, layout.projector.metadata()
        parameters = sum(weight.numel for weight in weights if is_written(weight))
        method = self.recipe.method if self.rounds else "none"
        metadata = self.contents.metadata(self._settings, parameters, method, calibration)
        return self.architecture, self.label, shapes, metadata

    @cached_property
    def _settings(self) -> dict[str, Any]:
        settings = self.family.settings() | self.contents.pooled.settings
        if drafts := self._layout.draft_blocks:
            settings |= {"block_count": self.family.layers + drafts, "nextn_predict_layers": drafts}
        return settings

    @contextmanager
    def writer(self, path: Path, weights: Sequence[Weight]) -> Iterator[Add]:
        with write_gguf(path, *self._header(weights, self.calibration)) as file:

            def add(weight: Weight, tensors: Mapping[str, Chunked]) -> None:
                slots = {target.name: target.slot for target in self._targets(weight)}
                for name, tensor in tensors.items():
                    kind = self._kind(weight) if name in slots else "F32"
                    file.add(name, kind, tensor.chunks, slots.get(name))

            yield add

    def check(self, plan: Plan, folder: Path, written: Mapping[str, TensorInfo]) -> list[str]:
        """The file's own settings must describe a whole model, with exactly its tensors."""
        repo = FolderRepo(folder)
        file = read_file(repo, plan.shards[0].file)
        try:
            size = dense_view(repo, file, "").config["vocab_size"]
        except BitkilnError as error:
            raise failed(getattr(error, "fact", str(error))) from None
        if len(file.metadata.get("tokenizer.ggml.tokens", ())) != size:
            raise failed("the tokens are not as many as the embedding's rows")
        self.contents.check(file.metadata)
        text, tower = self._apart(plan.weights)
        for name, shape in self._layout.shapes(tower).items():
            found_info = written.get(name)
            expect(name, found_info, TensorInfo(shape, found_info.dtype if found_info else "F16"))
        shapes, widened = self._layout.shapes(text), {}
        for weight in text:
            for target in self._targets(weight):
                found, kind = file.tensors.get(target.name), self._kind(weight)
                in_fp16 = weight.codec or kind == "F16"
                if in_fp16 and found and kind != found.kind == self._wide_type(weight):
                    kind = widened[target.name] = found.kind
                wanted = TensorInfo(shapes[target.name], kind)
                expect(target.name, TensorInfo(found.shape, found.kind) if found else None, wanted)
        return widened_note(list(widened), "dense in 16 bits, for values too small for the type")

    def config(self, plan: Plan) -> dict[str, Any]:
        return self._settings

    def snippet(self, plan: Plan, location: str) -> str:
        model = self.runnable(plan, location)
        names = ["llama.cpp", *["ollama"] * (not (model.drafts or self.obstacle_in("ollama")))]
        return "\n".join(RUNTIMES[name].run_line(model) or "" for name in names)

    def runnable(self, plan: Plan, location: str) -> Runnable:
        files = (shard.file for shard in plan.shards)
        return Runnable(
            location=location,
            serving=plan.serving,
            file=plan.shards[0].file,
            type=self.label,
            chats=self.contents.chats,
            architecture=self.architecture,
            task=self.contents.pooled.task,
            longest_text=self._settings["context_length"],
            projector=next(filter(is_projector, (*plan.side_files, *files)), ""),
            drafts=bool(self._layout.drafts),
            thinks_unasked=self.contents.ollama.off_by_default,
            modelfile=plan.run_files[0] if plan.run_files else MODELFILE,
        )

    def run_files(self, models: Sequence[Runnable]) -> dict[str, str]:
        return self.contents.run_files(models)
