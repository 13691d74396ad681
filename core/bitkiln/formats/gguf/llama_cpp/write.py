"""A language model as one GGUF file for llama.cpp."""

from collections import Counter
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
from bitkiln.formats.gguf.codecs import CODECS
from bitkiln.formats.gguf.llama_cpp import mixes, rope
from bitkiln.formats.gguf.llama_cpp.arrange import arranged, mxfp4_blocks, outputs_first
from bitkiln.formats.gguf.llama_cpp.contents import Contents
from bitkiln.formats.gguf.llama_cpp.families import FAMILIES, family_of
from bitkiln.formats.gguf.llama_cpp.families.base import EMBEDDING, HEAD, Family, Shape, Target
from bitkiln.formats.gguf.read import dense_view
from bitkiln.formats.gguf.write import GgufFile, kind_of, widened_note
from bitkiln.formats.reading.packed import Unpacked
from bitkiln.formats.reading.source import Model
from bitkiln.model.attention import sliding_window
from bitkiln.numerics.grid import COARSE_SCALE
from bitkiln.records.advice import Option, Use
from bitkiln.records.errors import BitkilnError
from bitkiln.records.file_names import MODELFILE
from bitkiln.records.plan import Plan, Shard, Weight
from bitkiln.records.results.report import Calibration
from bitkiln.records.tensors import FROM_RECIPE, TensorInfo
from bitkiln.runtimes import RUNTIMES, Runnable
from bitkiln.storage.repo import FolderRepo
from bitkiln.storage.tensors.gguf.read import read_file
from bitkiln.storage.tensors.gguf.write import header_size, padded, write_gguf
from bitkiln.storage.tensors.source import Chunked

