import sys

import pytest


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `bitkiln` in this process, and gives its exit status, stdout and stderr."""
    from bitkiln_ui.cli import commands

    monkeypatch.setattr(commands, "configure_process", lambda: None)

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["bitkiln", *map(str, words)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            commands.main()
        return ended.value.code, *capsys.readouterr()

    return run
