"""The table of commands, and `--help`."""

import inspect
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest

import topdown
from topdown.cli.commands import COMMANDS, GROUPS
from topdown.cli.entry import main, parse_command

NOT_PASSED_ON = {"plan": {"details", "json"}, "verify": {"folders"}}


def help_of(command, capsys):
    with pytest.raises(SystemExit):
        main([*command.split(), "--help"])
    return capsys.readouterr().out


@pytest.mark.parametrize("command", [*COMMANDS, *GROUPS])
def test_every_command_shows_an_example_of_its_own(command, capsys):
    examples = help_of(command, capsys).split("examples:\n")[1].splitlines()
    assert examples
    assert all(each.startswith(f"  topdown {command} ") for each in examples)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_example_is_a_valid_command_line(command):
    for example in COMMANDS[command].examples:
        assert parse_command(shlex.split(f"{command} {example}"))[0] == command


@pytest.mark.parametrize("command", COMMANDS)
def test_every_option_is_a_parameter_of_the_function_and_states_its_default_truly(command):
    parameters = inspect.signature(getattr(topdown, command.replace(" ", "_"))).parameters
    for option in COMMANDS[command].options:
        name = option.settings.get("dest", option.name.lstrip("-").replace("-", "_"))
        assert name in {*parameters, *NOT_PASSED_ON.get(command, ())}
        if stated := re.search(r"\(default: ([-\de ]+)\)", option.settings["help"]):
            actual = np.array(parameters[name].default, float, ndmin=1)
            assert list(map(float, stated[1].split())) == actual.tolist()


def test_the_help_of_export_names_its_formats(capsys):
    assert re.search(r"one of .*xlsx", help_of("export", capsys))


def test_the_release_to_evaluate_may_follow_an_option_or_be_left_out():
    assert parse_command(["evaluate", "p.yaml", "--out", "report", "release"])[1]["release"] == "release"
    assert "release" not in parse_command(["evaluate", "p.yaml", "--out", "report"])[1]


def test_reading_the_arguments_loads_no_large_library():
    program = (
        "import sys; from topdown.cli.entry import parse_command;"
        "parse_command(['run', 'p.yaml', '--out', 'release']);"
        "assert not {'pandas', 'scipy', 'dask'} & sys.modules.keys()"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
