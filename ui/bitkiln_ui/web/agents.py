"""The MCP tools: four of the endpoints, with the token in a header."""

import inspect
import json
from dataclasses import dataclass
from typing import Any

import gradio as gr
from gradio.events import api

from bitkiln_ui.jobs.queue import JobQueue
from bitkiln_ui.web.api import ENDPOINTS, Endpoint, replies, taking
from bitkiln_ui.web.arguments import APP_ROWS
from bitkiln_ui.web.forms import Visitor
from bitkiln_ui.web.site import Site

TOKEN_HEADER = "x-hf-token"

# These keep their positions, as in the endpoints.
_FIRST = (
    *("repo_id", "runtime", "fit", "context", "quant_type", "method", "max_kl", "size"),
    *("new_repo_id", "private", "overwrite", "adapter", "revision", "requantize"),
)
_TOOLS = {
    **dict.fromkeys(("plan", "quantize"), tuple(dict.fromkeys([*_FIRST, *APP_ROWS]))),
    "inspect": ("repo_id", "revision", "context"),
    "compare": ("original", "others", "text", "context", "tasks"),
}
_ARGUMENTS = {
    **{name: row.described for name, row in APP_ROWS.items()},
    "repo_id": "The model's Hub id, such as openai-community/gpt2.",
    "original": "The dense model's Hub id.",
    "others": "Hub ids of its quants.",
    "text": "A Hub dataset to measure on, in place of bitkiln's own text.",
}
# A row for each tensor or file would fill an agent's context.
_LONG = ("weights", "shards", "files", "side_files", "layers", "cpu", "cuda")


@dataclass(frozen=True)
class _Tool:
    endpoint: Endpoint
    site: Site
    queue: JobQueue

    def handler(self) -> Any:
        names = _TOOLS[self.endpoint.name]
        own = inspect.signature(self.endpoint.form).parameters
        parameters = [own[name] for name in names]

        async def call(request: gr.Request, *values: Any) -> str:
            fields = dict(zip(names, values, strict=True))
            headers = request.headers
            token = headers.get(TOKEN_HEADER) or headers.get("authorization")
            form, visitor = self.endpoint.form(**fields), Visitor(self.site, token)
            found = [reply async for reply in replies(self.endpoint, form, visitor, self.queue)]
            return json.dumps(_short(found[-1]))

        call.__name__ = self.endpoint.name
        call.__doc__ = "\n".join(["Args:", *(f"{name}: {_ARGUMENTS[name]}" for name in names)])
        return taking(call, ("request", gr.Request), parameters, str)


def add_tools(site: Site, queue: JobQueue) -> None:
    for endpoint in (endpoint for endpoint in ENDPOINTS if endpoint.name in _TOOLS):
        # Gradio sends a queued tool through one HTTP client that all callers share.
        api(
            _Tool(endpoint, site, queue).handler(),
            api_name=f"mcp_{endpoint.name}",
            api_description=f"{endpoint.description} A token goes in the X-HF-Token header.",
            queue=False,
        )


def _short(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _short(item) for name, item in value.items() if name not in _LONG}
    return [_short(item) for item in value] if isinstance(value, list | tuple) else value
