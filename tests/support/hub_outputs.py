"""Stand-ins for a finished output, to publish to a Hub repo or a folder."""

import json

from bitkiln.records.version import REPORT_FILE


def output(names, content="new"):
    """These files and a report that lists them."""
    files = {name: f"{content} {name}" for name in names}
    return files | {REPORT_FILE: json.dumps({"files": [*names, REPORT_FILE]})}


def write_tree(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def read_tree(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_text() for path in paths}
