"""Three running apps and one Hub, shared by all tests here, because each takes seconds to start."""

import itertools
import threading
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

from support import tiny
from support.app import App
from support.browser import chromium
from support.hub import Hub
from support.scheduler import Scheduler

_numbers = itertools.count()


@dataclass(frozen=True)
class User:
    name: str
    token: str


@pytest.fixture(scope="session")
def shared_hub(tmp_path_factory):
    with Hub(tmp_path_factory.mktemp("hub")) as hub:
        model = tiny.save(tmp_path_factory.mktemp("model"), num_hidden_layers=3)
        hub.add_repo("acme/tiny", model)
        hub.add_repo("owner/secret", model, private=True)
        hub.model, hub.owner_token = model, hub.add_user("owner")
        yield hub


@pytest.fixture
def user(shared_hub):
    name = f"user{next(_numbers)}"
    return User(name, shared_hub.add_user(name))


@pytest.fixture(scope="session")
def own_app(shared_hub, tmp_path_factory):
    with App(shared_hub, tmp_path_factory.mktemp("own"), HF_TOKEN=shared_hub.owner_token) as app:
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
    }
    folder = tmp_path_factory.mktemp("space")
    with Scheduler() as scheduler, App(shared_hub, folder, scheduler, **settings) as app:
        app.scheduler = scheduler
        yield app


@pytest.fixture(scope="module")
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
    """Within it, a job of that user hangs at its first upload. Gives an event for the arrival."""

    @contextmanager
    def stall(user):
        arrived, released = threading.Event(), threading.Event()

        def hold(request):
            arrived.set()
            released.wait(120)

        shared_hub.fail("POST", f"/{user.name}/.*/preupload/", call=hold)
        try:
            yield arrived
        finally:
            released.set()

    return stall
