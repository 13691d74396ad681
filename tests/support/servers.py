"""Real Ollama and llama-server on loopback, as the judges of prompts and run lines."""

import contextlib
import json
import os
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

from support import tools

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Refused(Exception):
    pass


class Server:
    def __init__(self):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]

    def ask(self, route, **body):
        url, data = f"http://127.0.0.1:{self.port}/{route}", json.dumps(body).encode()
        try:
            with _DIRECT.open(url, data if body else None, timeout=600) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as error:
            raise Refused(error.read().decode()) from None

    @contextlib.contextmanager
    def running(self, command, ready, env=None):
        with (
            tempfile.TemporaryFile("w+", errors="replace") as log,
            subprocess.Popen(
                list(map(str, command)), stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env
            ) as self.process,
        ):
            try:
                while self.process.poll() is None:
                    with contextlib.suppress(OSError, Refused):
                        self.ask(ready)
                        break
                    time.sleep(0.05)
                else:
                    log.seek(0)
                    raise Refused(log.read()[-1500:])
                yield self
            finally:
                self.process.terminate()


def llama_server(file, *options):
    server = Server()
    place = ("--host", "127.0.0.1", "--port", server.port, "-t", 1, "-np", 1, "--no-warmup")
    return server.running([tools.program("llama-server"), "-m", file, *place, *options], "health")


class Ollama(Server):
    def __init__(self, home):
        super().__init__()
        path = f"{Path(tools.program('ollama')).parent}{os.pathsep}{os.environ['PATH']}"
        own = {"OLLAMA_HOST": f"127.0.0.1:{self.port}", "OLLAMA_NO_CLOUD": "1", "PATH": path}
        self.env = os.environ | own | {"HOME": str(home), "OLLAMA_MAX_LOADED_MODELS": "1"}

    def started(self):
        return self.running([tools.program("ollama"), "serve"], "api/version", self.env)

    def shell(self, line, typed="", cwd=None):
        """What a printed line prints."""
        options = {"capture_output": True, "text": True, "errors": "replace", "timeout": 600}
        done = subprocess.run(line, shell=True, input=typed, env=self.env, cwd=cwd, **options)
        assert done.returncode == 0, done.stderr[-1500:]
        return done.stdout

    def create(self, run_line, cwd=None):
        """Run the first half of a printed line, and give the model's name."""
        self.shell(creating := run_line.splitlines()[-1].partition(" && ")[0], cwd=cwd)
        return creating.split()[2]

    def chat(self, model, messages, options=None, **more):
        options = {"num_thread": 1, **(options or {})}
        return self.ask(
            "api/chat", model=model, messages=messages, stream=False, options=options, **more
        )

    def prompt(self, model, messages, **more):
        reply = self.chat(model, messages, _debug_render_only=True, **more)
        return reply["_debug_info"]["rendered_template"]
