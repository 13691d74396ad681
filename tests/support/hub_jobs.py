"""Whole jobs against the loopback Hub: one user, one source, and ways to interrupt them."""

import hashlib
import os
import signal
import traceback
import warnings
from dataclasses import dataclass, field

import torch
from safetensors.torch import load_file

from bitkiln.commands.quantize import run
from bitkiln.options import RecipeOptions
from bitkiln.records.access import Access
from bitkiln.records.recipe import Recipe
from bitkiln.records.request import Request

SOURCE, TARGET = "acme/tiny", "alice/out"
TEXT = " ".join(f"The {n}th kiln holds {n * n} bricks." for n in range(8))


@dataclass
class Jobs:
    hub: object
    token: str
    events: list = field(default_factory=list)

    def request(self, source=SOURCE, hosted=False, **options):
        recipe = {name: options.pop(name) for name in [*options] if name in _RECIPE}
        options = {"push": TARGET, "measure": False, "device": "cpu"} | options
        access = Access(self.token, hosted)
        return Request(source=str(source), recipes=Recipe.each(**recipe), access=access, **options)

    def run(self, source=SOURCE, on_event=None, gpu=None, **options):
        self.events = []
        return run(self.request(source, **options), on_event or self.events.append, gpu)

    def interrupt(self, stage, error=KeyboardInterrupt, message="", **options):
        """Run until the first such event, where `error` is raised."""

        def stop(event):
            if event.stage == stage and message in event.message:
                raise error

        try:
            self.run(on_event=stop, **options)
        except error:
            return
        raise AssertionError(f"the job never came to {stage}")

    def kill(self, *, stage=None, message="", request=None, prepare=None, **options):
        """Run in a child, and kill -9 it at an event, or at a request: (method, pattern, skip)."""

        def stop(event):
            if event.stage == stage and message in event.message:
                die()

        # The lock keeps the child's requests waiting until the fault knows its pid.
        with self.hub.lock, warnings.catch_warnings(action="ignore"):
            if not (child := os.fork()):
                try:
                    torch.set_num_threads(1)
                    signal.alarm(120)
                    if prepare:
                        prepare()
                    self.run(on_event=stop, **options)
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(0)
            if request:
                method, pattern, skip = request
                self.hub.fail(method, pattern, skip=skip, drop="before", call=lambda _: die(child))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL

    @property
    def notices(self):
        return " ".join(event.message for event in self.events if event.notice)

    def published(self, repo_id=TARGET):
        return bool(self.hub.repo(repo_id) and self.hub.files(repo_id))

    def weight_files(self, repo_id=TARGET):
        """The hash of each."""
        files = self.hub.files(repo_id).items()
        return {name: path.name for name, path in files if name.endswith(".safetensors")}

    def tensors(self, repo_id=TARGET):
        files = self.hub.files(repo_id)
        return tensor_bytes(files[name] for name in self.weight_files(repo_id))

    def downloaded(self):
        return sum(request.sent for request in self.hub.seen("GET", "^/lfs/"))


_RECIPE = RecipeOptions.__annotations__


def die(pid=None):
    os.kill(pid or os.getpid(), signal.SIGKILL)


def weight_files(folder):
    paths = folder.glob("*.safetensors")
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}


def tensor_bytes(paths):
    """Sorted pairs and not a dict, so that a tensor which is stored twice shows."""
    found = (item for path in paths for item in load_file(path).items())
    return sorted(
        (key, hashlib.sha256(tensor.flatten().view(torch.uint8).numpy()).hexdigest())
        for key, tensor in found
    )


def disk_use(folder):
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            try:
                total += os.lstat(f"{parent}/{name}").st_size
            except FileNotFoundError:
                continue
    return total
