"""A whole pipeline: each part in its own folder, in the format that suits it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from bitkiln.formats.base import Add, Codec, Format, Peak, changed, expect, kept
from bitkiln.formats.diffusion.base import Diffusers, loading_code, pipeline_of
from bitkiln.formats.diffusion.comfyui import ComfyGguf, placing_lines
from bitkiln.formats.diffusion.gguf import DiffusersGguf
from bitkiln.formats.reading.source import Source, Whole
from bitkiln.formats.shards import Shards
from bitkiln.model.config import without_redirects
from bitkiln.model.diffusion import is_diffusers_config
from bitkiln.records.plan import Plan, Shard, Weight
from bitkiln.records.recipe import Recipe
from bitkiln.records.tensors import TensorInfo
from bitkiln.storage.tensors.diffusers import PIPELINE_FILE, STEM
from bitkiln.storage.tensors.source import Chunked

# All GGUF types of a repo share one text encoder. transformers would unpack one in GGUF.
_BESIDE_GGUF = "int8"
_USE = """\
# pipe.to("cuda") holds it all on a GPU, and pipe.enable_model_cpu_offload() one part at a time.
# Then call it as the original: pipe("A kiln in a snowy field")"""


def under(part: str, weight: Weight) -> Weight:
    """A part's weight, as the pipeline names it."""
    names = {"key": weight.key, "module": weight.module, "bundle": weight.bundle}
    return changed(weight, **{field: f"{part}.{own}" for field, own in names.items() if own})


def _inside(weight: Weight) -> Weight:
    names = {"key": weight.key, "module": weight.module, "bundle": weight.bundle}
    return changed(weight, **{field: own.partition(".")[2] for field, own in names.items()})


def part_of(weight: Weight) -> str:
    return weight.key.partition(".")[0]


