"""Choosing the type from where the output will run."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice

from bitkiln.formats.reading.source import Source
from bitkiln.formats.registry import format_for, types_for
from bitkiln.planning.choose.candidates import Candidates, Draft, able_types
from bitkiln.planning.cost.estimate import Estimator
from bitkiln.planning.cost.kv_cache import load_of
from bitkiln.records.advice import Message, Option, Use
from bitkiln.records.choice import Candidate, Choice, Memory
from bitkiln.records.errors import BitkilnError
from bitkiln.records.plan import Plan, bits_of
from bitkiln.records.recipe import Recipe
from bitkiln.records.request import Request
from bitkiln.records.types import GGUF, MLX, TYPES
from bitkiln.runtimes import RUNTIMES, Load, Runtime, home_of
from bitkiln.source.open import open_source
from bitkiln.source.repos import Repos
from bitkiln.wording.units import human_bytes, memory_sum

_ANYWHERE = ("nf4", "w4a16", "fp8", "q8_0")
_MIXED = (GGUF, MLX)
"""The formats whose types mix well. A mix in one is named for a stock type."""
_ENOUGH_BITS, _FAR_BITS = 4, 3.25
_NEIGHBOURS = 2
_OFFLOADING = (
    "The pipeline fits only with offloading: call pipe.enable_model_cpu_offload(), which keeps one "
    "part on the GPU at a time. The memory counted is the largest part's."
)


class Chooser:
    def __init__(self, request: Request, repos: Repos) -> None:
        self._request, self._repos, self._goal = request, repos, request.goal

    @property
    def may_mix(self) -> bool:
        """Whether a measured mix could fill the memory: the format's largest type does not fit."""
        goal, recipe = self._goal, self._request.recipe
        if not (goal.open_type and goal.fit) or self._source.diffusion or recipe.imatrix:
            return False
        self._check_kind(self._runtime)
        runs = goal.format or goal.open_method or recipe.solves
        best = self._best().name
        return bool(runs) and TYPES[best].format in _MIXED and best != self._runtime.ladder[0]

    def request(self, mix: bool, in_use: Callable[[Recipe], bool] = lambda mix: False) -> Request:
        """The request with its type chosen. Refuses a type that will not load or fit.

        `in_use` says whether a file at the destination has the name that a mix would take.
        """
        request, goal, self._in_use = self._request, self._goal, in_use
        if goal.runtime:
            self._check_kind(RUNTIMES[goal.runtime])
        if goal.open_type:
            room = self._runtime.room_for_weights(self._load, goal.serving) if mix else None
            best = self._split(replace(request.recipe, type=self._best().name, size=room))
            return replace(request, recipes=tuple(self._named([best])))
        for recipe in request.recipes if goal.runtime else ():
            self._check_loads(recipe)
        request = replace(request, recipes=tuple(self._named([*map(self._split, request.recipes)])))
        for recipe in request.recipes if goal.fit else ():
            if recipe.size:
                self._check_size(recipe.size)
                continue
            draft = Candidates(self._source, recipe).draft(recipe.type)
            if draft and not self._fits(draft):
                smaller = next(filter(self._fits, self._drafts(self._runtime.ladder)), None)
                raise self._too_large(draft, f"{draft.name} does not fit", smaller)
        return request

    def cautions(self, plans: Sequence[Plan]) -> list[str]:
        """How the runtime would fall short of the source."""
        formats = (format_for(plan.recipe, self._source_of(plan.recipe)) for plan in plans)
        found = (own.caution_in(self._goal.runtime) for own in formats if self._goal.runtime)
        drafts = filter(
            None, (self._all.draft(plan.recipe.type) for plan in plans if plan.pipeline)
        )
        offloading = [_OFFLOADING] * any(map(self._offloads, drafts))
        return [*dict.fromkeys(filter(None, found)), *offloading]

    def few_bits(self, plan: Plan, causes: Sequence[str]) -> list[str]:
        """A warning where the memory leaves under 4 bits. Without calibration that is refused."""
        bits = bits_of(plan.quantized) or _ENOUGH_BITS
        if not (self._goal.open_type and self._goal.fit) or bits >= _ENOUGH_BITS:
            return []
        advice = "A smaller model would do better"
        for draft in self._drafts(self._runtime.ladder[::-1]):
            if (bits_of(w for w in draft.weights if w.codec) or 0) >= _ENOUGH_BITS:
                device = self._runtime.least_device(
                    draft.output_bytes, self._load, self._goal.serving
                )
                advice += f", or {human_bytes(device)} of memory, which holds {draft.name}"
                break
        lead = f"The memory leaves only {bits:.1f} bits a weight"
        if plan.recipe.method == "nearest":
            raise BitkilnError(
                f"{lead}, which without calibration is far from the original. ",
                " ".join(causes) or Message(Use("method", "quick"), "."),
                f" {advice}. To have it all the same, ",
                Use(
                    "type", "q2_k" if TYPES[plan.recipe.type].needs_importance else plan.recipe.type
                ),
                ".",
                about="fit",
            )
        verdict = "far from" if bits < _FAR_BITS else "noticeably different from"
        return [f"{lead}, so expect an output that is {verdict} the original. {advice}."]

    def choice(self, plans: Sequence[Plan], estimate: Estimator, method_why: str) -> Choice | None:
        goal, plan, name = self._goal, plans[0], plans[0].recipe.type
        if size := plan.recipe.size:
            lead = (
                f"The mix fills what is left of {human_bytes(goal.fit * goal.serving.gpus)}"
                if goal.open_type and goal.fit
                else "The mix keeps within the size"
            )
            named = f", and is named for the nearest type, {name}" * (TYPES[name].format in _MIXED)
            why = "; ".join(filter(None, [lead + named, method_why])) + "."
            return Choice(
                why=why, memory=self._needed(size) if goal.fit else None, context=goal.context
            )
        if not (goal.open_type or goal.runtime or goal.fit or method_why):
            return None
        why = "; ".join(filter(None, [self._why(name), method_why])) + "."
        own = (
            None
            if self._request.recipes[1:] or not (goal.runtime or goal.fit)
            else self._all.draft(name)
        )
        if not own:
            return Choice(why=why)
        ladder = self._runtime.ladder
        place = ladder.index(name if name in ladder else self._runtime.usual[0])
        others = [
            *islice(self._drafts(ladder[:place][::-1]), _NEIGHBOURS),
            *islice(self._drafts([n for n in ladder[place:] if n != name]), _NEIGHBOURS),
        ]
        rows = [
            Candidate(
                type=draft.name,
                output_bytes=draft.output_bytes,
                seconds=plan.seconds() if draft is own else draft.seconds(plan, estimate),
                loads_in=self._homes(draft),
                fits=self._fits(draft) if goal.fit else None,
            )
            for draft in sorted([own, *others], key=lambda draft: -draft.output_bytes)
        ]
        return Choice(
            why=why, memory=self._memory(own), context=goal.context, candidates=tuple(rows)
        )

    @cached_property
    def _source(self) -> Source:
        return self._source_of(self._request.recipe)

    def _source_of(self, recipe: Recipe) -> Source:
        return open_source(self._repos, recipe, pickles=not self._request.access.hosted)

    @cached_property
    def _all(self) -> Candidates:
        return Candidates(self._source, self._request.recipe, self._sharing_gpus)

    @property
    def _sharing_gpus(self) -> int | None:
        return self._goal.gpus if "gpus" in self._runtime.settings else None

    def _split(self, recipe: Recipe) -> Recipe:
        """As the runtime loads it, and with a group size that splits over the GPUs."""
        if self._goal.runtime:
            recipe = format_for(recipe, self._source).recipe_for(self._goal.runtime)
        if not self._sharing_gpus:
            return recipe
        candidates = Candidates(self._source, recipe, self._sharing_gpus)
        if not (draft := candidates.draft(recipe.type)):
            raise candidates.refusals[recipe.type]
        return replace(recipe, group_size=draft.format.recipe.group_size)

    @cached_property
    def _runtime(self) -> Runtime:
        """The one whose types and memory rule hold. LM Studio runs MLX by mlx-lm."""
        format = TYPES[self._request.recipe.type].format
        if self._goal.runtime and format != MLX:
            return RUNTIMES[self._goal.runtime]
        return home_of(format, diffusion=self._source.diffusion)

    @cached_property
    def _load(self) -> Load:
        if self._source.diffusion:
            return Load()
        usual = next(self._drafts([self._request.recipe.type, *self._runtime.ladder]), None)
        slides = bool(usual and usual.format.slides)
        return load_of(self._source.config, self._runtime, self._goal.context, slides=slides)

    def _needed(self, weights: int) -> Memory:
        return self._runtime.memory(weights, self._load, self._goal.serving)

    def _named(self, recipes: Sequence[Recipe]) -> list[Recipe]:
        """A mix takes the name of the stock type nearest in size that no other output has."""
        named = [recipe for recipe in recipes if not recipe.size]
        for recipe in (recipe for recipe in recipes if recipe.size):
            format, size = TYPES[recipe.type].format, recipe.size or 0
            if any((TYPES[r.type].format, r.size) == (format, size) for r in named):
                raise BitkilnError(
                    "A size makes one mix of all of a format's types. Give one ",
                    Option("type"),
                    f" of {format}, with a list of sizes for several outputs.",
                )
            if format in _MIXED:
                every, taken = Candidates(self._source, recipe), {own.name for own in named}
                names = filter(self._has_method_for, home_of(format, diffusion=False).ladder)
                drafts = filter(None, map(every.draft, names))
                nearest = sorted(drafts, key=lambda draft: abs(draft.output_bytes - size))
                renamed = (replace(recipe, type=draft.name) for draft in nearest)
                free = (own for own in renamed if own.name not in taken and not self._in_use(own))
                recipe = next(free, None) or self._unnamed(recipe)
            named.append(recipe)
        return sorted(named, key=lambda recipe: not recipe.size)

    def _unnamed(self, mix: Recipe) -> Recipe:
        """Name a mix by its own type when no stock name is left, or refuse if that is taken."""
        if self._in_use(mix):
            raise BitkilnError(
                "A mix is named for a stock type, and the destination has a file of each. ",
                Use("out" if self._request.push is None else "push"),
                ".",
            )
        return mix

    def _check_size(self, size: int) -> None:
        if not (memory := self._needed(size)).fits:
            raise BitkilnError(
                f"That size does not fit: {memory_sum(memory, self._goal.context)}. ",
                "Give a smaller ",
                Option("size"),
                ", or leave it out.",
            )

    def _drafts(self, names: Sequence[str]) -> Iterator[Draft]:
        return filter(None, map(self._all.draft, filter(self._has_method_for, names)))

    def _has_method_for(self, name: str) -> bool:
        plain = self._request.recipe.method == "nearest" and not self._goal.open_method
        return not (plain and TYPES[name].needs_importance)

    def _memory(self, draft: Draft) -> Memory | None:
        if not self._goal.fit:
            return None
        unpacked = TYPES[draft.name].format in self._runtime.unpacks
        if self._offloads(draft) or self._runtime.name == "comfyui":
            return self._needed(draft.largest_part_bytes)
        return self._needed(draft.dense_bytes if unpacked else draft.output_bytes)

    def _offloads(self, draft: Draft) -> bool:
        """Whether diffusers has to hold a pipeline's parts on the device one at a time."""
        whole = self._goal.fit and self._runtime.name == "diffusers"
        return bool(whole) and not self._needed(draft.output_bytes).fits

    def _fits(self, draft: Draft) -> bool:
        memory = self._memory(draft)
        return not memory or memory.fits

    def _homes(self, draft: Draft) -> str:
        return ", ".join(
            runtime.label
            for name, runtime in RUNTIMES.items()
            if TYPES[draft.name].format in runtime.formats
            and runtime.diffusion == self._runtime.diffusion
            and not draft.format.obstacle_in(name)
        )

    def _check_loads(self, recipe: Recipe) -> None:
        runtime = self._goal.runtime or ""
        if problem := format_for(recipe, self._source).obstacle_in(runtime):
            other = "llama.cpp" if TYPES[recipe.type].format == GGUF else "vllm"
            raise BitkilnError(
                f"{self._runtime.label} does not load this model in {recipe.type}: {problem}. ",
                Use("type", "auto") if runtime == "vllm" else Use("runtime", other),
                ".",
            )

    def offered(self, names: Sequence[str]) -> tuple[str, ...]:
        return able_types(self._source, names)

    def _check_kind(self, runtime: Runtime) -> None:
        if runtime.diffusion != self._source.diffusion:
            raise BitkilnError(
                f"{runtime.label} does not run {self._source.kind} models. ", self._elsewhere(), "."
            )

    def _elsewhere(self) -> Option:
        diffusion, offered = self._source.diffusion, types_for(self._source)
        able = tuple(
            name
            for name, runtime in RUNTIMES.items()
            if runtime.diffusion == diffusion
            and any(self._drafts([kind for kind in runtime.usual if kind in offered]))
        )
        return Use("runtime", able) if able else Use("type", "none")

    def _best(self) -> Draft:
        goal, runtime = self._goal, self._runtime
        named = goal.runtime or runtime.diffusion
        names = runtime.ladder if goal.fit else runtime.usual if named else _ANYWHERE
        drafts = []
        for draft in self._drafts(names):
            if goal.runtime not in (None, "vllm", "transformers"):
                self._check_loads(draft.format.recipe)
            if self._fits(draft) and not self._offloads(draft):
                return draft
            drafts.append(draft)
        if offloaded := next(filter(self._fits, drafts), None):
            return offloaded
        if drafts:
            least = min(drafts, key=lambda draft: draft.output_bytes)
            raise self._too_large(least, f"Not even {least.name} fits", None)
        usual = next((name for name in runtime.usual if name in names), names[0])
        refusal = self._all.refusals[usual]
        if not goal.runtime or refusal.about != "type":
            raise refusal
        # Its advice names types, which this runtime would not load.
        problem = next(part for part in refusal.message.parts if isinstance(part, str))
        problem = problem[: problem.rfind(". ") + 1]
        raise BitkilnError(
            f"This model cannot be made for {runtime.label}. {problem} ", self._elsewhere(), "."
        )

    def _too_large(self, draft: Draft, lead: str, smaller: Draft | None) -> BitkilnError:
        memory = self._memory(draft)
        assert memory
        advice: str = "Choose a smaller model or a device with more memory."
        if smaller:
            advice = Message(Use("type", smaller.name), ", which does.")
        elif self._runtime.room_for_weights(Load(), self._goal.serving) > memory.weights:
            advice = Message("Give a shorter ", Option("context"), ", or choose a smaller model.")
        return BitkilnError(
            f"{lead}: {memory_sum(memory, self._goal.context)}. ",
            advice,
            about="type" if smaller else "fit",
        )

    def _why(self, name: str) -> str:
        goal = self._goal
        if not goal.open_type:
            return "The type is as you chose it"
        if goal.fit:
            room = human_bytes(goal.fit * goal.serving.gpus)
            return f"{name} is the largest usual type that {self._runtime.label} can run in {room}"
        if goal.runtime:
            return f"{name} is the usual choice for {self._runtime.label}"
        return f"With no runtime given, {name} is the usual choice for this model"


def far_warnings(plans: Sequence[Plan]) -> list[str]:
    """For the types that were asked for by name."""
    return [
        f"{plan.recipe.type} has only {bits:.1f} bits a weight, so expect an output that is far "
        "from the original, unless the model is very large."
        for plan in plans
        if 0 < (bits := bits_of(plan.quantized) or 0) < _FAR_BITS
    ]
