import os

import pytest

os.environ.setdefault("GRADIO_ANALYTICS_ENABLED", "False")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# Uploads through xet cannot reach the loopback Hub.
os.environ.setdefault("HF_HUB_DISABLE_XET", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    # Workers that each spin on every core slow one another down many times over.
    os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(autouse=True)
def work_root(tmp_path_factory, monkeypatch):
    """Where this test's jobs keep their work folders."""
    root = tmp_path_factory.mktemp("work")
    monkeypatch.setenv("BITKILN_WORK_DIR", str(root))
    return root


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A saved tiny model by architecture name. Shared between tests, so never change it."""
    from support import tiny

    made = {}

    def folder(name="llama"):
        if name not in made:
            made[name] = tiny.save(tmp_path_factory.mktemp("tiny") / name, name)
        return made[name]

    return folder


@pytest.fixture
def hub(tmp_path_factory):
    """An empty loopback Hub that this process and its children use, with no token or cache."""
    from support.hub import Hub

    with Hub(tmp_path_factory.mktemp("hub")) as server, server.connected():
        yield server
