"""A card's owner may write anywhere in it, and a later job keeps all of that."""

import random

import pytest
import yaml

from bitkiln.output.card_edits import merged, overridden


def header(kind="nf4", licence="mit"):
    return yaml.safe_dump({"license": licence, "language": ["en"], "tags": ["bitkiln", kind]})


def body(kind="nf4"):
    return f"# Model\n\n| Type |\n|---|\n| {kind} |\n\n```python\nimport os\n\nload('{kind}')\n```"


def metadata(card):
    return yaml.safe_load(card.decode().split("---\n")[1])


def test_an_untouched_card_becomes_the_new_one():
    new = header("fp8", "other"), body("fp8")
    assert merged(*new, merged(header(), body())) == merged(*new)


def test_changed_added_and_removed_metadata_stay_so():
    card = merged(header(), body()).decode()
    card = card.replace("license: mit", "# Ask legal.\nlicense: cc-by-4.0\nextra_gated_prompt: Hi")
    card = card.replace("language:\n- en\n", "").replace("- nf4\n", "- nf4\n- pottery\n")
    for kind in ("fp8", "int8"):
        card = merged(header(kind), body(kind), card.encode()).decode()
    assert metadata(card.encode()) == {
        "license": "cc-by-4.0",
        "extra_gated_prompt": "Hi",
        "tags": ["bitkiln", "pottery", "int8"],
    }
    assert "# Ask legal." in card
    assert overridden(header(), card.encode()) == ["language", "license"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_card_saved_on_windows_is_still_known(encoding):
    saved = merged(header(), body()).decode().replace("\n", "\r\n") + "Grüße\r\n"
    card = merged(header("fp8"), body("fp8"), saved.encode(encoding)).decode()
    assert "nf4" not in card and card.endswith("Grüße\r\n")


@pytest.mark.parametrize("own", [b"Caf\xe9 notes", b"---\nlicense: gpl\n---\nMine\n"])
def test_a_card_without_marks_is_kept_whole(own):
    card = merged(header(), body(), own)
    assert all(line in card.splitlines() for line in own.splitlines())
    assert merged(header(), body(), card) == card


@pytest.mark.parametrize("seed", range(40))
def test_no_line_of_the_owners_is_lost_wherever_it_stands(seed):
    chance, card, theirs = random.Random(seed), merged(header(), body()), []
    for turn in range(6):
        lines = card.decode().split("\n")
        place = chance.randrange(lines.index("---", 1) + 1, len(lines))
        if chance.random() < 0.2 and lines[place] not in theirs:
            del lines[place]
        else:
            theirs.append(
                chance.choice(["## Note {}", "Line {}.", "``` {}", "| {} |"]).format(turn)
            )
            lines.insert(place, theirs[-1])
        kind = chance.choice(["nf4", "fp8"])
        card = merged(header(kind), body(kind), "\n".join(lines).encode())
        assert all(card.decode().split("\n").count(line) == 1 for line in theirs)
        assert body(kind) in card.decode() and kind in metadata(card)["tags"]
