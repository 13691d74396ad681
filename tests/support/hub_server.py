"""HTTP for the loopback Hub: keep-alive, ranges, a request log, faults and slow links."""

import contextlib
import json
import re
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

_CHUNK = 1 << 18


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: dict = field(repr=False)
    status: int = 0
    sent: int = 0
    received: int = 0

    @property
    def token(self):
        return self.headers.get("authorization", "").removeprefix("Bearer ") or None


class Reply(Exception):
    """`body` is JSON-able, bytes, or the Path of a file that may be served in part."""

    def __init__(self, body=b"", status=200, headers=None):
        self.body, self.status, self.headers = body, status, headers or {}


def refusal(status, message, code=None):
    headers = {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {})
    return Reply({"error": message}, status, headers)


@dataclass
class Fault:
    method: str
    pattern: str
    status: int | None = None
    drop: str | None = None
    call: Callable | None = None
    times: int | None = 1
    skip: int = 0
    retry_after: int | None = 0
    message: str = "Injected failure"
    headers: dict = field(default_factory=dict)
    hits: int = 0

    def takes(self, request):
        if self.method not in ("*", request.method) or not re.search(self.pattern, request.path):
            return False
        if self.skip:
            self.skip -= 1
            return False
        if self.hits == self.times:
            return False
        self.hits += 1
        return True


class Link:
    """One direction of the wire, shared by all connections."""

    def __init__(self):
        self.bytes = 0
        self.rate = None
        self._free_at = 0.0
        self._lock = threading.Lock()

    def carry(self, count):
        with self._lock:
            self.bytes += count
            if not self.rate:
                return
            # A little credit, so that oversleeping does not add up to a slower link.
            self._free_at = max(self._free_at, time.monotonic() - 0.05) + count / self.rate
            wait = self._free_at - time.monotonic()
        time.sleep(max(wait, 0))


class Server(ThreadingHTTPServer):
    request_queue_size = 128
    block_on_close = False

    def __init__(self, hub, route):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.hub, self.route, self.connections = hub, route, set()
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def handle(self):
        self.server.connections.add(self.connection)
        with contextlib.suppress(ConnectionError):
            super().handle()
        self.server.connections.discard(self.connection)

    def answer(self):
        hub, url = self.server.hub, urlsplit(self.path)
        query = {name: values[-1] for name, values in parse_qs(url.query).items()}
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, url.path, query, headers)
        with hub.lock:
            hub.requests.append(request)
            fault = next((f for f in hub.faults if f.takes(request)), None) or Fault("", "")
        if fault.call:
            fault.call(request)
        if fault.drop == "before":
            raise ConnectionAbortedError
        body = self._receive(request, fault.drop == "middle")
        try:
            reply = _injected(fault) if fault.status else self.server.route(request, body)
        except Reply as early:
            reply = early
        for _ in body:
            pass
        if fault.drop == "after":
            raise ConnectionAbortedError
        self._send(request, reply, fault)

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer

    def _receive(self, request, drop):
        total = int(request.headers.get("content-length", 0))
        while request.received < total:
            chunk = self.rfile.read(min(_CHUNK, total - request.received))
            if not chunk or (drop and request.received + len(chunk) > total // 2):
                raise ConnectionAbortedError
            request.received += len(chunk)
            self.server.hub.up.carry(len(chunk))
            yield chunk

    def _send(self, request, reply, fault):
        status, headers, body = reply.status, dict(reply.headers), reply.body
        if isinstance(body, Path):
            start, size = 0, body.stat().st_size
            wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("range", ""))
            if wanted and self.server.hub.ranges:
                start, total = int(wanted[1]), size
                size = max(min(int(wanted[2] or total) + 1, total) - start, 0)
                status = 206 if size else 416
                headers["Content-Range"] = f"bytes {start}-{start + size - 1}/{total}"
            chunks = _read(body, start, size)
        else:
            if not isinstance(body, bytes):
                body, headers["Content-Type"] = json.dumps(body).encode(), "application/json"
            size, chunks = len(body), [body]
        request.status = status
        self.send_response(status)
        for name, value in (headers | {"Content-Length": size} | fault.headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        limit = size // 2 if fault.drop == "middle" else size
        for chunk in chunks if request.method != "HEAD" else ():
            part = chunk[: limit - request.sent]
            request.sent += len(part)
            self.server.hub.down.carry(len(part))
            self.wfile.write(part)
            if request.sent == limit < size:
                raise ConnectionAbortedError


def _injected(fault):
    reply = refusal(fault.status, fault.message)
    if fault.retry_after is not None:
        reply.headers["Retry-After"] = fault.retry_after
    return reply


def _read(path, start, size):
    with path.open("rb") as stream:
        stream.seek(start)
        for offset in range(0, size, _CHUNK):
            yield stream.read(min(_CHUNK, size - offset))
