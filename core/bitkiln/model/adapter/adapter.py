"""A peft LoRA adapter, and the model that it makes of a base."""

import copy
from collections.abc import Mapping
from typing import Any

from bitkiln.model.adapter import config as model_config
from bitkiln.model.adapter.changes import Change, Changes, Matcher, Place, vocabulary_paths
from bitkiln.model.adapter.checks import check_parts
from bitkiln.model.adapter.keys import read_parts
from bitkiln.model.adapter.layout import Layout, orient_experts
from bitkiln.model.adapter.merge import Merged
from bitkiln.model.adapter.settings import CONFIG, Settings
from bitkiln.model.adapter.ties import Twins, look_different, spread, tie_groups, twins_of
from bitkiln.model.names import Names
from bitkiln.model.skeleton import Skeleton, within
from bitkiln.records.errors import BitkilnError
from bitkiln.records.tensors import Span
from bitkiln.storage.repo import Repo
from bitkiln.storage.tensors.find import open_weights
from bitkiln.storage.tensors.source import TensorSource
from bitkiln.storage.text_files import read_json

_FULL_WEIGHTS = [
    name + index
    for name in ("model.safetensors", "pytorch_model.bin")
    for index in ("", ".index.json")
]


def is_adapter(repo: Repo) -> bool:
    return CONFIG in repo.files and not any(name in repo.files for name in _FULL_WEIGHTS)


class Adapter:
    """Call `adapt_config` and then `merge`, for the same base."""

    def __init__(self, repo: Repo, *, pickles: bool) -> None:
        if CONFIG not in repo.files:
            nested = [name.rpartition("/")[0] for name in repo.files if name.endswith(f"/{CONFIG}")]
            step = f"its subfolder {nested[-1]}" if nested else "the one that peft saved"
            raise BitkilnError(
                f"{repo.name} has no {CONFIG}, so it is not an adapter's folder. Give {step}."
            )
        self.repo = repo
        self._settings = Settings.of(read_json(repo, CONFIG))
        self.base = self._settings.base_model_name_or_path.strip() or None
        self.base_revision = self._settings.revision.strip() or None
        self._tensors = open_weights(repo, pickles=pickles, stem="adapter_model")
        self._parts = read_parts(self._tensors.infos)
        check_parts(self._parts, self._settings, self._tensors.infos)
        self._before: Skeleton | None = None
        self._new_head = False

    def spans(self) -> list[Span]:
        """All of its weights, in its own repo."""
        tensors = self._tensors
        return list(dict.fromkeys(span for key in tensors.infos for span in tensors.spans(key)))

    def adapt_config(
        self, config: dict[str, Any], code: Mapping[str, bytes] | None = None
    ) -> dict[str, Any]:
        """The merged model's config.json. `code` is the base's Python, as `Skeleton` takes it."""
        adapted = copy.deepcopy(config)
        model_config.set_architecture(adapted, self._settings)
        self._new_head = adapted != config
        self._before = before = Skeleton(adapted, code=code)
        changes = self._changes(before)
        groups = tie_groups(before.ties)
        for group in groups:
            spread(changes, group, vocabulary_paths(before)[0])
        model_config.set_labels(adapted, before, changes, self._tensors.infos)
        model_config.set_vocabulary(adapted, before, changes, self._tensors.infos)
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
        changes = self._changes(names.skeleton)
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
        return Merged(base, kept, self._tensors, layout.edits)

    def _changes(self, skeleton: Skeleton) -> Changes:
        return Matcher(self._parts, self._settings, skeleton).changes()

    def _twins(self, changes: Changes, group: list[str]) -> list[Twins] | None:
        return twins_of(changes, group, self._tensors, self._settings.ensure_weight_tying)

    def _add_tied(self, layout: Layout, changes: Changes, group: list[str], now: Skeleton) -> None:
        """Lay out a group that the base ties, and take its members out of `changes`."""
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
    """The loader does not tie a tensor whose own values are in the files."""
    stored = {path: names.keys[path][0] for path in group if path in names.keys}
    first = next(iter(stored.values()), "")
    apart = {
        path for path, key in stored.items() if key != first and look_different(base, first, key)
    }
    return [path for path in group if path not in apart]


def _check_head(names: Names, layout: Layout) -> None:
    skeleton = names.skeleton
    held = {*names.keys, *layout.edits, *skeleton.ties}
    for path in skeleton.tensors:
        if path not in held and not within(path, skeleton.module.base_model_prefix):
            raise BitkilnError(
                f"The adapter was trained as {skeleton.architecture}, but neither it nor the base "
                f"holds {path}. Train it with that layer in modules_to_save, or correct task_type "
                f"in its {CONFIG}."
            )
