"""Tiny checkpoints that each format's own library wrote, with what that library reads from them.

`remake/run.sh` makes them again.
"""

import hashlib
import json
import shutil
from pathlib import Path

FIXTURES = Path(__file__).parent / "fixtures"
CHECKPOINTS = sorted(path.parent.name for path in FIXTURES.glob("*/expected.json"))
"""Whole Llama models, without a tokenizer."""
GGUF_FAMILIES = sorted(path.stem for path in FIXTURES.glob("families/*.gguf"))
PROMPT = [[5, 17, 9, 30, 2, 11, 23, 7, 19, 4, 28, 13]]


def digest(values):
    """Adding zero turns -0.0 into 0.0."""
    data = (values.detach().float() + 0.0).contiguous().numpy().tobytes()
    return hashlib.sha256(data).hexdigest()[:16]


def expected(name):
    return json.loads((FIXTURES / name / "expected.json").read_text())


def copy(name, parent):
    """The checkpoint in a folder of its own, free to be changed."""
    ignore = shutil.ignore_patterns("expected.json")
    return Path(shutil.copytree(FIXTURES / name, parent / name, ignore=ignore))
