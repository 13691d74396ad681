"""Which of a model's parameters an adapter changes, and with which of its tensors."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from torch import nn

from bitkiln.model.adapter.keys import BIAS, FROZEN, SAVED, TOKENS, TRAINED, WHOLE, A, B, Part
from bitkiln.model.adapter.settings import CONFIG, CORRECT_IT, USE_PEFT, Settings
from bitkiln.model.names import Names
from bitkiln.model.skeleton import Skeleton
from bitkiln.records.errors import BitkilnError

RIGHT_BASE = "Give the base model that the adapter was trained on."
# What trainers and other libraries call the head.
_HEAD = re.compile(
    r"(?:[a-z_]+\.)*(?:lm_head|unembed(?:_tokens|ding)?|embed_out|output(?:_layer)?)\.(weight|bias)"
)


@dataclass(frozen=True)
class Place:
    """A parameter, or one expert's matrix in it, by number and projection."""

    path: str
    expert: tuple[int, str] | None = None


@dataclass
class Change:
    """`keys` has the adapter's key for each role. `transposed` weights are [inputs, outputs]."""

    keys: dict[str, str] = field(default_factory=dict)
    rank: int = 0
    scale: float = 0
    transposed: bool = False
    tokens: list[int] = field(default_factory=list)

    @property
    def whole(self) -> str | None:
        """The key of the tensor that replaces the base's."""
        return next((self.keys[role] for role in WHOLE if role in self.keys), None)

    @property
    def shared(self) -> str | None:
        """The key of a tensor that also replaces everything tied to it."""
        return self.keys.get(SAVED) or self.keys.get(FROZEN)

    @property
    def label(self) -> str:
        return next(iter(self.keys.values()))[:200]


Changes = dict[Place, Change]


