"""The optional extras, and the command that installs a missing one."""

import json
import shlex
import sys
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from urllib.parse import urlsplit
from urllib.request import url2pathname

from bitkiln.records.errors import BitkilnError

MODULES = {
    "app": ("gradio", "spaces", "matplotlib"),
    "audio": ("soundfile", "soxr"),
    "diffusers": ("diffusers",),
    "parquet": ("pyarrow",),
    "plots": ("matplotlib",),
    "tasks": ("lm_eval",),
}


def has(extra: str) -> bool:
    return all(map(find_spec, MODULES[extra]))


def require(extra: str, purpose: str) -> None:
    """`purpose` starts the error's sentence, as in "Reading Parquet"."""
    if not has(extra):
        raise BitkilnError(missing(extra, purpose))


def missing(extra: str, purpose: str) -> str:
    """The message names local paths, so it must stay out of cards and reports."""
    start = f"{purpose} needs bitkiln's {extra} extra."
    pip = [sys.executable, "-m", "pip", "install"]
    # bitkiln is not on PyPI, so the command names the place that this copy came from.
    for installed in metadata.distributions(name="bitkiln"):
        with suppress(ValueError):
            origin = json.loads(installed.read_text("direct_url.json") or "")
            url = origin["url"]
            if vcs := origin.get("vcs_info"):
                url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
            target = [f"bitkiln[{extra}] @ {url}"]
            if origin.get("dir_info", {}).get("editable"):
                target = ["-e", f"{url2pathname(urlsplit(url).path)}[{extra}]"]
            return f"{start} Install it with: {shlex.join(pip + target)}"
    return f"{start} In a clone of bitkiln, run: {shlex.join([*pip, f'.[{extra}]'])}"
