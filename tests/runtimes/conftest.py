import pytest

from support import servers


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with servers.Ollama(tmp_path_factory.mktemp("ollama")).started() as server:
        yield server