class Matcher:
    """Finds the adapter's names in a model, whichever transformers version wrote them.

    `stored` are the keys in the base's files.
    """

    def __init__(
        self, parts: list[Part], settings: Settings, skeleton: Skeleton, stored: Collection[str]
    ) -> None:
        self._parts, self._settings, self._skeleton = parts, settings, skeleton
        self._stored = stored
        self._order = {path: number for number, path in enumerate(skeleton.tensors)}
        wanted = {name for part in parts for name in (_plain_name(part), *self._targeted(part))}
        self._names = Names(skeleton, {form for name in wanted for form in self._forms(name)})

    @cached_property
    def unplaced(self) -> list[Part]:
        places = ((part, self._targeted_parameter(part)) for part in self._parts)
        return [part for part, targeted in places if not self._place(targeted or _plain_name(part))]

    @cached_property
    def idle(self) -> set[str]:
        """Layers with factors that the model does not build, so that peft leaves them out."""
        factors = {part.owner for part in self._parts if part.role == A}
        absent = {part.owner for part in self.unplaced if part.role == A and self._is_gone(part)}
        return absent if absent != factors else set()

    @cached_property
    def strays(self) -> list[Part]:
        def layer(part: Part) -> str:
            return part.owner.rpartition(".")[0] if part.role in WHOLE else part.owner

        return [part for part in self.unplaced if layer(part) not in self.idle]

    def changes(self) -> Changes:
        found: Changes = {}
        for part in self._parts:
            targeted = self._targeted_parameter(part)
            if place := self._place(targeted or _plain_name(part)):
                self._add(found.setdefault(place, Change()), part, place, targeted)
            elif part.role == BIAS and self._place(f"{part.owner}.weight"):
                raise BitkilnError(
                    f"The adapter has lora_bias, and {part.owner} has no bias to add it to. "
                    "Quantize the base alone, and load the adapter onto it with peft."
                )
        if strays := self.strays:
            advice = " If that file is no part of the model, give a copy of the folder without it."
            raise BitkilnError(
                f"The adapter's tensor {strays[0].key[:200]} matches nothing in "
                f"{self._skeleton.architecture} ({len(strays)} of its {len(self._parts)} tensors "
                f"do not match). {RIGHT_BASE}{advice * bool(strays[0].file)}"
            )
        return found

    def _is_gone(self, part: Part) -> bool:
        """Whether the model omits the layer, though its files or other blocks have it."""
        for form in self._forms(_plain_name(part)):
            path = self._names.renamed(form)
            owner = path.rsplit(".", 2)[0]
            if path in self._unused or (owner in self._modules and _any_block(path) in self._kinds):
                return True
        return False

    @cached_property
    def _unused(self) -> set[str]:
        return set(map(self._names.renamed, self._stored))

    @cached_property
    def _modules(self) -> set[str]:
        return {path for path, _ in self._skeleton.module.named_modules()}

    @cached_property
    def _kinds(self) -> set[str]:
        return set(map(_any_block, self._skeleton.tensors))

    @cached_property
    def _head_path(self) -> str | None:
        return vocabulary_paths(self._skeleton)[1]

    def _add(self, change: Change, part: Part, place: Place, targeted: str | None) -> None:
        role = part.role
        if role == SAVED and self._settings.trains_a_copy(part.owner):
            # The key with the wrapper's name in it holds the same values.
            change.keys.setdefault(TRAINED, part.key)
            return
        if role in change.keys and role != TRAINED:
            raise BitkilnError(
                f"The adapter holds both {change.keys[role][:200]} and {part.key[:200]} for one "
                "layer. Save it again with save_pretrained."
            )
        change.keys[role] = part.key
        if role == TOKENS:
            change.tokens = self._settings.tokens(part.owner) or []
        if role in (A, BIAS):
            change.rank = self._settings.rank(targeted or part.owner)
            change.scale = self._settings.scale(targeted or part.owner)
        if role == A and not targeted:
            self._check_layer(part, place)
            layer = place.path.rpartition(".")[0]
            change.transposed = self._skeleton.is_transposed(layer) or isinstance(
                self._skeleton.module.get_submodule(layer), nn.Embedding
            )

    def _check_layer(self, part: Part, place: Place) -> None:
        layer = place.path.rpartition(".")[0]
        module = self._skeleton.module.get_submodule(layer)
        if getattr(module, "groups", 1) != 1 or getattr(module, "transposed", False):
            raise BitkilnError(
                f"The adapter changes {layer}, a grouped or transposed convolution, which cannot "
                "be merged. Train it without that layer, or load it onto the base with peft."
            )
        # With ensure_weight_tying, peft takes the head out of target_modules and still adapts it.
        implied = self._settings.ensure_weight_tying and module is _head(self._skeleton)
        if not (implied or self._settings.targets(part.owner) or self._settings.targets(layer)):
            raise BitkilnError(
                f"The adapter has weights for {part.owner[:200]}, a layer that its {CONFIG} does "
                f"not target, so peft would leave them out. {CORRECT_IT}"
            )

    def _targeted(self, part: Part) -> list[str]:
        """The names under the part's module that target_parameters selects."""
        if part.role not in (A, B):
            return []
        targets = self._settings.target_parameters or ()
        names = {target: f"{part.owner}.{target.rpartition('.')[2]}" for target in targets}
        return list({name for target, name in names.items() if f".{name}".endswith(f".{target}")})

    def _targeted_parameter(self, part: Part) -> str | None:
        """peft wraps parameters in the order of definition, so the last one is outermost."""
        places = {name: place for name in self._targeted(part) if (place := self._place(name))}
        names = sorted(places, key=lambda name: -self._order[places[name].path])
        if names and part.depth >= len(names):
            raise BitkilnError(
                f"The adapter's tensor {part.key[:200]} matches none of the target_parameters in "
                f"its {CONFIG}. {CORRECT_IT}"
            )
        return names[part.depth] if names else None

    def _forms(self, name: str) -> Iterator[str]:
        yield name
        # An adapter for the text model alone also fits that model inside a multimodal one.
        if text := self._skeleton.language_model:
            yield f"{text}.{name.removeprefix('model.')}"
        if (head := _HEAD.fullmatch(name)) and self._head_path:
            yield self._head_path.removesuffix("weight") + head[1]

    def _place(self, name: str) -> Place | None:
        for form in self._forms(name):
            if path := self._names.paths.get(form):
                expert = self._names.expert_of(form)
                if form in self._names.converted and form != path and not expert:
                    raise rearranged(name)
                return Place(path, expert)
        return None


def rearranged(name: str) -> BitkilnError:
    return BitkilnError(
        f"The adapter changes {name[:200]}, which transformers rearranges as it loads the base, "
        f"in a way that bitkiln does not follow. {USE_PEFT}"
    )


def _plain_name(part: Part) -> str:
    if part.role in WHOLE:
        return part.owner
    return f"{part.owner}.{'bias' if part.role == BIAS else 'weight'}"


def _any_block(path: str) -> str:
    return re.sub(r"\.\d+\.", ".*.", path, count=1)


def _head(skeleton: Skeleton) -> nn.Module | None:
    head: nn.Module | None = skeleton.module.get_output_embeddings()
    return head


def vocabulary_paths(skeleton: Skeleton) -> tuple[str | None, str | None]:
    """The weights of the input embedding and of the head, where the model has them."""
    try:
        embedding = skeleton.module.get_input_embeddings()
    except NotImplementedError:
        embedding = None
    paths = {module: f"{path}.weight" for path, module in skeleton.module.named_modules()}
    found = paths.get(embedding) if isinstance(embedding, nn.Embedding) else None
    return found, paths.get(_head(skeleton))
