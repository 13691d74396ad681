"""A corpus as the short texts that encoders work on: passages, and queries with candidates."""

import math
import random
import re
from collections import Counter
from collections.abc import Iterator
from importlib.resources import files

from bitkiln.inputs.media.files import spread
from bitkiln.inputs.text.corpus import Corpus
from bitkiln.records.errors import BitkilnError

CANDIDATES = 6
_LONGEST = 1200
_LONGEST_QUERY = 150
_MOST_DOCUMENTS = 5000
_POOL = 2000
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+(?=[A-Z\"])|(?<=[\u3002\uff01\uff1f])")
_PIECE = re.compile(rf"(?s).{{1,{_LONGEST}}}(?:\s+|$)|.{{{_LONGEST}}}")
_WORD = re.compile(r"[\u3040-\u9fff]|\w+")


def passages(corpus: Corpus, count: int) -> list[str]:
    """Evenly spaced passages. Each row, turn or line of a user's corpus is one, unless long."""
    found = list(dict.fromkeys(filter(None, map(str.strip, _pieces(corpus)))))
    if len(found) < 2:
        raise BitkilnError(
            f"{corpus.name} has only one passage. Give a hundred or more, one to a line or row."
        )
    return spread(found, count)


def _pieces(corpus: Corpus) -> Iterator[str]:
    for document in spread(corpus.documents, _MOST_DOCUMENTS):
        for text in [document] if isinstance(document, str) else [t["content"] for t in document]:
            parts = [text] if corpus.fields else text.split("\n\n" if corpus.part else "\n")
            for number, part in enumerate(parts):
                # The default text is all paragraphs, but encoders often get single sentences.
                yield from (_SENTENCE_END.split if corpus.part and number % 2 else _PIECE.findall)(
                    part
                )


def pairs(corpus: Corpus, count: int, candidates: int = CANDIDATES) -> list[list[tuple[str, str]]]:
    """For each of `count` queries, the passages that a search by words would hand a reranker."""
    pool = passages(corpus, _POOL)
    words = [set(_WORD.findall(passage.lower())) for passage in pool]
    seen = Counter(word for own in words for word in own)
    groups = []
    for query in _queries(corpus, pool, count):
        asked = set(_WORD.findall(query.lower()))
        scores = [math.fsum(math.log(len(pool) / seen[w]) for w in asked & own) for own in words]
        order = sorted(range(len(pool)), key=lambda n: (pool[n] == query, -scores[n]))
        groups.append([(query, pool[number]) for number in order[:candidates]])
    return groups


def _queries(corpus: Corpus, pool: list[str], count: int) -> list[str]:
    """The corpus's own questions. Where it has too few, runs of words from its passages."""
    if corpus.part == "measure":
        written = (files("bitkiln.inputs") / "texts" / "questions.txt").read_text(encoding="utf-8")
        return spread(written.splitlines(), count)
    chats = (document for document in corpus.documents if not isinstance(document, str))
    asked = [turn["content"].strip() for chat in chats for turn in chat if turn["role"] == "user"]
    asked += [passage for passage in pool if passage.endswith(("?", "\uff1f"))]
    found = spread([q for q in dict.fromkeys(asked) if 0 < len(q) <= _LONGEST_QUERY], count)
    chance = random.Random(0)
    for passage in spread(pool, count - len(found)):
        words, length = passage.split(), chance.randint(3, 9)
        start = chance.randrange(max(len(words) - length, 1))
        found.append(" ".join(words[start : start + length])[:_LONGEST_QUERY])
    return found
