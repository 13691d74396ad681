"""ZeroGPU's scheduler on loopback, and a way to start the app against it without a GPU.

`python -m support.scheduler app.py` runs that script with the real `spaces` package. Its workers
fork, pickle and fail as on a Space, and then compute on the CPU.
"""

import json
import math
import runpy
import sys
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

GRANT = 200, {"idle": True, "nvidiaIndex": 0, "nvidiaUUID": "GPU-0", "allowToken": "allowed"}
NO_QUOTA = 429, {"left": 3, "wait": 3600}
EXPIRED = 401, {"detail": "expired"}


@dataclass(frozen=True)
class Call:
    path: str
    query: dict


class Scheduler:
    """`answers` are given to /schedule in turn, and then grants. A callable one is called first.

    With a `quota`, a request must fit the seconds that are `left` of it. It has no clock: whoever
    stands in for the GPU says what was spent. A call that outruns its grant is in `overruns`.
    """

    def __init__(self, quota=math.inf):
        self.calls, self.answers, self.overruns = [], [], []
        self.quota = self.left = quota
        self._granted = 0
        scheduler = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                url = urlsplit(self.path)
                status, reply = scheduler.answer(Call(url.path, dict(parse_qsl(url.query))))
                body = json.dumps(reply).encode()
                self.send_response(status)
                self.send_header("Content-Type", "application/json")
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        url = f"http://127.0.0.1:{self._server.server_port}"
        self.env = {"SPACES_ZERO_GPU": "true", "SPACES_ZERO_DEVICE_API_URL": url}

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *failure):
        self._server.shutdown()
        self._server.server_close()

    def answer(self, call):
        self.calls.append(call)
        if call.path != "/schedule":
            return 200, {}
        self._granted = int(call.query["durationSeconds"])
        if self._granted > self.left:
            return 429, {"left": int(self.left), "wait": 80_000}
        answer = self.answers.pop(0) if self.answers else GRANT
        return answer() if callable(answer) else answer

    def spend(self, seconds):
        self.left, self._granted = self.left - seconds, self._granted - seconds
        if self._granted < 0:
            self.overruns.append(self.seen("/schedule")[-1])

    def next_day(self):
        self.left = self.quota

    def seen(self, path):
        return [call.query for call in self.calls if call.path == path]


def _import_spaces_without_cuda():
    import torch

    built_for = torch.version.cuda
    torch.version.cuda = "12.8"
    torch._C._cuda_init = lambda: None
    torch.cuda._is_in_bad_fork = bool
    # bitsandbytes looks this up as it is imported, and a CPU build of torch has none.
    torch._C._cuda_getCurrentRawStream = None
    import spaces.zero.torch

    torch.version.cuda = built_for
    spaces.zero.torch.init = spaces.zero.torch.move = lambda *args, **kwargs: None


if __name__ == "__main__":
    _import_spaces_without_cuda()
    sys.argv = sys.argv[1:]
    runpy.run_path(sys.argv[0], run_name="__main__")
