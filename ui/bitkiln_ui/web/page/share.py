"""Links that fill in the form."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import urlencode

import gradio as gr

from bitkiln.records.errors import redact
from bitkiln.records.recipe import DTYPES, METHODS, STORAGES
from bitkiln.records.types import TYPES, unaliased
from bitkiln_ui.web.forms import QuantizeForm
from bitkiln_ui.web.page.recipe_controls import GROUP_SIZES
from bitkiln_ui.web.site import Site

# Never the token. Nor private or overwrite, which a stranger's link must not decide.
_TEXTS = ("repo_id", "new_repo_id", "adapter", "revision", "keep", "calibration")
_FLAGS = ("requantize", "double_quant")
_CHOICES = {
    "quant_type": TYPES,
    "dtype": DTYPES,
    "method": METHODS,
    "quant_storage": STORAGES,
    "group_size": GROUP_SIZES,
}
_LONGEST_VALUE = 500


def share_link(form: QuantizeForm, site: Site, request: gr.Request) -> str:
    values = {name: getattr(form, name) for name in (*_TEXTS, *_CHOICES, *_FLAGS)}
    query = {
        name: str(value).lower() if name in _FLAGS else redact(str(value), form.token or None)
        for name, value in values.items()
        if name != "new_repo_id" and value not in (None, getattr(QuantizeForm, name, None))
    }
    here = f"{request.headers.get('origin', '')}/"
    page = f"https://huggingface.co/spaces/{site.space}" if site.space else here
    return f"{page}?{urlencode(query, safe='/,')}"


def shared_fields(query: Mapping[str, str]) -> dict[str, Any]:
    """What a link's query sets. A value that the form does not offer is left out."""
    fields: dict[str, Any] = {}
    for name, text in query.items():
        word = unaliased(text.strip().lower())
        if name == "quant_type" and "," in word:
            names = [kind for part in word.split(",") if (kind := unaliased(part.strip())) in TYPES]
            fields |= (
                {name: names[0], "more_types": list(dict.fromkeys(names[1:]))} if names else {}
            )
        elif name in _TEXTS:
            fields[name] = redact(text[:_LONGEST_VALUE])
        elif name in _FLAGS and word in ("true", "false"):
            fields[name] = word == "true"
        elif word in _CHOICES.get(name, ()):
            fields[name] = word
    return fields
