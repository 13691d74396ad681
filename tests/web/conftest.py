"""Three running apps and one Hub, shared by all tests here, because each takes seconds to start."""

import itertools
import threading
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

from support import tiny
from support.app import App, wait_for
from support.browser import chromium
from support.hub import Hub
from support.scheduler import Scheduler

_numbers = itertools.count()
_MOMENTS = {
    "planning": ("GET", "/api/models/"),
    "working": ("*", r"/resolve/.*\.safetensors"),
    "uploading": ("POST", "/preupload/"),
    "committing": ("POST", "/commit/"),
}


@dataclass(frozen=True)
class User:
    name: str
    token: str


@pytest.fixture(scope="session")
def shared_hub(tmp_path_factory):
    with Hub(tmp_path_factory.mktemp("hub")) as hub:
        # A short context makes short windows.
        sizes = {"num_hidden_layers": 3, "max_position_embeddings": 130}
        model = tiny.save(tmp_path_factory.mktemp("model"), **sizes)
        hub.add_repo("acme/tiny", model)
        hub.add_repo("owner/secret", model, private=True)
        hub.model, hub.owner_token = model, hub.add_user("owner")
        yield hub


@pytest.fixture
def new_user(shared_hub):
    def add():
        name = f"user{next(_numbers)}"
        return User(name, shared_hub.add_user(name))

    return add


@pytest.fixture
def user(new_user):
    return new_user()


@pytest.fixture(scope="session")
def own_app(shared_hub, tmp_path_factory):
    """The one in which the method `auto` chooses as it does for users."""
    settings = {"HF_TOKEN": shared_hub.owner_token, "BITKILN_AUTO_METHOD_MINUTES": "10"}
    with App(shared_hub, tmp_path_factory.mktemp("own"), **settings) as app:
        yield app


@pytest.fixture(scope="session")
def hosted_app(shared_hub, tmp_path_factory):
    settings = {
        "BITKILN_HOSTED": "1",
        "BITKILN_MAX_QUEUE": "2",
        "HF_TOKEN": shared_hub.owner_token,
        "HF_OUTPUT_REPO": "owner/output",
    }
    with App(shared_hub, tmp_path_factory.mktemp("hosted"), **settings) as app:
        yield app


@pytest.fixture(scope="session")
def space(shared_hub, tmp_path_factory):
    """With the variables of a ZeroGPU Space, and slices that hold one block each."""
    settings = {
        "SYSTEM": "spaces",
        "SPACE_ID": "owner/bitkiln",
        "GRADIO_SERVER_NAME": "127.0.0.1",
        "OAUTH_CLIENT_ID": "client",
        "OAUTH_CLIENT_SECRET": "secret",
        "OAUTH_SCOPES": "openid profile",
        "OPENID_PROVIDER_URL": shared_hub.url,
        "BITKILN_GPU_SLICE_SECONDS": "2",
        "BITKILN_GPU_LEAST_SAVING_SECONDS": "0",
    }
    folder = tmp_path_factory.mktemp("space")
    with Scheduler() as scheduler, App(shared_hub, folder, scheduler, **settings) as app:
        app.scheduler = scheduler
        yield app


@pytest.fixture(scope="session")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture(scope="session")
def short_text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "short.txt"
    path.write_text(" ".join(f"Kiln {n} fires {n * n} bricks." for n in range(120)))
    return path


@pytest.fixture
def stalled(shared_hub):
    """Within it, that user's job hangs at a moment. Gives a function that waits for that."""

    @contextmanager
    def stall(user, moment="uploading"):
        arrived, released = threading.Event(), threading.Event()
        before = len(shared_hub.requests)

        def hold(request):
            own = [r for r in shared_hub.requests[before:] if r.token == user.token]
            started = moment != "working" or any(r.path == "/api/repos/create" for r in own)
            if request.token == user.token and started:
                arrived.set()
                released.wait(300)

        fault = shared_hub.fail(*_MOMENTS[moment], call=hold, times=None)
        try:
            yield lambda: wait_for(arrived.is_set, 180)
        finally:
            released.set()
            shared_hub.faults.remove(fault)

    return stall
