"""Repairing card metadata until the Hub's own validator accepts it."""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from bitkiln.storage.hub.address import endpoint
from bitkiln.storage.hub.calls import Refused, call, request

Metadata = dict[str, Any]

_MOST_REQUESTS = 60


class CardCheck:
    def __init__(self, token: str | None) -> None:
        self._token = token
        self._verdicts: dict[str, bool] = {}

    def repair(self, metadata: Metadata) -> tuple[Metadata, list[str]]:
        """The nearest metadata that the Hub takes, and a note for each field that changed."""
        if not metadata or self._accepts(metadata):
            return metadata, []
        kept: Metadata = {}
        notes = []
        # A list comes last, since it may use up the requests.
        for key, value in sorted(metadata.items(), key=lambda item: isinstance(item[1], list)):
            tries = self._repairs(kept, key, value)
            fields = next((fields for fields in tries if self._accepts(kept | fields)), {})
            kept |= fields
            if fields != {key: value}:
                outcome = f"says {_words(fields)}" if fields else "leaves it out"
                notes.append(
                    f"The Hub rejects {_words({key: value})} in a card, so the new card {outcome}."
                )
        return {key: kept[key] for key in {**metadata, **kept} if key in kept}, notes

    def _repairs(self, kept: Metadata, key: str, value: Any) -> Iterator[Metadata]:
        """Candidates for a field, the closest to its value first."""
        yield {key: value}
        items = [str(item) for item in (value if isinstance(value, list) else [value])]
        if key == "language":
            # "en, fr" is two languages, and "en-US" is English.
            words = (word for item in items for word in re.split(r"[,;\s]+", item.lower()))
            items = [re.split("[-_]", word)[0] for word in words if word]
        elif key != "license_link" and (slug := _slug("-and-".join(items))):
            if len(items) == 1:
                yield {key: slug}
            if key == "license":
                # A licence that the Hub does not list still binds whoever uses the model.
                yield {key: "other", "license_name": slug}
                yield {key: "other"}
        several = key == "language" or isinstance(value, list)
        if several and (accepted := self._accepted_items(kept, key, list(dict.fromkeys(items)))):
            yield {key: accepted}

    def _accepted_items(self, kept: Metadata, key: str, items: list[str]) -> list[str]:
        if not items or len(self._verdicts) > _MOST_REQUESTS:
            return []
        if self._accepts(kept | {key: items}):
            return items
        half = len(items) // 2
        halves = (items[:half], items[half:]) if half else ()
        return [item for part in halves for item in self._accepted_items(kept, key, part)]

    def _accepts(self, metadata: Metadata) -> bool:
        content = _header(metadata)

        def ask() -> None:
            body = {"content": content, "repoType": "model"}
            request("POST", f"{endpoint()}/api/validate-yaml", self._token, json=body)

        if content not in self._verdicts:
            try:
                call("check the model card", self._token, ask, quick=True)
                self._verdicts[content] = True
            except Refused as refusal:
                if refusal.status not in (400, 413, 422):
                    raise
                self._verdicts[content] = False
        return self._verdicts[content]


def _header(metadata: Metadata) -> str:
    return f"---\n{yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True)}---\n"


def _slug(text: str) -> str:
    return re.sub(r"[^a-z0-9.]+", "-", text.lower()).strip("-")[:80]


def _words(fields: Metadata) -> str:
    texts = {k: ", ".join(map(str, v)) if isinstance(v, list) else v for k, v in fields.items()}
    return " with ".join(f'{key} "{str(text)[:80]}"' for key, text in texts.items())
