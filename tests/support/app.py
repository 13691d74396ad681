"""The app as a real process, started the way a Space starts it, against the loopback Hub."""

import os
import re
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
from gradio_client import Client

ROOT = Path(__file__).parents[2]


def wait_for(condition, seconds=90):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError("the condition never held")
        time.sleep(0.02)
    return value


class App:
    """Everything that the app writes lies under `folder`: its log, `work`, `temp` and `home`."""

    def __init__(self, hub, folder, scheduler=None, command=None, **env):
        self.folder = Path(folder)
        self.work, self.temp, self.home = (self.folder / name for name in ("work", "temp", "home"))
        for made in (self.temp, self.home):
            made.mkdir(parents=True, exist_ok=True)
        env = hub.env(
            BITKILN_WORK_DIR=str(self.work),
            HF_HOME=str(self.home),
            PYTHONPATH=str(ROOT / "tests"),
            OMP_NUM_THREADS=os.environ.get("OMP_NUM_THREADS", "1"),
            **(scheduler.env | {"CUDA_VISIBLE_DEVICES": ""} if scheduler else {}),
            **{"GRADIO_SERVER_PORT": str(_free_port())} | env,
        )
        # Python puts a socket there, and the path of one cannot be long.
        if len(str(self.temp)) < 70:
            env["TMPDIR"] = str(self.temp)
        wrapper = ["-m", "support.scheduler"] * bool(scheduler)
        command = command or [sys.executable, *wrapper, ROOT / "app.py"]
        with (self.folder / "log").open("w") as log:
            self.process = psutil.Popen(
                command, cwd=self.folder, env=env, stdout=log, stderr=subprocess.STDOUT
            )

    def __enter__(self):
        try:
            self.url = wait_for(self._announced_url, 180)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *failure):
        with suppress(psutil.Error):
            family = [self.process, *self.process.children(recursive=True)]
            self.process.terminate()
            psutil.wait_procs([self.process], timeout=5)
            for process in family:
                with suppress(psutil.Error):
                    process.kill()

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def client(self, **options):
        return Client(self.url, verbose=False, **options)

    def job_processes(self):
        """The fork server's children."""
        return [job for child in self.process.children() for job in child.children()]

    def work_folders(self):
        return [path for path in self.work.iterdir() if path.is_dir()]

    def holders_of(self, secret):
        """The app's files, its log among them, in which `secret` appears."""
        files = (path for path in self.folder.rglob("*") if path.is_file())
        return [path for path in files if secret.encode() in path.read_bytes()]

    def _announced_url(self):
        assert self.process.poll() is None, self.log
        found = re.search(r"running at (\S+)", self.log)
        return found and found[1]


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
