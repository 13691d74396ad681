"""A grid on which eight neighbouring weights together take entries of a codebook.

Codes are still indices into the levels, one for each weight, so that the solver treats them as any
others. Inside, values are [groups, columns of a group, rows].
"""

from typing import Literal

import torch
from torch import Tensor

from bitkiln.numerics.codebook.search import nearest_entries
from bitkiln.numerics.feedback.panel import Panel
from bitkiln.numerics.grid import Rounded, Scales
from bitkiln.numerics.matmul import add_product
from bitkiln.numerics.rounding import nearest_steps, reciprocal
from bitkiln.numerics.two_level import TwoLevelGrid

RUN = 8
Signs = Literal["none", "free", "even"]
"""Whether each weight has a sign beside its entry. With "even", a run's minuses come in pairs."""

_BLOCK = 256
_RATIOS = (0.74, 0.82, 0.91, 1.0, 1.1, 1.21, 1.35)
# On Gaussian weights, ternary entries fit best at this share of the size that they stand for.
_TERNARY_SHRINK = 0.8
_WEIGHTS_AT_ONCE = 1 << 20


class CodebookGrid(TwoLevelGrid):
    """Each group takes one of `books` [books, entries, 4 or 8]. Its scale is an odd step."""

    def __init__(self, name: str, books: Tensor, signs: Signs, group: int, top_step: int) -> None:
        values = books if signs == "none" else torch.cat([books, -books])
        steps = range(1, top_step + 1, 2)
        super().__init__(values.unique().tolist(), group, _BLOCK, steps, has_offsets=False)
        self.name, self.books, self.signs = name, books, signs
        self.adjacent, self.sweeps = (RUN, group), 0

    @property
    def coarse(self) -> bool:
        return True

    def nearest(self, weight: Tensor) -> Rounded:
        even = weight.new_ones(weight.shape[1], dtype=torch.float32)
        return self.round_on(weight, self.searched(weight, even, final=True))

    def searched(self, weight: Tensor, importance: Tensor, final: bool) -> Scales:
        w = importance.view(-1, self.group)
        ideal = []
        for x in self._pieces(weight):
            scales = self._guess(x, w)
            if final:
                scales = self._best(x, w, scales[:, None] * x.new_tensor(_RATIOS)[:, None])[0]
            levels = self._levels(x, w, scales)
            along, across = ((w[..., None] * levels * other).sum(1) for other in (x, levels))
            ideal.append((along * reciprocal(across)).clamp_(min=0).T)
        return self.store(torch.cat(ideal))

    def round_on(self, weight: Tensor, scales: Scales, importance: Tensor | None = None) -> Rounded:
        w = scales.values.new_ones(weight.shape[1]) if importance is None else importance
        pieces = self._pieces(weight)
        own = scales.values.split([x.shape[2] for x in pieces])
        pairs = zip(pieces, own, strict=True)
        levels = (self._levels(x, w.view(-1, self.group), one.T) for x, one in pairs)
        return Rounded(torch.cat([self._codes(one).flatten(0, 1).T for one in levels]), scales)

    def round_panel(self, panel: Panel) -> None:
        """A group chooses its step when its turn comes, and then its runs are rounded in turn."""
        for layer in range(len(panel.aims)):
            aims, coupling = panel.aims[layer], panel.coupling[layer]
            for start in range(0, len(aims), self.group):
                own = slice(start, start + self.group)
                add_product(aims[own], coupling[own, :start], panel.residuals[layer, :start])
                self._round_group(panel, layer, own)

    def _round_group(self, panel: Panel, layer: int, own: slice) -> None:
        aims, exact = panel.aims[layer, own], panel.residuals[layer, own]
        coupling, row = panel.coupling[layer, own, own].tril(-1), panel.groups[layer, own.start]
        costs = torch.ones_like(aims[:, 0])
        if panel.importance is not None:
            costs = panel.importance[layer, own]
        # A panel has a run's columns side by side, but in an order of its own.
        runs = panel.columns[layer, own].view(-1, RUN)
        order = (runs.argsort(1) + torch.arange(0, self.group, RUN).to(runs)[:, None]).flatten()
        spread = torch.eye(self.group).to(coupling) + coupling
        blocks = torch.block_diag(*torch.ones(len(runs), RUN, RUN).to(spread)) * spread
        w = (costs @ blocks.square())[order]

        def target(rows: slice, through: Tensor) -> Tensor:
            """The values that would leave these columns no error."""
            missing = aims[rows] - exact[rows]
            solved: Tensor = torch.linalg.solve_triangular(
                through[rows, rows], missing, upper=False
            )
            return exact[rows] + solved

        tried = panel.scales.values[row][None]
        x = target(slice(None), spread)[order][None]
        if panel.importance is not None and panel.scales.units is not None:
            unit = panel.scales.units[row, 0]
            tried = self._guess(x, w[None]) * x.new_tensor(_RATIOS)[:, None]
            tried = nearest_steps(tried, unit, self.steps) * unit
        scale, book = self._best(x, w[None], tried[None])
        panel.scales.values[row] = scale[0]
        for start in range(0, self.group, RUN):
            run = slice(start, start + RUN)
            add_product(aims[run], coupling[run, :start], exact[:start])
            x = target(run, blocks)[order[run] - start]
            levels = self._levels(x[None], w[None, run], scale, book)[0]
            exact[order[run]] -= levels * scale
            panel.codes[layer, own][order[run]] = self._codes(levels)

    def _pieces(self, weight: Tensor) -> list[Tensor]:
        """Some rows at a time."""
        step = max(_WEIGHTS_AT_ONCE // weight.shape[1], 128)
        return [rows.float().T.reshape(-1, self.group, len(rows)) for rows in weight.split(step)]

    def _guess(self, x: Tensor, w: Tensor) -> Tensor:
        """[groups, rows]: the scale that matches the entries' size, or that reaches the peak."""
        shares = w / w.sum(1, keepdim=True).clamp(min=1e-30)
        size = (shares[..., None] * x.square()).sum(1).sqrt() / self.books.square().mean().sqrt()
        reach = x.abs().amax(1) / self.max_level
        shrink = _TERNARY_SHRINK if self.signs == "none" else 1
        return shrink * torch.maximum(size, (size * reach).sqrt())

    def _search(self, x: Tensor, w: Tensor, scales: Tensor, book: Tensor) -> tuple[Tensor, Tensor]:
        """For `scales` [groups, tries, rows]: each group's error, and its entries' numbers."""
        groups, size = len(x), book.shape[1]
        each = scales.repeat_interleave(x.shape[1] // size, 0)
        runs = x.reshape(-1, size, x.shape[2]), w.reshape(-1, size)
        errors, picks = nearest_entries(*runs, each, book)
        return errors.unflatten(0, (groups, -1)).sum(1), picks

    def _best(self, x: Tensor, w: Tensor, tried: Tensor) -> tuple[Tensor, Tensor]:
        """Each group's scale among `tried` [groups, tries, rows], and its book."""
        x = x * self._signs(x, w)
        errors = torch.cat([self._search(x, w, tried, book)[0] for book in self.books.to(x)], 1)
        best = errors.min(1, keepdim=True).indices
        return tried.gather(1, best % tried.shape[1])[:, 0], best[:, 0] // tried.shape[1]

    def _levels(self, x: Tensor, w: Tensor, scales: Tensor, book: Tensor | None = None) -> Tensor:
        """Shaped like `x`. Without `book`, each group takes its best one."""
        signs, books = self._signs(x, w), self.books.to(x)
        found = [self._search(x * signs, w, scales[:, None], own) for own in books]
        pairs = zip(books, found, strict=True)
        levels: list[Tensor] = [own[picks[:, 0]].mT.reshape(x.shape) for own, (_, picks) in pairs]
        if len(books) == 1:
            return levels[0] * signs
        book = torch.cat([errors for errors, _ in found], 1).argmin(1) if book is None else book
        return torch.stack(levels).take_along_dim(book[None, :, None], 0)[0] * signs

    def _signs(self, x: Tensor, w: Tensor) -> Tensor:
        """Where the minuses must be even and are not, the weight that matters least turns."""
        if self.signs == "none":
            return x.new_ones(())
        signs = torch.where(x < 0, -1.0, 1.0).reshape(-1, RUN, x.shape[2])
        if self.signs == "even":
            least = (w[..., None] * x.abs()).reshape(signs.shape).min(1, keepdim=True).indices
            signs.scatter_(1, least, signs.gather(1, least) * signs.prod(1, keepdim=True))
        return signs.view(x.shape)

    def _codes(self, levels: Tensor) -> Tensor:
        return torch.searchsorted(levels.new_tensor(self.levels), levels.contiguous()).byte()
