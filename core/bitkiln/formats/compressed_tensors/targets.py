"""Naming the layers of each config group, where a model has several."""

import re
from collections import Counter
from collections.abc import Sequence

from bitkiln.records.plan import Weight

# transformers unpacks all routed experts by the first group that has this word in a pattern.
_EXPERTS = r"re:.*\.experts\.\d+\..*"


def targets_by_codec(weights: Sequence[Weight]) -> dict[str, list[str]]:
    """No layer matches two groups, since loaders differ in which one they would take.

    Loaders put different prefixes before a layer's name, so patterns match the end of its path.
    """
    layers = [weight for weight in weights if not weight.expert]
    names = {w: dict.fromkeys([w.module, w.key.removesuffix(".weight")]) for w in layers}
    uses = Counter(end for own in names.values() for end in {e for n in own for e in _ends(n)})
    targets = {weight.codec: [_EXPERTS] for weight in weights if weight.expert}
    for weight, own in names.items():
        ends = (next((end for end in _ends(name) if uses[end] == 1), None) or name for name in own)
        for end in dict.fromkeys(ends):
            pattern = re.escape(end).replace("experts", "expert[s]")
            prefix = r"(.*\.)?" * (uses[end] == 1)
            targets.setdefault(weight.codec, []).append(f"re:{prefix}{pattern}$")
    return targets


def _ends(path: str) -> list[str]:
    """The path's suffixes, from the one that starts at the list of blocks to the whole path."""
    parts = path.split(".")
    start = next((place for place, part in enumerate(parts[1:]) if part.isdecimal()), 0)
    return [".".join(parts[place:]) for place in range(start, -1, -1)]
