"""Files that a release made, and what it offered to programs.

To pin a new release, check it out beside this one and run

    PYTHONPATH=RELEASE/core:RELEASE/ui:tests python -m support.released tests/released/COMMIT

Never remake a folder that is there: it stands for what users have on their disks.
"""

import dataclasses
import inspect
import json
import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import typer

import bitkiln

TEXT = " ".join(f"The {n}th kiln holds {n * n} bricks." for n in range(10))
RECIPE = {"method": "calibrated", "calibration": "text.txt", "device": "cpu"}


def interface():
    """Names in their order, with defaults."""
    from bitkiln_ui.cli import app
    from bitkiln_ui.web.api import ENDPOINTS

    found = {"names": sorted(bitkiln.__all__)}
    for name in bitkiln.__all__:
        if inspect.isfunction(value := getattr(bitkiln, name)):
            found[f"function {name}"] = _parameters(value)
        elif dataclasses.is_dataclass(value):
            found[f"record {name}"] = _parameters(value)
            found[f"members of {name}"] = [m for m in dir(value) if not m.startswith("_")]
    for name, command in typer.main.get_command(app).commands.items():
        found[f"flags of {name}"] = sorted(
            f"{flag}={option.default!r}"
            for option in command.params
            for flag in (*option.opts, *option.secondary_opts)
        )
    for endpoint in ENDPOINTS:
        found[f"route /{endpoint.name}"] = _parameters(endpoint.form)
    return found


def _parameters(function):
    def describe(parameter):
        plain = isinstance(parameter.default, str | int | float | tuple | None)
        named = "*" * (parameter.kind == parameter.KEYWORD_ONLY)
        required = parameter.default is parameter.empty and "VAR" not in parameter.kind.name
        default = "" if required else f"={parameter.default!r}" if plain else "=..."
        return f"{named}{parameter.name}{default}"

    return [describe(parameter) for parameter in inspect.signature(function).parameters.values()]


def main(folder):
    from support import tiny

    sizes = {"hidden_size": 32, "intermediate_size": 64, "head_dim": 16, "num_hidden_layers": 3}
    tiny.save(folder / "source", **sizes)
    (folder / "interface.json").write_text(json.dumps(interface(), indent=1) + "\n")
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        shutil.copytree(folder / "source", "source")
        Path("text.txt").write_text(TEXT)
        bitkiln.quantize("source", out="output", measure=True, **RECIPE)
        shutil.move("output", folder / "output")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
