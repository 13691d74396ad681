"""One policy for every Hub call: time-outs, bounded retries, and errors that hold no token."""

import json
import re
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from huggingface_hub import HfApi, constants, get_session, hf_raise_for_status
from huggingface_hub.errors import OfflineModeIsEnabled

from bitkiln.compat.huggingface_hub import (
    build_hf_headers,
    httpx,
    on_retry,
    parse_ratelimit_headers,
)
from bitkiln.records.errors import BitkilnError, Interrupted, redact
from bitkiln.storage.disk import full_disk_interrupts
from bitkiln.storage.hub import waits

PAUSES = (0.5, 1.0, 2.0, 4.0, 8.0)
# The Hub counts requests in windows of five minutes.
RATE_WINDOW = 300.0
LONGEST_PAUSE = 2 * RATE_WINDOW
LONGEST_QUICK_PAUSE = 10.0
CONNECT_SECONDS = 10.0
SILENCE_SECONDS = 60.0
TOKENS_PAGE = "https://huggingface.co/settings/tokens"

_AGAIN = "Run it again later: finished work is kept."

T = TypeVar("T")


class Refused(BitkilnError):
    """A Hub error that retrying will not fix. Callers may replace it with a clearer message."""

    status = 0
    code = ""
    reason = ""


class TokenRefused(Interrupted):
    """The Hub does not know the token, or no longer does."""


class BadReply(Exception):
    """A reply that is not what was asked for, as proxies and failing links give."""

    def __init__(self, reason: str = "", response: httpx.Response | None = None) -> None:
        super().__init__(reason)
        self.response = response


def client(token: str | None) -> HfApi:
    return HfApi(token=token or False)


def headers(token: str | None) -> dict[str, str]:
    return build_hf_headers(token=token or False)


def silence_seconds() -> float:
    return max(SILENCE_SECONDS, constants.HF_HUB_DOWNLOAD_TIMEOUT)


def timeout() -> httpx.Timeout:
    return httpx.Timeout(silence_seconds(), connect=CONNECT_SECONDS)


def request(method: str, url: str, token: str | None, **options: Any) -> httpx.Response:
    """One request with our time-out, which most of the client's own methods cannot take."""
    response = get_session().request(
        method, url, headers=headers(token), timeout=timeout(), follow_redirects=True, **options
    )
    hf_raise_for_status(response)
    return response


def call(action: str, token: str | None, work: Callable[[], T], *, quick: bool = False) -> T:
    """The result of `work`, which must be safe to repeat. `action` follows "could not"."""
    attempts = Attempts(action, token, quick=quick)
    while True:
        with attempts.attempt(), on_retry(attempts.client_waits):
            return work()
        time.sleep(attempts.pause())


@contextmanager
def new_token() -> Iterator[None]:
    """Around a token's first use, where a refusal means a wrong token, not an expired one."""
    try:
        yield
    except TokenRefused:
        raise BitkilnError(
            "The Hub does not accept the token: it is mistyped, expired or revoked. "
            f"Make a new one at {TOKENS_PAGE}.",
            about="token",
        ) from None


