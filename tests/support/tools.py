"""Programs that some tests need, and that tests/get-tools.sh may have failed to fetch."""

import os

import pytest


def missing(tool, advice):
    """Skip the test, or fail it where nothing may be skipped."""
    stop = pytest.fail if os.environ.get("BITKILN_TESTS_NEED_TOOLS") else pytest.skip
    stop(f"{tool} is missing or does not start. {advice}")
