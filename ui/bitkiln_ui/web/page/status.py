"""The route from which a page learns the state of its browser's jobs, and cancels or reopens one.

Plain requests, unlike Gradio's event stream, can simply be sent again after a lost connection.
"""

import asyncio
import hashlib
import json
import time
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from bitkiln_ui.web.page.parts import Page
from bitkiln_ui.web.page.visits import Visits
from bitkiln_ui.web.page.wording import recent_html

ROUTE = "/bitkiln/jobs"
_HOLD_SECONDS = 10
_LOOK_SECONDS = 0.3


class StatusRoute:
    def __init__(self, app: ASGIApp, page: Page) -> None:
        self._app, self._page = app, page

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["method"] == "POST" and scope["path"].endswith(ROUTE):
            app = await self._answer(Request(scope, receive))
        await app(scope, receive, send)

    async def _answer(self, request: Request) -> Response:
        """A long poll: it waits while the state is still the one that the page has `seen`."""
        try:
            asked = await request.json()
        except (ValueError, RecursionError, ClientDisconnect):
            asked = None
        if not isinstance(asked, dict) or not Visits.accepts(key := asked.get("visitor")):
            return PlainTextResponse("This route is for the page.", 400)
        for visit in self._page.visits.of(key):
            if visit.number == asked.get("cancel"):
                self._page.queue.cancel(visit.job)
            if visit.number == asked.get("reopen"):
                visit.show_in(key, time.time_ns() // 1000)
        if asked.get("adopt"):
            self._page.visits.adopt(key)
        end = time.monotonic() + _HOLD_SECONDS
        while (state := self._state(key))["stamp"] == asked.get("seen") and time.monotonic() < end:
            await asyncio.sleep(_LOOK_SECONDS)
        return JSONResponse(state)

    def _state(self, key: Any) -> dict[str, Any]:
        page = self._page
        visits = page.visits.of(key)
        state = {
            "tabs": {tab: panel.state(key) for tab, panel in page.panels.items()},
            "recent": recent_html([visit for visit in visits if not visit.refused]),
            "last": next((visit.tab for visit in page.visits.shown(key)), None),
            "busy": any(not visit.job.outcome for visit in visits),
        }
        return state | {"stamp": hashlib.sha256(json.dumps(state).encode()).hexdigest()}
