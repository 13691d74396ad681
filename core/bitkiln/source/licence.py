"""The licence of a model with an adapter merged into it, which is bound by both of theirs."""

from dataclasses import replace

from bitkiln.source.card import SourceCard, read_card
from bitkiln.source.repos import Repos

_FIELDS = ("license", "license_name", "license_link")
_PERMISSIVE = ("apache", "mit", "bsd", "isc", "cc0", "unlicense", "zlib", "wtfpl")


def merged_card(repos: Repos) -> tuple[SourceCard, str | None]:
    """The base's card with both cards' tags and the stricter licence, and a note on that."""
    base = read_card(repos.model)
    adapter = read_card(repos.adapter) if repos.adapter else base
    if tags := [*base.metadata.get("tags", ()), *adapter.metadata.get("tags", ())]:
        base = replace(base, metadata=base.metadata | {"tags": list(dict.fromkeys(tags))})
    ours, theirs = _licence(base), _licence(adapter)
    if not theirs or theirs.lower() == ours.lower():
        return base, None
    note = (
        f"The adapter's licence is {theirs}, and the base's is {ours or 'not stated'}. Both apply."
    )
    if _strictness(theirs) <= _strictness(ours):
        return base, note
    kept = {name: value for name, value in base.metadata.items() if name not in _FIELDS}
    taken = {name: value for name, value in adapter.metadata.items() if name in _FIELDS}
    return replace(base, metadata=taken | kept), note


def _licence(card: SourceCard) -> str:
    value = card.metadata.get("license_name") or card.metadata.get("license") or ""
    return (", ".join(value) if isinstance(value, list) else str(value))[:100]


def _strictness(licence: str) -> int:
    """Permissive, then attribution only, then any other or none, then non-commercial."""
    name = licence.lower()
    if any(word in name for word in ("-nc", "noncommercial", "non-commercial", "research")):
        return 3
    return (
        0 if name.startswith(_PERMISSIVE) else 1 if name.removeprefix("cc-by-")[:1].isdigit() else 2
    )
