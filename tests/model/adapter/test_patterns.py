import random

import pytest
from peft.utils.other import get_pattern_key

from bitkiln.model.adapter import patterns
from bitkiln.model.adapter.settings import Settings
from bitkiln.records.errors import BitkilnError


def layers(count):
    return [f"model.layers.{n // 7}.mlp.proj_{n % 7}" for n in range(count)]


def test_the_first_matching_pattern_is_the_one_that_peft_takes():
    seeded, names = random.Random(0), layers(90)
    forms = ["{}", "^{}", "{}$", ".*{}", "^.*{}", "({}|x)", "{}.*"]

    def pattern():
        text = seeded.choice(names)[seeded.choice([0, 0, 6, 13, 14, 15, 19]) :]
        text = seeded.choice([text, text.replace(".", r"\."), text.replace("_", ".")])
        return seeded.choice(forms).format(text)

    matched = 0
    for _ in range(40):
        listed = [pattern() for _ in range(12)]
        index = patterns.Patterns(listed, "rank_pattern")
        assert [index.first(n) or n for n in names] == [get_pattern_key(listed, n) for n in names]
        matched += sum(index.first(name) is not None for name in names)
    assert 400 < matched < 3200


@pytest.mark.parametrize("form", ["{}", "^{}$", ".*{}"])
def test_work_grows_in_line_with_the_entries_of_rank_pattern(form, monkeypatch):
    calls = []
    for name in ("matches", "_without"):
        real = getattr(patterns, name)
        monkeypatch.setattr(patterns, name, lambda *a, f=real, **k: calls.append(1) or f(*a, **k))

    def work(count):
        calls.clear()
        ranks = {form.format(name): n + 1 for n, name in enumerate(layers(count))}
        settings = Settings.of({"peft_type": "LORA", "rank_pattern": ranks})
        assert list(map(settings.rank, layers(count))) == list(ranks.values())
        return len(calls)

    assert work(1400) < 20 * work(140)


def test_too_many_regular_expressions_are_refused_at_once():
    with pytest.raises(BitkilnError, match="501 regular expressions"):
        patterns.Patterns([f"({name})" for name in layers(501)], "rank_pattern")
