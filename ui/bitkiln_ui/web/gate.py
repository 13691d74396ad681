"""Middleware that refuses unsafe requests before they reach Gradio."""

import json
from contextlib import suppress
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bitkiln_ui.jobs.queue import JobQueue
from bitkiln_ui.web.site import Site, is_loopback

# A deep link saves every field, the token too, for anyone who has the link. The file routes
# would serve one visitor's upload to another. The page needs neither.
_CLOSED = ("/gradio_api/deep_link", "/gradio_api/file", "/gradio_api/proxy")
_LARGEST_BODY = 2_000_000


class Gate:
    def __init__(self, app: ASGIApp, site: Site, queue: JobQueue) -> None:
        self._app, self._site, self._queue = app, site, queue

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            if any(route in scope["path"] for route in _CLOSED):
                app = PlainTextResponse("This app serves no files and no deep links.", 404)
            elif not self._site.hosted and not is_loopback(Request(scope).url.hostname or ""):
                # A tunnel, a proxy or another site's script would act with the owner's login.
                app = PlainTextResponse(
                    "This app acts with its owner's login, so it answers only at localhost. "
                    "To serve others, start it with BITKILN_HOSTED=1.",
                    403,
                )
            elif scope["method"] == "POST" and not scope["path"].endswith("/gradio_api/upload"):
                body = await _read_body(Request(scope, receive))
                app, receive = self._judge(scope["path"], body), _replaying(body, receive)
        await app(scope, receive, send)

    def _judge(self, path: str, body: bytes) -> ASGIApp:
        if len(body) > _LARGEST_BODY:
            return PlainTextResponse("The request is too large. Send a long text as a file.", 413)
        names_url = False

        def look(fields: dict[str, Any]) -> dict[str, Any]:
            nonlocal names_url
            names_url |= isinstance(fields.get("path"), str) and "://" in fields["path"]
            return fields

        with suppress(ValueError, LookupError, TypeError, RecursionError):
            content = json.loads(body, object_hook=look)
            # To a handler, `cancel()` looks like a lost connection, which a job survives.
            if path.endswith("/gradio_api/cancel"):
                self._queue.cancel(self._queue.by_event[content["event_id"]])
        if names_url:
            # Gradio would download it, whatever its size, before any handler could refuse.
            return PlainTextResponse("A file must be uploaded, not given as a URL.", 400)
        return self._app


async def _read_body(request: Request) -> bytes:
    """The request's body, truncated once it is over the limit."""
    body = bytearray()
    with suppress(ClientDisconnect):
        async for chunk in request.stream():
            body.extend(chunk)
            if len(body) > _LARGEST_BODY:
                break
    return bytes(body)


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
