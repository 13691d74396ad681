"""Telling a model that was published quantized from a quantized copy of a dense one."""

import re

from bitkiln.formats.reading.checkpoint import Checkpoint

_A_COPY = re.compile(rb"^base_model\w*\s*:", re.MULTILINE)
_CARD_BYTES = 1 << 14


def is_first_release(checkpoint: Checkpoint) -> bool:
    """gpt-oss comes only in MXFP4. A copy in FP8 says so in its name, or names its base."""
    repo = checkpoint.repo
    if checkpoint.format != "fp8":
        return checkpoint.format == "mxfp4"
    if "fp8" in repo.name.lower() or "README.md" not in repo.files:
        return False
    return not _A_COPY.search(repo.read("README.md", 0, _CARD_BYTES))
