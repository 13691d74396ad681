"""A peft LoRA adapter, and its merge into a base model."""

import copy
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from bitkiln.model import classes
from bitkiln.model.adapter import config as model_config
from bitkiln.model.adapter import trained_config
from bitkiln.model.adapter.changes import Change, Changes, Matcher, Place, vocabulary_paths
from bitkiln.model.adapter.checks import check_parts
from bitkiln.model.adapter.folder import AdapterTensors, adapter_prefix
from bitkiln.model.adapter.layout import Layout, orient_experts
from bitkiln.model.adapter.merge import Merged
from bitkiln.model.adapter.mlx import peft_config
from bitkiln.model.adapter.settings import CONFIG, Settings
from bitkiln.model.adapter.ties import Twins, look_different, spread, tie_groups, twins_of
from bitkiln.model.names import Names
from bitkiln.model.skeleton import CLASSIFIER, Skeleton, within
from bitkiln.records.errors import BitkilnError
from bitkiln.records.tensors import Span
from bitkiln.storage.local_paths import without_paths
from bitkiln.storage.repo import Repo
from bitkiln.storage.tensors.source import TensorSource
from bitkiln.storage.text_files import read_json

Code = Mapping[str, bytes] | None


def read_settings(repo: Repo) -> Settings:
    if (file := adapter_prefix(repo) + CONFIG) not in repo.files:
        nested = [name.rpartition("/")[0] for name in repo.files if name.endswith(f"/{CONFIG}")]
        step = f"its subfolder {nested[-1]}" if nested else "the one that peft saved"
        raise BitkilnError(
            f"{repo.name} has no {CONFIG}, so it is not an adapter's folder. Give {step}."
        )
    return Settings.of(peft_config(read_json(repo, file)))


class Adapter:
    """Call `adapt_config` and then `merge`, for the same base. `notes` then says what was found.

    `base_files` are the names in the base's folder, or None if that is the adapter's folder too.
    """

    def __init__(
        self, repo: Repo, *, pickles: bool, base_files: Collection[str] | None = ()
    ) -> None:
        self.repo, self.prefix, self.built_in = repo, adapter_prefix(repo), base_files is None
        self._settings = read_settings(repo)
        self._tensors = AdapterTensors(repo, base_files, pickles=pickles)
        self.other_adapters = self._tensors.other_adapters
        check_parts(self._tensors.parts, self._settings, self._tensors.infos)
        has_config = not self.built_in and (file := f"{self.prefix}config.json") in repo.files
        trained = read_json(repo, file) if has_config else {}
        # People copy adapter_config.json to that name, for tools that want one.
        self.trained_config = {} if "peft_type" in trained else without_paths(trained)
        self.notes: list[str] = []
        if ignored := self._settings.ignored:
            self.notes.append(f"Like peft, bitkiln ignores {_some(ignored)} in {CONFIG}.")
        self._before: Skeleton | None = None
        self._new_head = False
        self.is_plain = not any(part.file for part in self._tensors.parts)
        """Whether peft would make the same model of the base and its own two files."""

    def spans(self) -> list[Span]:
        """The byte ranges of all its weights, in the adapter's repo."""
        tensors = self._tensors
        return list(dict.fromkeys(span for key in tensors.infos for span in tensors.spans(key)))

    def adapt_config(
        self, config: dict[str, Any], code: Code = None, stored: Collection[str] = ()
    ) -> dict[str, Any]:
        """The merged model's config.json. `code` is as for `Skeleton`, `stored` the base's keys."""
        based, before = self._choose_class(config, code, stored)
        self._before, self._new_head = before, based != config
        changes = self._matcher(before, stored).changes()
        adapted = copy.deepcopy(based)
        if self.trained_config:
            adapted = trained_config.overlay(adapted, copy.deepcopy(self.trained_config))
        groups = tie_groups(before.ties)
        for group in groups:
            spread(changes, group, vocabulary_paths(before)[0])
        model_config.set_labels(adapted, before, changes, self._tensors.infos)
        model_config.set_vocabulary(adapted, before, changes, self._tensors.infos)
        trained_config.drop_absent_tokens(adapted, based)
        if parted := [group for group in groups if self._twins(changes, group) is None]:
            untied = copy.deepcopy(adapted)
            model_config.untie(untied, before)
            # T5 stays tied, and reads the flag as a change to its output's scale. The loader
            # keeps such tensors apart when the files hold different values for them.
            if parted[0][-1] not in Skeleton(untied, code=code).ties:
                return untied
        return adapted

    def merge(self, base: TensorSource, names: Names) -> TensorSource:
        """`names` is for the adapted config. The work is done as each tensor is read."""
        before = self._before or names.skeleton
        matcher = self._matcher(names.skeleton, base.infos)
        changes = matcher.changes()
        idle = matcher.idle | _drop_random_pooler(changes, names)
        orient_experts(changes, names.skeleton, self._tensors.infos, self._settings.peft_version)
        layout = Layout(base.infos, names, self._tensors.infos, before)
        for group in tie_groups(before.ties):
            self._add_tied(layout, changes, _really_tied(group, base, names), names.skeleton)
        for place, change in changes.items():
            layout.add(place, change)
        layout.resize_the_rest()
        kept = base.infos
        if self._new_head:
            _check_head(names, layout)
            kept = {key: info for key, info in kept.items() if key in names.paths}
        self._note(names.skeleton, before, idle, base.infos.keys() - kept.keys())
        return Merged(base, kept, self._tensors, layout.edits)

    def _matcher(self, skeleton: Skeleton, stored: Collection[str]) -> Matcher:
        return Matcher(self._tensors.parts, self._settings, skeleton, stored)

    def _choose_class(
        self, config: dict[str, Any], code: Code, stored: Collection[str]
    ) -> tuple[dict[str, Any], Skeleton]:
        """The class that the adapter states, or the base's, or else one that has all its layers."""

        def build(name: str | None) -> tuple[dict[str, Any], Skeleton]:
            named = config | {"architectures": [name]} if name else config
            return named, Skeleton(named, code=code)

        stated = model_config.stated_class(config, self._settings, code is not None)
        trained = None if code else trained_config.trained_class(config, self.trained_config)
        first = _, skeleton = build(stated or trained)
        matcher = self._matcher(skeleton, stored)
        # Other classes have the same blocks, so they can only help with a layer outside them.
        if stated or all(_in_block(part.owner) for part in matcher.unplaced):
            return first
        kind = skeleton.model_type
        others = [model_config.noted_class(self._settings, kind), *classes.stock_classes(kind)]
        fitting = []
        for name in filter(None, classes.offered_classes(config).values() if code else others):
            with suppress(BitkilnError):
                other = _, skeleton = build(name)
                found = self._matcher(skeleton, stored)
                if all(_in_block(part.owner) for part in found.unplaced) and not found.strays:
                    held = {place.path for place in found.changes()}
                    fitting.append((len(_lacking(Names(skeleton, stored), held)), other))
        return min(fitting, key=lambda pair: pair[0])[1] if fitting else first

    def _note(self, now: Skeleton, before: Skeleton, idle: set[str], dropped: set[str]) -> None:
        if self._new_head:
            left = f" The base's {_some(dropped)} has no place in it." if dropped else ""
            self.notes.append(f"The adapter makes the model a {now.architecture}.{left}")
        if idle:
            self.notes.append(
                f"The adapter's factors for {_some(idle)} are left out: the model lacks that layer."
            )
        old, new = before.config.to_dict(), now.config.to_dict()
        changed = [
            name for name in old if name in self.trained_config and old[name] != new.get(name)
        ]
        self.is_plain &= not changed
        if changed:
            self.notes.append(f"The adapter's config.json changes {_some(changed)}.")

    def _twins(self, changes: Changes, group: list[str]) -> list[Twins] | None:
        return twins_of(changes, group, self._tensors, self._settings.ensure_weight_tying)

    def _add_tied(self, layout: Layout, changes: Changes, group: list[str], now: Skeleton) -> None:
        """Add the edits for a group of tied tensors, and remove its members from `changes`."""
        spread(changes, group, vocabulary_paths(now)[0])
        stored = [key for path in group for key in layout.keys(path)]
        if not stored:
            return
        twins = {path: self._twins(changes, [group[0], path]) for path in group}
        still_tied = {*now.ties, *now.ties.values()}
        parting = None in twins.values()
        for path in group:
            change = changes.pop(Place(path), Change())
            if layout.keys(path):
                if change.keys:
                    layout.add(Place(path), change)
            elif path not in still_tied or twins[path] is None or (parting and path == group[0]):
                layout.supply(path, change, stored[0])
        if not parting and (edit := layout.edits.get(stored[0])):
            edit.twins = [pair for got in twins.values() for pair in got or ()]


