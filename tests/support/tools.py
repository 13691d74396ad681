"""Programs that some tests need, and that tests/get-tools.sh may have failed to fetch."""

import os
import shutil
from pathlib import Path

import pytest

_FETCHED = Path(__file__).parents[2] / ".tools"


def program(name):
    """The path of one of llama.cpp's programs, or of Ollama."""
    places = [os.environ.get("PATH", ""), _FETCHED / "bin", _FETCHED / "ollama" / "bin"]
    found = shutil.which(name, path=os.pathsep.join(map(str, places)))
    return found or missing(name, "Run tests/get-tools.sh, which needs micromamba.")


def missing(tool, advice):
    """Skip the test, or fail it where nothing may be skipped."""
    stop = pytest.fail if os.environ.get("BITKILN_TESTS_NEED_TOOLS") else pytest.skip
    stop(f"{tool} is missing or does not start. {advice}")
