"""Spending a number of bytes where they lower the KL most."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple


class Offer(NamedTuple):
    bytes: int
    kl: float


def allocate(offers: Sequence[Sequence[Offer]], room: int) -> list[int]:
    """Choose a type for each tensor. The smallest types together must fit in `room`.

    From those, it always takes the step that gains the most for each byte and still fits.
    """
    chosen = [own.index(min(own)) for own in offers]
    room -= sum(min(own).bytes for own in offers)

    def best_step(tensor: int) -> tuple[float, int, int, int] | None:
        now = offers[tensor][chosen[tensor]]
        steps = (
            ((offer.kl - now.kl) / more, more, tensor, number)
            for number, offer in enumerate(offers[tensor])
            if 0 < (more := offer.bytes - now.bytes) <= room and offer.kl < now.kl
        )
        return min(steps, default=None)

    waiting = sorted(filter(None, map(best_step, range(len(offers)))))
    while waiting:
        _, more, tensor, number = heapq.heappop(waiting)
        if more <= room:
            chosen[tensor], room = number, room - more
        if step := best_step(tensor):
            heapq.heappush(waiting, step)
    return chosen
