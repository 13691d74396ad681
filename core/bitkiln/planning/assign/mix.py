"""Giving each tensor its own type, so that the weight files keep within a size."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from bitkiln.formats.base import Codec, Format, changed, first_fit
from bitkiln.formats.encoder import Encoder
from bitkiln.planning.assign.allocate import Offer, allocate
from bitkiln.records.advice import Option
from bitkiln.records.errors import BitkilnError
from bitkiln.records.mix import Sensitivity
from bitkiln.records.plan import Weight
from bitkiln.wording.units import human_bytes

Costs = Mapping[str, Mapping[str, float]]
"""By parameter path and `label`, the KL that each of its weights adds."""

DENSE = "dense"


@dataclass(frozen=True)
class _Storage:
    """One way to store weights that must share their type. Without a codec they stay dense."""

    codec: Codec | None
    bytes: int
    """The bytes taken in the file."""


def label(codec: Codec) -> str:
    return f"{codec.name}/{codec.group}"


class Mixer:
    """`weights` are as the format assigns them without a size."""

    def __init__(self, format: Format[Any], weights: Sequence[Weight]) -> None:
        self._format, self._weights = format, weights
        units: dict[str, list[Weight]] = {}
        for weight in (weight for weight in weights if weight.codec):
            units.setdefault(format.mix_unit(weight), []).append(weight)
        self._units, self._sizes = units, dict[object, tuple[int, int]]()
        self._forms = list(map(self._forms_of, units.values()))
        rest = (w for w in weights if w.action == "keep")
        self._fixed = format.header_bytes(weights) + sum(map(format.file_bytes, rest))

    def codecs(self) -> dict[Weight, list[Codec]]:
        """The codecs that each weight may take."""
        return {
            weight: [form.codec for form in forms if form.codec]
            for unit, forms in zip(self._units.values(), self._forms, strict=True)
            for weight in unit
        }

    def guess(self) -> tuple[Weight, ...]:
        """For a plan: the mix that would be best if every weight mattered alike."""
        return self._applied(self._guessed())

    def choose(
        self, costs: Costs, paths: Mapping[str, str]
    ) -> tuple[tuple[Weight, ...], tuple[Sensitivity, ...]]:
        """A tensor without `costs` keeps the type of `guess`. It may read the weights."""
        encoder = Encoder(self._format, self._weights, torch.device("cpu"))
        # A tensor that no codec can hold takes its dense size out of the budget first.
        dense = {w.key: w for w in map(encoder.revised, self.codecs()) if not w.codec}
        if dense:
            for key, weight in dense.items():
                dense[key] = changed(weight, output_bytes=self._format.file_bytes(weight))
            revised = [dense.get(weight.key, weight) for weight in self._weights]
            return Mixer(self._format, revised).choose(costs, paths)
        units, choices, offers = self._units.values(), [], []
        for unit, forms, guessed in zip(units, self._forms, self._guessed(), strict=True):
            known = [(w.numel, costs.get(paths.get(w.key, ""), {})) for w in unit]
            measured = all(own for _, own in known)
            choices.append(forms if measured else [guessed])
            offers.append([Offer(form.bytes, _kl(form.codec, known)) for form in choices[-1]])
        picks = allocate(offers, self._room())
        weights = self._applied([forms[pick] for forms, pick in zip(choices, picks, strict=True)])
        sizes = {weight.key: weight.output_bytes for weight in weights}
        return weights, tuple(
            Sensitivity(
                name=name.removesuffix(".weight"),
                block=int(found[1]) if (found := re.search(r"\.(\d+)\.", unit[0].key)) else None,
                weights=sum(weight.numel for weight in unit),
                bytes=sum(sizes[weight.key] for weight in unit),
                type=_name(forms[pick]),
                kl={_name(f): float(f"{o.kl:.3g}") for f, o in zip(forms, own, strict=True)}
                if forms[1:]
                else {},
            )
            for (name, unit), forms, own, pick in zip(
                self._units.items(), choices, offers, picks, strict=True
            )
        )

    def _guessed(self) -> list[_Storage]:
        offers = []
        for unit, forms in zip(self._units.values(), self._forms, strict=True):
            count = sum(weight.numel for weight in unit)
            offers.append([Offer(f.bytes, count * 4 ** (-8 * f.bytes / count)) for f in forms])
        picks = allocate(offers, self._room())
        return [forms[pick] for forms, pick in zip(self._forms, picks, strict=True)]

    def _room(self) -> int:
        size, sizes = self._format.recipe.size, [[f.bytes for f in own] for own in self._forms]
        assert size
        least = sum(map(min, sizes))
        if size < self._fixed + least:
            raise BitkilnError(
                Option("size"),
                f" is {human_bytes(size)}, and the smallest mix of this model in this format takes "
                f"{human_bytes(self._fixed + least)} ({self._fixed + least} bytes). Give at least "
                "that, or choose a format with fewer bits.",
            )
        # However much room there is, something is quantized, as loaders expect of the format.
        return min(size - self._fixed, max(sum(map(max, sizes)) - 1, least))

    def _forms_of(self, unit: Sequence[Weight]) -> list[_Storage]:
        shapes = {weight.matrix for weight in unit}
        codecs: list[Codec | None] = [
            codec
            for codec in self._format.mix_codecs(unit[0])
            if not any(codec.misfit(*shape) for shape in shapes)
        ]
        codecs += [None] * bool(self._format.left_dense(unit[0]))
        return [_Storage(codec, sum(self._bytes(w, codec)[1] for w in unit)) for codec in codecs]

    def _stored(self, weight: Weight, codec: Codec | None) -> Weight:
        stored = first_fit(weight, [codec]) if codec else self._format.left_dense(weight)
        assert stored
        return stored

    def _bytes(self, weight: Weight, codec: Codec | None) -> tuple[int, int]:
        """A weight's bytes, without and with padding and header. Alike experts share a result."""
        alike = (weight.shape, len(weight.key)) if weight.role == "expert" else weight.key
        if (kind := (alike, codec and label(codec))) not in self._sizes:
            stored = self._stored(weight, codec)
            tensors = sum(info.nbytes for info in self._format.layout(stored).values())
            self._sizes[kind] = tensors, self._format.file_bytes(stored)
        return self._sizes[kind]

    def _applied(self, forms: Sequence[_Storage]) -> tuple[Weight, ...]:
        mixed = {
            w.key: changed(self._stored(w, form.codec), output_bytes=self._bytes(w, form.codec)[0])
            for unit, form in zip(self._units.values(), forms, strict=True)
            for w in unit
        }
        return tuple(mixed.get(weight.key, weight) for weight in self._weights)


def _kl(codec: Codec | None, known: Sequence[tuple[int, Mapping[str, float]]]) -> float:
    return sum(count * own.get(label(codec), 0) for count, own in known) if codec else 0


def _name(form: _Storage) -> str:
    return form.codec.name if form.codec else DENSE
