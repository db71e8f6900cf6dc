"""`--help`."""

import shlex

import pytest

from topdown.cli import entry
from topdown.cli.commands import EXAMPLES, PURPOSES


@pytest.mark.parametrize("command", [*PURPOSES, "audit noise", "import ppmf"])
def test_every_command_shows_an_example_of_its_own(command, capsys):
    with pytest.raises(SystemExit):
        entry.main([*command.split(), "--help"])
    examples = capsys.readouterr().out.split("examples:\n")[1].splitlines()
    assert examples
    assert all(each.startswith(f"  topdown {command} ") for each in examples)


@pytest.mark.parametrize("example", EXAMPLES)
def test_every_example_is_a_valid_command_line(example):
    words = shlex.split(example)[1:]
    assert entry._parse(words).execute.__module__.startswith(f"topdown.cli.{words[0]}")
