"""What is decided before a request reaches Gradio."""

import json
from contextlib import suppress

from starlette.requests import Request
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bitkiln_ui.jobs.queue import JobQueue
from bitkiln_ui.site import Site, is_loopback

# A deep link saves every field, the token too, for anyone who has the link. The file routes
# would serve one visitor's upload to another. The page needs neither.
_CLOSED = ("/gradio_api/deep_link", "/gradio_api/file", "/gradio_api/proxy")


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
            elif scope["path"].endswith("/gradio_api/cancel"):
                receive = self._cancelling(receive)
        await app(scope, receive, send)

    def _cancelling(self, receive: Receive) -> Receive:
        """To a handler, `cancel()` looks like a lost connection, which a job survives."""
        body = bytearray()

        async def listen() -> Message:
            message = await receive()
            body.extend(message.get("body", b""))
            if not message.get("more_body"):
                with suppress(ValueError, LookupError, TypeError):
                    self._queue.cancel(self._queue.by_event[json.loads(body)["event_id"]])
            return message

        return listen
