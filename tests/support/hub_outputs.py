"""Stand-ins for a finished output, to publish to a Hub repo or a folder."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

from bitkiln.records.version import REPORT_FILE
from bitkiln.storage.publish.changes import Changes, Incoming
from bitkiln.storage.publish.manifest import Stored, sealed

_REPORT = Path(__file__).parents[1] / "released/873420f/output" / REPORT_FILE


def output(names, content="new"):
    """These files and a report whose manifest lists them."""
    files = {name: f"{content} {name}" for name in names}
    manifest = {name: hashlib.sha256(text.encode()).hexdigest() for name, text in files.items()}
    (report,) = Stored.of(_REPORT.read_bytes()).reports
    report = replace(report, files=(*names, REPORT_FILE), manifest=manifest)
    return files | {REPORT_FILE: sealed(report).decode()}


def without_manifest(files):
    """As releases before manifests wrote it."""
    report = json.loads(files[REPORT_FILE])
    del report["manifest"]
    return files | {REPORT_FILE: json.dumps(report)}


def changes(target, names, overwrite=True):
    return Changes(target.contents(), Incoming(names=names, overwrite=overwrite))


def paths_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path for path in paths}


def write_tree(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def read_tree(folder):
    return {name: path.read_text() for name, path in paths_in(folder).items()}
