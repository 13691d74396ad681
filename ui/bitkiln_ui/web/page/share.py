"""Links that fill in the form."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlencode

import gradio as gr

from bitkiln.records.errors import BitkilnError, redact
from bitkiln.records.types import TYPES, unaliased
from bitkiln_ui.web.arguments import APP_ROWS
from bitkiln_ui.web.page.parts import Values
from bitkiln_ui.web.page.recipe_controls import RADIOS
from bitkiln_ui.web.site import Site

_ROWS = {name: row for name, row in APP_ROWS.items() if row.in_links}
_LONGEST_VALUE = 500


def share_link(named: Mapping[str, Any], values: Values, site: Site, request: gr.Request) -> str:
    """It holds every control that was changed, and none that was left to the plan."""
    query = {}
    for name in ("repo_id", *_ROWS):
        value = values[named[name]]
        if name != "new_repo_id" and (value or None) != (named[name].value or None):
            text = ",".join(value) if isinstance(value, list) else str(value)
            is_flag = isinstance(value, bool)
            query[name] = text.lower() if is_flag else redact(text, values[named["token"]])
    here = f"{request.headers.get('origin', '')}/"
    page = f"https://huggingface.co/spaces/{site.space}" if site.space else here
    return f"{page}?{urlencode(query, safe='/,')}"


def shared_fields(query: Mapping[str, str]) -> dict[str, Any]:
    """What a link's query sets. A value that the form does not offer is left out."""
    fields: dict[str, Any] = {}
    for name, text in query.items():
        word, row = text.strip().lower(), _ROWS.get(name)
        if name == "quant_type":
            names = (unaliased(part.strip()) for part in word.split(","))
            fields[name] = list(dict.fromkeys(kind for kind in names if kind in TYPES))
        elif name in RADIOS:
            fields |= {name: word} if word in RADIOS[name] else {}
        elif row and row.kind == "flag":
            fields |= {name: word == "true"} if word in ("true", "false") else {}
        elif row and row.choices:
            with suppress(BitkilnError):
                fields[name] = row.parse(name, word) or ""
        elif row or name == "repo_id":
            fields[name] = redact(text[:_LONGEST_VALUE])
    return fields