class WholePipeline(Format[Whole]):
    source_type = Whole
    library = "diffusers"
    always_measures = True

    def __init__(
        self, recipe: Recipe, source: Whole, format_for: Callable[[Recipe, Source], Format[Any]]
    ) -> None:
        super().__init__(recipe, source)
        self._formats = {name: format_for(recipe, own) for name, own in source.denoisers.items()}
        self._first = next(iter(self._formats.values()))
        self.sharded, self.snippet_language = self._first.sharded, self._first.snippet_language
        if recipe.original_keys:
            self.library = "gguf"
            return
        beside = Recipe(type=_BESIDE_GGUF, dtype=recipe.dtype) if self.shares_output else recipe
        for name in (name for name in source.parts if name not in self._formats):
            large = source.models[name] if name in source.large else None
            self._formats[name] = (
                format_for(beside, large) if large else _Copy(recipe, source, name)
            )

    @property
    def shares_output(self) -> bool:
        return isinstance(self._first, DiffusersGguf)

    @property
    def loads_in(self) -> str:
        return self._first.loads_in

    def obstacle_in(self, runtime: str) -> str | None:
        return self._first.obstacle_in(runtime)

    def recipe_for(self, runtime: str | None) -> Recipe:
        return self._first.recipe_for(runtime)

    def wants(self, side_file: str) -> bool:
        return not self.recipe.original_keys or side_file.partition("/")[0] not in self.source.index

    def notes(self, weights: Sequence[Weight]) -> list[str]:
        notes = self._first.notes([])
        encoders = sorted({part_of(w) for w in weights if w.codec} - self.source.denoisers.keys())
        if encoders and self.shares_output:
            notes.append(
                f"{' and '.join(encoders)}: in {_BESIDE_GGUF}, which needs bitsandbytes. All GGUF "
                "types of this pipeline share that."
            )
        left = (own for name, own in self.source.models.items() if name not in self._formats)
        if any(own.tensors is not own.checkpoint.tensors for own in left):
            notes.append("The LoRA's changes to the text encoders are not in this output.")
        return notes

    def assign(self, weights: Sequence[Weight]) -> list[Weight]:
        assigned = []
        for name, own in _by_part(weights).items():
            if format := self._formats.get(name):
                assigned += [under(name, weight) for weight in format.assign(own)]
            else:
                left = (kept(weight, "ComfyUI has its own file for it") for weight in own)
                assigned += [under(name, changed(weight, action="drop")) for weight in left]
        return assigned

    def codecs(self, weight: Weight) -> Sequence[Codec]:
        return self._formats[part_of(weight)].codecs(_inside(weight))

    def revised(self, weight: Weight, peak: Peak) -> Weight:
        name = part_of(weight)
        inner = self._formats[name].revised(_inside(weight), lambda key: peak(f"{name}.{key}"))
        return under(name, inner)

    def shards(self, groups: Sequence[Sequence[Weight]]) -> tuple[Shard, ...]:
        by_part = list(map(_by_part, groups))
        return tuple(
            Shard(file=f"{name}/{shard.file}", keys=tuple(f"{name}.{key}" for key in shard.keys))
            for name, format in self._formats.items()
            for shard in format.shards([group[name] for group in by_part if name in group])
        )

    @contextmanager
    def writer(self, path: Path, weights: Sequence[Weight]) -> Iterator[Add]:
        with self._formats[path.parent.name].writer(path, list(map(_inside, weights))) as inner:

            def add(weight: Weight, tensors: Mapping[str, Chunked]) -> None:
                inner(_inside(weight), {k.partition(".")[2]: own for k, own in tensors.items()})

            yield add

    def read_back(self, path: Path) -> dict[str, TensorInfo]:
        name = path.parent.name
        return {f"{name}.{key}": own for key, own in self._formats[name].read_back(path).items()}

    def config(self, plan: Plan) -> dict[str, Any]:
        return self.source.index

    def configs(self, plan: Plan) -> dict[str, dict[str, Any]]:
        configs = {} if self.recipe.original_keys else {PIPELINE_FILE: self.config(plan)}
        for name, format, own in self._plans(plan):
            configs[f"{name}/config.json"] = format.config(own)
            if index := format.index_file(own.shards):
                configs[f"{name}/{index}"] = _index(format, own)
        return configs

    def config_names(self, plan: Plan) -> tuple[str, ...]:
        return tuple(self.configs(plan))

    def check(self, plan: Plan, folder: Path, written: Mapping[str, TensorInfo]) -> list[str]:
        notes = []
        for name, format, own in self._plans(plan):
            keys = (key for key in written if key.startswith(f"{name}."))
            tensors = {key.partition(".")[2]: written[key] for key in keys}
            notes += format.check(own, folder / name, tensors)
        return notes

    def snippet(self, plan: Plan, location: str) -> str:
        formats = self._formats.items()
        if files := [f"{name}/{own.file}" for name, own in formats if isinstance(own, ComfyGguf)]:
            return placing_lines(files)
        apart: dict[str, Diffusers] = {
            n: own for n, own in formats if isinstance(own, DiffusersGguf)
        }
        given = "".join(f"{name}={name}, " for name in apart)
        pipeline = pipeline_of(self.source)
        lines = loading_code(apart, pipeline, location, self.source.dtype, whole=True)
        return "\n".join(
            [*lines, f"pipe = {pipeline.loader}.from_pretrained(repo, {given}dtype=dtype)", _USE]
        )

    def _plans(self, plan: Plan) -> Iterator[tuple[str, Format[Any], Plan]]:
        """Each written part, with the plan that it would have alone."""
        weights = _by_part(plan.weights)
        for name, format in self._formats.items():
            shards = tuple(
                Shard(
                    file=s.file.partition("/")[2], keys=tuple(k.partition(".")[2] for k in s.keys)
                )
                for s in plan.shards
                if s.file.startswith(f"{name}/")
            )
            yield name, format, replace(plan, weights=tuple(weights[name]), shards=shards)


class _Copy(Shards[Whole]):
    """A part that stays dense. Its class may be one that bitkiln does not know."""

    def __init__(self, recipe: Recipe, source: Whole, name: str) -> None:
        super().__init__(recipe, source)
        self._config = source.parts[name].config
        self.stem = STEM if is_diffusers_config(self._config) else self.stem

    def config(self, plan: Plan) -> dict[str, Any]:
        return without_redirects(self._config)

    def check(self, plan: Plan, folder: Path, written: Mapping[str, TensorInfo]) -> list[str]:
        for name, info in self.file_layout(plan.weights).items():
            expect(name, written.get(name), info)
        return []

    def snippet(self, plan: Plan, location: str) -> str:
        raise NotImplementedError("only the pipeline is loaded")


def _by_part(weights: Iterable[Weight]) -> dict[str, list[Weight]]:
    parts: dict[str, list[Weight]] = {}
    for weight in weights:
        parts.setdefault(part_of(weight), []).append(_inside(weight))
    return parts


def _index(format: Format[Any], plan: Plan) -> dict[str, Any]:
    stored = {weight.key: weight for weight in plan.weights if weight.output_bytes}
    places = {
        name: shard.file
        for shard in plan.shards
        for name in format.file_layout([stored[key] for key in shard.keys if key in stored])
    }
    return {"metadata": {"total_size": plan.output_bytes}, "weight_map": places}
