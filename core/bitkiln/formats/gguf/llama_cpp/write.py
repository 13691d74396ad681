"""A language model as one GGUF file for llama.cpp."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from bitkiln.formats import mxfp4
from bitkiln.formats.base import Add, Codec, Peak, expect, failed
from bitkiln.formats.gguf import LLAMA_CPP
from bitkiln.formats.gguf.codebooks import CODEBOOKS
from bitkiln.formats.gguf.codecs import CODECS
from bitkiln.formats.gguf.llama_cpp import mixes, parts
from bitkiln.formats.gguf.llama_cpp.arrange import arranged, lazily, mxfp4_blocks
from bitkiln.formats.gguf.llama_cpp.contents import Contents
from bitkiln.formats.gguf.llama_cpp.families import family_of
from bitkiln.formats.gguf.llama_cpp.families.base import Family, Shape, Target
from bitkiln.formats.gguf.llama_cpp.layout import Layout
from bitkiln.formats.gguf.llama_cpp.tensor_types import ALL_CODECS, TensorTypes
from bitkiln.formats.gguf.read import dense_view
from bitkiln.formats.gguf.write import GgufFile, widened_note
from bitkiln.formats.reading.source import Model
from bitkiln.model.attention import sliding_window
from bitkiln.records import tasks
from bitkiln.records.advice import Option, Use
from bitkiln.records.errors import BitkilnError
from bitkiln.records.file_names import MODELFILE, gguf_parts
from bitkiln.records.plan import Plan, Shard, Weight
from bitkiln.records.recipe import Recipe
from bitkiln.records.results.report import Calibration
from bitkiln.records.tensors import FROM_RECIPE, TensorInfo
from bitkiln.runtimes import Runnable
from bitkiln.storage.file_kinds import is_projector
from bitkiln.storage.repo import FolderRepo
from bitkiln.storage.tensors.gguf.find import read_gguf
from bitkiln.storage.tensors.gguf.write import header_size, padded, write_gguf
from bitkiln.storage.tensors.source import Chunked

_LONGEST_TEXT_NAME = 512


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

    @cached_property
    def _types(self) -> TensorTypes:
        mix = mixes.Mix(
            self.label, self.architecture, self._settings, self.recipe.method != "nearest"
        )
        return TensorTypes(self.source, self.family, self._layout, self.recipe, mix, self.label)

    @property
    def architecture(self) -> str:
        return self.family.architecture

    @property
    def label(self) -> str:
        return super().label.removeprefix("GGUF_")

    @property
    def rounds(self) -> bool:
        return self.label not in mixes.DENSE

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

    @property
    def rounds_again(self) -> bool:
        return super().rounds_again and not mxfp4.is_all_published(self.source)

    def codecs(self, weight: Weight) -> Sequence[Codec]:
        return list(ALL_CODECS.values())

    def mix_codecs(self, weight: Weight) -> Sequence[Codec]:
        if weight.key in self._layout.drafts:
            return super().mix_codecs(weight)
        fine = not CODECS[mixes.IN_SUPER_BLOCKS[0]].misfit(*weight.matrix)
        # Only the weights that are solved have the statistics that a codebook needs.
        solved = self.recipe.solves and weight.role in ("linear", "expert", "stack")
        names = (
            (*(CODEBOOKS if solved else ()), *mixes.IN_SUPER_BLOCKS) if fine else mixes.IN_BLOCKS
        )
        return [ALL_CODECS[name] for name in names]

    def mix_unit(self, weight: Weight) -> str:
        return self._targets(weight)[0].name

    def left_dense(self, weight: Weight) -> Weight | None:
        return (dense := super().left_dense(weight)) and replace(dense, dtype="F16")

    def file_bytes(self, weight: Weight) -> int:
        return sum(padded(info.nbytes) for info in self.layout(weight).values())

    def header_bytes(self, weights: Sequence[Weight]) -> int:
        # The plan does not yet know what the calibration text will be called.
        unknown = Calibration(text="?" * _LONGEST_TEXT_NAME, tokens=0)
        return sum(
            header_size(*self._header(own, unknown)) for own in self._layout.apart(weights) if own
        )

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
        return self._types.assign(weights)

    def notes(self, weights: Sequence[Weight]) -> list[str]:
        notes = self.contents.notes(self._layout)
        if not self.family.slides and (window := sliding_window(self.family.config)):
            notes.append(
                f"llama.cpp does not apply this model's sliding window, so past {window:,} tokens "
                "its answers differ from the original's."
            )
        notes += [parts.NOTE] * parts.is_split(weights)
        return notes + self._types.fallback_notes(weights)

    def revised(self, weight: Weight, peak: Peak) -> Weight:
        return self._types.revised(weight, peak)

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
        if stored := self._types.in_mxfp4.get(weight.key):
            tensor = mxfp4_blocks(self.source.checkpoint.stored, *stored)
        outputs = arranged(weight, tensor, targets)
        tables = (table for name in outputs for table in self._layout.tables_after(name).items())
        return outputs | {name: lazily(*table) for name, table in tables}

    def _targets(self, weight: Weight) -> list[Target]:
        return self._layout.targets(weight)

    def shards(self, groups: Sequence[Sequence[Weight]]) -> tuple[Shard, ...]:
        name, layout = self.contents.name, self._layout
        tower = tuple(weight.key for weight in groups[0] if layout.sees_with(weight))
        text = [weight for weight in groups[0] if not layout.sees_with(weight)]
        files = [Shard(file=f"{name}-{self.label}.gguf", keys=tuple(w.key for w in text))]
        if parts.is_split(text):
            tensors: dict[str, list[Weight]] = {}
            for weight in text:
                tensors.setdefault(self.mix_unit(weight), []).append(weight)
            files = parts.split(f"{name}-{self.label}", list(tensors.values()))
        return (*files, *[Shard(file=f"mmproj-{name}-F16.gguf", keys=tower)] * bool(tower))

    def _header(
        self, weights: Sequence[Weight], calibration: Calibration | None, file: str = ""
    ) -> tuple[str, str, dict[str, Shape], dict[str, Any]]:
        """The architecture, type, shapes and metadata of the file with these weights."""
        layout, shapes = self._layout, self._layout.shapes(weights)
        if layout.projector and layout.sees_with(weights[0]):
            return "clip", "F16", shapes, layout.projector.metadata()
        whole = layout.apart(self.planned or weights)[0]
        parameters = sum(weight.numel for weight in whole)
        method = self.recipe.method if self.rounds else "none"
        metadata = self.contents.metadata(self._settings, parameters, method, calibration)
        metadata = parts.metadata_of(file, metadata, len(layout.shapes(whole)))
        return self.architecture, self.label, shapes, metadata

    @cached_property
    def _settings(self) -> dict[str, Any]:
        settings = self.family.settings() | self.contents.pooled.settings
        if drafts := self._layout.draft_blocks:
            settings |= {"block_count": self.family.layers + drafts, "nextn_predict_layers": drafts}
        return settings

    @contextmanager
    def writer(self, path: Path, weights: Sequence[Weight]) -> Iterator[Add]:
        with write_gguf(path, *self._header(weights, self.calibration, path.name)) as file:

            def add(weight: Weight, tensors: Mapping[str, Chunked]) -> None:
                slots = {target.name: target.slot for target in self._targets(weight)}
                for name, tensor in tensors.items():
                    kind = self._types.stored(weight) if name in slots else "F32"
                    file.add(name, kind, tensor.chunks, slots.get(name))

            yield add

    def check(self, plan: Plan, folder: Path, written: Mapping[str, TensorInfo]) -> list[str]:
        """The file's own settings must describe a whole model, with exactly its tensors."""
        repo = FolderRepo(folder)
        file = read_gguf(repo, plan.shards[0].file)
        try:
            size = dense_view(repo, file, "").config["vocab_size"]
        except BitkilnError as error:
            raise failed(getattr(error, "fact", str(error))) from None
        if len(file.metadata.get("tokenizer.ggml.tokens", ())) != size:
            raise failed("the tokens are not as many as the embedding's rows")
        self.contents.check(file.metadata)
        text, tower = self._layout.apart(plan.weights)
        for name, shape in self._layout.shapes(tower).items():
            found_info = written.get(name)
            expect(name, found_info, TensorInfo(shape, found_info.dtype if found_info else "F16"))
        shapes, widened = self._layout.shapes(text), {}
        for weight in text:
            for target in self._targets(weight):
                found, kind = file.tensors.get(target.name), self._types.stored(weight)
                in_fp16 = weight.codec or kind == "F16"
                if in_fp16 and found and kind != found.kind == self._types.wide(weight):
                    kind = widened[target.name] = found.kind
                wanted = TensorInfo(shapes[target.name], kind)
                expect(target.name, TensorInfo(found.shape, found.kind) if found else None, wanted)
        return widened_note(list(widened), "dense in 16 bits, for values too small for the type")

    def config(self, plan: Plan) -> dict[str, Any]:
        return self._settings

    def snippet(self, plan: Plan, location: str) -> str:
        lines = self.run_lines(plan, location)
        return "\n".join(lines[name] for name in ("llama.cpp", "ollama") if name in lines)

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
        whole = [model for model in models if len(gguf_parts(model.file)) == 1]
        return self.contents.run_files(whole) if whole else {}
