"""What an adapter does to parameters that the base ties together."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from bitkiln.model.adapter.changes import Change, Changes, Place
from bitkiln.model.adapter.keys import MAGNITUDE, SAVED, TOKENS, TRAINED, A, B
from bitkiln.records.errors import BitkilnError
from bitkiln.storage.tensors.source import TensorSource


@dataclass(frozen=True)
class Twins:
    """Two of the adapter's tensors that must be equal for a tie to hold."""

    first: str
    second: str
    transposed: bool = False

    def equal(self, tensors: TensorSource) -> bool:
        first, second = tensors.read(self.first), tensors.read(self.second)
        return torch.equal(first, second.t() if self.transposed else second)

    def check(self, tensors: TensorSource) -> None:
        if not self.equal(tensors):
            raise BitkilnError(
                f"The adapter's {self.first} and {self.second} differ, though they are tied. "
                "Set tie_word_embeddings to false in a copy of the base's config.json."
            )


def tie_groups(ties: Mapping[str, str]) -> list[list[str]]:
    """Each set of tied paths, with the one that the others follow first."""
    groups: dict[str, list[str]] = {}
    for path, source in ties.items():
        groups.setdefault(source, [source]).append(path)
    return list(groups.values())


def spread(changes: Changes, group: list[str], embedding: str | None) -> None:
    """Apply to every tied member what peft shares: saved base weights, and trained tokens.

    Low-rank factors and modules_to_save act on their own layer only.
    """
    members = {path: changes.get(Place(path), Change()) for path in group}
    shared = next((change.shared for change in members.values() if change.shared), None)
    leader = members.get(embedding or "", Change())
    for path, change in members.items():
        change = replace(change, keys=dict(change.keys))
        if shared and not change.whole:
            change.keys[SAVED] = shared
        if leader.tokens and change.tokens in ([], leader.tokens) and TRAINED not in change.keys:
            change.keys[TOKENS], change.tokens = leader.keys[TOKENS], leader.tokens
        if change.keys:
            changes[Place(path)] = change


def twins_of(
    changes: Changes, group: list[str], tensors: TensorSource, ensured: bool
) -> list[Twins] | None:
    """The tensors that must be equal, or None if untied. `ensured` is ensure_weight_tying."""
    first, *others = (changes.get(Place(path), Change()) for path in group)
    twins: list[Twins] = []
    for other in others:
        wholes = _whole_twins(first, other, tensors, ensured)
        factors = _factor_twins(first, other, tensors, ensured)
        if wholes is None or factors is None or first.keys.get(TOKENS) != other.keys.get(TOKENS):
            return None
        twins += wholes + factors
    return twins


def look_different(tensors: TensorSource, first: str, second: str) -> bool:
    """True only where headers or first bytes prove it."""
    if tensors.infos[first] != tensors.infos[second]:
        return True
    samples = tensors.sample(first), tensors.sample(second)
    return None not in samples and samples[0] != samples[1]


def _whole_twins(
    one: Change, other: Change, tensors: TensorSource, ensured: bool
) -> list[Twins] | None:
    if one.whole == other.whole:
        return []
    if not (one.whole and other.whole) or (TRAINED in one.keys | other.keys and not ensured):
        return None
    different = look_different(tensors, one.whole, other.whole)
    return None if different else [Twins(one.whole, other.whole)]


def _factor_twins(
    one: Change, other: Change, tensors: TensorSource, ensured: bool
) -> list[Twins] | None:
    if A not in one.keys | other.keys:
        return []
    mirrored = A in one.keys and A in other.keys and one.transposed and not other.transposed
    if not (ensured and mirrored and one.scale == other.scale) or MAGNITUDE in one.keys:
        return None
    # peft ties factors through shared memory, which a cast or a move can end unnoticed.
    # This pair is only rank by width, so it is cheap to read.
    if not Twins(one.keys[B], other.keys[A], transposed=True).equal(tensors):
        return None
    return [Twins(one.keys[A], other.keys[B], transposed=True)]
