"""The command line."""

from bitkiln_ui.cli.commands import app, main

__all__ = ["app", "main"]