_MANY_FALL_BACK = 0.1
_LONGEST_TEXT_NAME = 512
# The smallest peak that Q8_0 holds. One limit for all types lets a size budget choose any.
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
        if not (family := family_of(skeleton)):
            known = ", ".join(
                sorted(t.removesuffix("_text") for f in FAMILIES for t in f.model_types)
            )
            name = skeleton.architecture
            return f"bitkiln writes no GGUF for {name}, only for text generators of type {known}"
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
        return list(CODECS.values())

    def mix_codecs(self, weight: Weight) -> Sequence[Codec]:
        fine = not CODECS[mixes.IN_SUPER_BLOCKS[0]].misfit(*weight.matrix)
        return [CODECS[name] for name in (mixes.IN_SUPER_BLOCKS if fine else mixes.IN_BLOCKS)]

    def mix_unit(self, weight: Weight) -> str:
        return self._targets(weight)[0].name

    def left_dense(self, weight: Weight) -> Weight | None:
        return (dense := super().left_dense(weight)) and replace(dense, dtype="F16")

    def file_bytes(self, weight: Weight) -> int:
        return sum(padded(info.nbytes) for info in self.layout(weight).values())

    def header_bytes(self, weights: Sequence[Weight]) -> int:
        # The plan does not yet know what the calibration text will be called.
        unknown = Calibration(text="?" * _LONGEST_TEXT_NAME, tokens=0)
        metadata = self._metadata(weights, unknown)
        return header_size(self.architecture, self.label, self._shapes(weights), metadata)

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
        weights = [self._drop_unplaced(weight) for weight in weights]
        types = self._wanted_types(weights)
        # All experts of a stack are one tensor, so keeping one keeps them all.
        reasons = {self._targets(w)[0].name: w.reason for w in weights if w.action == "keep"}
        return [self._with_type(w, types, reasons) if _is_written(w) else w for w in weights]

    def _drop_unplaced(self, weight: Weight) -> Weight:
        """Leave out what the file has no place for."""
        if weight.action == "drop":
            return weight
        if weight.role == "unused":
            return replace(kept(weight, "not used by the model class"), action="drop")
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
        mix = mixes.Mix(self.label, self.architecture, self.family.settings(), calibrated)
        return mix.types(list(self._shapes(weights)))

    def _with_type(self, weight: Weight, types: dict[str, str], reasons: dict[str, str]) -> Weight:
        target = self._targets(weight)[0]
        if mixes.stays_fp32(target.name, target.shape):
            reason = weight.reason if weight.action == "keep" else "llama.cpp needs it in fp32"
            return replace(kept(weight, reason), dtype="F32")
        if weight.key in self._in_mxfp4:
            return replace(kept(weight, "already in MXFP4, and copied exactly"), dtype="U8")
        if target.name in reasons and (self.rounds or reasons[target.name].startswith("--keep")):
            return replace(kept(weight, reasons[target.name]), dtype=self.source.dtype)
        if not self.rounds:
            return replace(kept(weight, f"the type is {self.recipe.type}"), dtype=self.label)
        if mixes.stays_dense(target.name, target.shape):
            return replace(kept(weight, "llama.cpp keeps it dense"), dtype="F16")
        wanted = types[target.name]
        for codec in (CODECS[name] for name in (wanted, mixes.FALLBACKS.get(wanted, wanted))):
            if not (misfit := codec.misfit(*weight.matrix)):
                return replace(weight, codec=codec.name, group=codec.group)
        return replace(kept(weight, misfit or ""), dtype="F16")

    def notes(self, weights: Sequence[Weight]) -> list[str]:
        notes = [*self.contents.vocabulary.notes, *self.contents.ollama.notes]
        notes += filter(None, [self.contents.ollama.problem])
        if self.source.skeleton.language_model:
            notes.append("The file holds the model's text side only. It takes no images or sound.")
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
        if not _is_written(weight) or not (weight.codec or weight.dtype == "F16"):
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
        if EMBEDDING in outputs:
            outputs |= {name: Chunked.of(table) for name, table in self.family.tables().items()}
        return outputs

    def _targets(self, weight: Weight) -> list[Target]:
        names = self.source.names
        path = f"{weight.module}.weight" if weight.role == "expert" else names.paths[weight.key]
        targets = self.family.targets(path, outputs_first(weight))
        if self._tied and targets and targets[0].name in (HEAD, EMBEDDING):
            serves = (HEAD, EMBEDDING) if self.family.needs_head else (EMBEDDING,)
            return [replace(targets[0], name=name) for name in serves]
        return targets

    @cached_property
    def _tied(self) -> bool:
        """Whether one stored tensor is both the embedding and the head."""
        origin = self.source.skeleton.ties.get("lm_head.weight")
        if origin is None:
            return False
        keys = self.source.names.keys
        stored = keys.get(origin, []) + keys.get("lm_head.weight", [])
        return len(stored) == 1 or self.source.look_alike(*stored)

    def _shapes(self, weights: Sequence[Weight]) -> dict[str, Shape]:
        targets = [target for w in weights if _is_written(w) for target in self._targets(w)]
        counts = Counter(target.name for target in targets)
        shapes = {
            t.name: t.shape if t.slot is None else (counts[t.name], *t.shape) for t in targets
        }
        return shapes | {name: tuple(t.shape) for name, t in self.family.tables().items()}

    def shards(self, groups: Sequence[Sequence[str]]) -> tuple[Shard, ...]:
        return (Shard(file=f"{self.contents.name}-{self.label}.gguf", keys=tuple(groups[0])),)

    def _metadata(
        self, weights: Sequence[Weight], calibration: Calibration | None
    ) -> dict[str, Any]:
        parameters = sum(weight.numel for weight in weights if _is_written(weight))
        method = self.recipe.method if self.rounds else "none"
        return self.contents.metadata(parameters, method, calibration)

    @contextmanager
    def writer(self, path: Path, weights: Sequence[Weight]) -> Iterator[Add]:
        shapes, metadata = self._shapes(weights), self._metadata(weights, self.calibration)
        with write_gguf(path, self.architecture, self.label, shapes, metadata) as file:

            def add(weight: Weight, tensors: Mapping[str, Chunked]) -> None:
                slot = self._targets(weight)[0].slot
                for name, tensor in tensors.items():
                    kind = "F32" if name in rope.TENSORS else self._kind(weight)
                    file.add(name, kind, tensor.chunks, slot)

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
        shapes, widened = self._shapes(plan.weights), {}
        for weight in filter(_is_written, plan.weights):
            for target in self._targets(weight):
                found, kind = file.tensors.get(target.name), self._kind(weight)
                in_fp16 = weight.codec or kind == "F16"
                if in_fp16 and found and kind != found.kind == self._wide_type(weight):
                    kind = widened[target.name] = found.kind
                wanted = TensorInfo(shapes[target.name], kind)
                expect(target.name, TensorInfo(found.shape, found.kind) if found else None, wanted)
        return widened_note(list(widened), "dense in 16 bits, for values too small for the type")

    def config(self, plan: Plan) -> dict[str, Any]:
        return self.family.settings()

    def snippet(self, plan: Plan, location: str) -> str:
        model = self.runnable(plan, location)
        return "\n".join(RUNTIMES[name].run_line(model) or "" for name in ("llama.cpp", "ollama"))

    def runnable(self, plan: Plan, location: str) -> Runnable:
        return Runnable(
            location=location,
            serving=plan.serving,
            file=plan.shards[0].file,
            type=self.label,
            chats=self.contents.chats,
            thinks_unasked=self.contents.ollama.off_by_default,
            modelfile=plan.run_files[0] if plan.run_files else MODELFILE,
        )

    def run_files(self, models: Sequence[Runnable]) -> dict[str, str]:
        return self.contents.run_files(models)


def _is_written(weight: Weight) -> bool:
    return weight.action in ("keep", "quantize")