def _really_tied(group: list[str], base: TensorSource, names: Names) -> list[str]:
    """The members that stay tied: the loader unties one whose values are in the files."""
    stored = {path: names.keys[path][0] for path in group if path in names.keys}
    first = next(iter(stored.values()), "")
    apart = {
        path for path, key in stored.items() if key != first and look_different(base, first, key)
    }
    return [path for path in group if path not in apart]


def _some(names: Collection[str], most: int = 3) -> str:
    more = len(names) - most
    return ", ".join(name[:100] for name in sorted(names)[:most]) + f" and {more} more" * (more > 0)


def _in_block(name: str) -> bool:
    """Whether a layer lies inside a numbered block. A head's numbered layers do not count."""
    return any(part.isdecimal() for part in name.split(".")[:-2]) or ".layers." in name


def _drop_random_pooler(changes: Changes, names: Names) -> set[str]:
    """An encoder that was saved without its pooler gets a random one each time it is loaded."""
    places = [
        place
        for place, change in changes.items()
        if "pooler" in place.path.split(".") and not (change.whole or place.path in names.keys)
    ]
    for place in places:
        del changes[place]
    return {place.path.rpartition(".")[0] for place in places}


def _lacking(names: Names, held: Collection[str]) -> list[str]:
    """The head's tensors that neither the base nor `held` has. A classifier's pooler counts."""
    skeleton = names.skeleton
    there = {*names.keys, *held, *skeleton.ties}
    base = (
        skeleton.module.base_model_prefix
        if skeleton.module.base_model is not skeleton.module
        else ""
    )
    return [
        path
        for path in skeleton.tensors
        if path not in there
        and (not within(path, base) or (skeleton.kind == CLASSIFIER and ".pooler." in path))
    ]


def _check_head(names: Names, layout: Layout) -> None:
    for path in _lacking(names, layout.edits):
        raise BitkilnError(
            f"The adapter was trained as {names.skeleton.architecture}, but neither it nor the "
            f"base holds {path}. Train it with that layer in modules_to_save, or correct task_type "
            f"in its {CONFIG}."
        )
