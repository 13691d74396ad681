import itertools
import random

import pytest

from bitkiln.parsing.sizes import size_list, size_text
from bitkiln.planning.assign.allocate import Offer, allocate
from bitkiln.records.errors import BitkilnError


def offers_of(seeded, tensors):
    def ladder(count, harm):
        return [
            Offer(count * bits, harm * seeded.uniform(0.7, 1.4) / 4**bits) for bits in (2, 3, 4, 6)
        ]

    return [ladder(seeded.randint(1, 4), seeded.lognormvariate(0, 2)) for _ in range(tensors)]


def totals(offers):
    return Offer(*map(sum, zip(*offers, strict=True)))


@pytest.mark.parametrize("seed", range(20))
def test_a_mix_keeps_within_its_room_and_fills_it(seed):
    offers = offers_of(seeded := random.Random(seed), 200)
    room = seeded.randint(totals(map(min, offers)).bytes, totals(map(max, offers)).bytes)
    taken = totals(own[pick] for own, pick in zip(offers, allocate(offers, room), strict=True))
    assert 0.99 * room < taken.bytes <= room


@pytest.mark.parametrize("seed", range(10))
def test_a_mix_is_as_good_as_the_best_that_is_one_step_smaller(seed):
    offers = offers_of(seeded := random.Random(seed), 6)
    room = seeded.randint(totals(map(min, offers)).bytes + 8, totals(map(max, offers)).bytes)
    best = min(mix.kl for mix in map(totals, itertools.product(*offers)) if mix.bytes <= room - 8)
    taken = totals(own[pick] for own, pick in zip(offers, allocate(offers, room), strict=True))
    assert taken.kl <= best


@pytest.mark.parametrize(
    ("typed", "sizes"),
    [
        (" 4.5 GB ", [4_500_000_000]),
        ("1gib, 700MB;1GiB", [2**30, 700_000_000]),
        ("90MB 100 MB", [90_000_000, 100_000_000]),
        ("105,454,432", [105_454_432]),
        ("100000,200000", [100_000, 200_000]),
        ([123456, "2M"], [123_456, 2_000_000]),
        (4.5e9, [4_500_000_000]),
        ("", []),
    ],
)
def test_sizes_are_read_as_people_type_them(typed, sizes):
    assert size_list(typed) == sizes
    assert size_list(list(map(size_text, sizes))) == sizes


@pytest.mark.parametrize("typed", ["4.5", 8, "4,5GB", "-1GB", "0", "big", "nan", True, "1e99GB"])
def test_an_unclear_size_is_refused(typed):
    with pytest.raises(BitkilnError, match="Give each size its unit"):
        size_list(typed)
