"""Links that fill in the form."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlencode

import gradio as gr

from bitkiln.records.choosing.goal import runtime_name
from bitkiln.records.errors import BitkilnError, redact
from bitkiln.records.recipe import DTYPES, STORAGES
from bitkiln.records.types import TYPES, unaliased
from bitkiln_ui.web.page.parts import Values
from bitkiln_ui.web.page.recipe_controls import GROUP_SIZES, MEASURE, METHODS
from bitkiln_ui.web.site import Site

# Never the token. Nor private or overwrite, which a stranger's link must not decide.
_TEXTS = (
    *("repo_id", "new_repo_id", "adapter", "revision", "keep", "calibration"),
    *("fit", "context", "max_kl", "size"),
)
_FLAGS = ("requantize", "double_quant")
_CHOICES: dict[str, Collection[str]] = {
    "dtype": DTYPES,
    "method": METHODS,
    "measure": MEASURE,
    "quant_storage": STORAGES,
    "group_size": GROUP_SIZES,
}
_LONGEST_VALUE = 500


def share_link(named: Mapping[str, Any], values: Values, site: Site, request: gr.Request) -> str:
    """It holds every control that was changed, and none that was left to the plan."""
    query = {}
    for name in (*_TEXTS, "runtime", "quant_type", *_CHOICES, *_FLAGS):
        value = values[named[name]]
        if name != "new_repo_id" and (value or None) != (named[name].value or None):
            text = ",".join(value) if isinstance(value, list) else str(value)
            query[name] = text.lower() if name in _FLAGS else redact(text, values[named["token"]])
    here = f"{request.headers.get('origin', '')}/"
    page = f"https://huggingface.co/spaces/{site.space}" if site.space else here
    return f"{page}?{urlencode(query, safe='/,')}"


def shared_fields(query: Mapping[str, str]) -> dict[str, Any]:
    """What a link's query sets. A value that the form does not offer is left out."""
    fields: dict[str, Any] = {}
    for name, text in query.items():
        word = text.strip().lower()
        if name == "quant_type":
            names = (unaliased(part.strip()) for part in word.split(","))
            fields[name] = list(dict.fromkeys(kind for kind in names if kind in TYPES))
        elif name == "runtime":
            with suppress(BitkilnError):
                fields[name] = runtime_name(word) or ""
        elif name in _TEXTS:
            fields[name] = redact(text[:_LONGEST_VALUE])
        elif name in _FLAGS and word in ("true", "false"):
            fields[name] = word == "true"
        elif word in _CHOICES.get(name, ()):
            fields[name] = word
    return fields