class Attempts:
    """Run the work inside `attempt`, which catches Hub errors. After one, sleep for `pause`.

    A `quick` call retries less often, and waits long only if the wait can be shown.
    """

    def __init__(self, action: str, token: str | None, *, quick: bool = False) -> None:
        self._action = action
        self._token = token
        self._pauses = PAUSES[:3] if quick else PAUSES
        self._longest = LONGEST_QUICK_PAUSE if quick and not waits.may_be_long() else LONGEST_PAUSE
        self._failures = 0
        self._error: BaseException = BadReply()

    @contextmanager
    def attempt(self) -> Iterator[None]:
        try:
            with full_disk_interrupts():
                yield
        except BitkilnError:
            raise
        except Exception as error:
            if (cause := _hub_cause(error)) is None:
                raise
            self._error = cause

    def client_waits(self, seconds: float) -> None:
        """Count the client's own retries as ours, and take over a wait that should be shown."""
        if seconds > LONGEST_QUICK_PAUSE:
            raise BadReply(response=httpx.Response(429, headers={"Retry-After": f"{seconds:.0f}"}))
        self._failures += 1
        waits.show_retry(self._action, self._failures + 1)

    def progressed(self) -> None:
        self._failures = 0

    def pause(self) -> float:
        """Seconds to wait. It gives up here, so that no error with a token is chained."""
        error, asked = self._error, None
        if isinstance(error, OfflineModeIsEnabled):
            raise BitkilnError(f"Could not {self._action}: HF_HUB_OFFLINE is set. Unset it.")
        response: httpx.Response | None = getattr(error, "response", None) or _xet_response(error)
        if response is None:
            detail = self._clean(str(error)) or type(error).__name__
            why = f"the connection to the Hub failed ({detail}). Check the network"
        else:
            self._raise_if_final(response)
            asked = _asked_pause(response)
            why = f"the Hub answered with error {response.status_code}"
            if response.status_code == 429:
                why = "the Hub's rate limit was reached (429)"
                why += f", and it asks for a pause of {asked:.0f} s" if asked else ""
                if asked is None and self._failures:
                    # The Hub gave no time, and a short pause has already failed.
                    asked = min(RATE_WINDOW / max(len(self._pauses) - 1, 1), self._longest)
        if self._failures >= len(self._pauses) or (asked or 0) > self._longest:
            raise Interrupted(f"Could not {self._action}: {why}. {_AGAIN}")
        self._failures += 1
        seconds = self._pauses[self._failures - 1] if asked is None else asked
        if not waits.show(seconds, f"{self._action}: {why}"):
            waits.show_retry(self._action, self._failures + 1)
        return seconds

    def _raise_if_final(self, response: httpx.Response) -> None:
        status, code = response.status_code, response.headers.get("X-Error-Code", "")
        if code == "EgressLimitReached":
            raise Interrupted(f"Could not {self._action}: the download limit is used up. {_AGAIN}")
        if _is_transient(response):
            return
        if status == 401 and self._token:
            raise TokenRefused(
                f"Could not {self._action}: the token has expired or was revoked. Run it again "
                "with a new one: finished work is kept.",
                about="token",
            )
        reason = self._clean(_reason(response))
        step = "Correct that" if status in (400, 413, 422) else "Check the repo and the token"
        refusal = Refused(
            f"Could not {self._action}: the Hub refused ({status} {reason}). {step}, and try again."
        )
        refusal.status, refusal.code, refusal.reason = status, code, reason
        raise refusal

    def _clean(self, text: str) -> str:
        return " ".join(redact(text, self._token).split())[:300].rstrip(".")


def _is_transient(response: httpx.Response) -> bool:
    status = response.status_code
    busy = status == 409 and "conflicting operation" in response.text
    return status in (408, 429) or status >= 500 or busy


def _asked_pause(response: httpx.Response) -> float | None:
    if (text := response.headers.get("Retry-After", "").strip()).isdecimal():
        return float(text)
    limit = parse_ratelimit_headers(response.headers)
    return float(limit.reset_in_seconds) if limit and not limit.remaining else None


def _reason(response: httpx.Response) -> str:
    if message := response.headers.get("X-Error-Message"):
        return message
    try:
        body = response.json()
        return str(body.get("error") or "; ".join(item["message"] for item in body["errors"]))
    except (ValueError, LookupError, TypeError, AttributeError, httpx.StreamError):
        return response.reason_phrase


def _xet_response(error: BaseException) -> httpx.Response | None:
    """xet's native code gives the status of a refusal only as words in a ConnectionError."""
    found = re.search(r"HTTP status client error \((401|403|429)\b", str(error))
    # A download's 401 or 403 from the store is a signed URL that ran out, which a retry renews.
    renewable = "xet_get" in _origin(error) and "xet-read-token" not in str(error)
    if not found or (renewable and found[1] != "429"):
        return None
    return httpx.Response(int(found[1]))


def _origin(error: BaseException) -> str:
    """The name of the function that raised the error."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return frames[-1].f_code.co_name if frames else ""


def _hub_cause(error: BaseException | None) -> BaseException | None:
    """The client wraps what went wrong in RuntimeError, ValueError and FileNotFoundError."""
    network = (httpx.HTTPError, ConnectionError, TimeoutError, BadReply, json.JSONDecodeError)
    while error is not None:
        # xet's native code raises built-in errors, so only their origin tells them apart.
        from_xet = "xet" in _origin(error)
        # A connection error in one thread closes the session that all of them share.
        closed = isinstance(error, RuntimeError) and "client has been closed" in str(error)
        cut_short = isinstance(error, OSError) and "Consistency check failed" in str(error)
        if isinstance(error, network) or from_xet or closed or cut_short:
            return error
        error = error.__cause__
    return None
