"""The `topdown` command. Each subcommand calls one function of `topdown.__all__`."""

from topdown.cli.entry import main

__all__ = ["main"]
