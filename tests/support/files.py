"""Changing the files of a model's folder."""

import json


def put(folder, files):
    """Write each by its name: bytes and text as they are, and anything else as JSON."""
    for name, content in files.items():
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


def edit_json(folder, name="config.json", **changes):
    return put(folder, {name: json.loads((folder / name).read_text(encoding="utf-8")) | changes})
