"""The `topdown` command: from its arguments to a call, what is printed, and an exit status.

Libraries take seconds to load, so whatever needs one is imported only when a command uses it.
"""

import argparse
import atexit
import errno
import gc
import io
import json
import logging
import math
import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import topdown
from topdown.cli.commands import COMMANDS, GROUPS
from topdown.common import stopping
from topdown.common.errors import CheckError, UserError
from topdown.common.version import VERSION
from topdown.engine import forking

_INTERRUPTED = "topdown: interrupted; run the same command again to finish"
_MOST_PRINTED_ROWS = 5_000


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0 when done, 1 if a check failed, and 2 if the user's files or options are wrong."""
    atexit.register(gc.freeze)  # The last collection would take half a second to walk through the libraries.
    if arguments is None:
        forking.claim_fork_server()
    if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal may be unable to show a name.
        sys.stdout.reconfigure(errors="backslashreplace")
    log, handler = logging.getLogger("topdown"), logging.StreamHandler()
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with stopping.stopping_promptly(_INTERRUPTED, whole_program=arguments is None):
            _execute(*parse_command(arguments))
            sys.stdout.flush()
    except UserError as error:
        return _fail(str(error), 2)
    except CheckError as error:
        return _fail(f"check failed: {error}", 1)
    except BrokenPipeError:  # As after `| head`. Python would flush once more as it exits, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except MemoryError:
        return _fail("out of memory. Run the same command again, with fewer workers or more memory", 1)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return _fail(f"the disk is full ({error}). Make room, and run the same command again", 1)
        return _fail(str(error), 2 if error.filename else 1)
    except KeyboardInterrupt:
        return stopping.STATUS
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
    return 0


def _fail(message: str, status: int) -> int:
    print(f"topdown: {message}", file=sys.stderr)
    return status


def parse_command(arguments: Sequence[str] | None) -> tuple[str, dict[str, Any]]:
    """The command's name, and the options that were given. A mistake exits with status 2."""
    root = _Parser("topdown", description="Differentially private small-area tables.")
    root.add_argument("--version", action="version", version=VERSION)
    groups = {"": root.add_subparsers(required=True, metavar="COMMAND")}

    def add(group: str, word: str, purpose: str) -> _Parser:
        sentence = f"{purpose[0].upper()}{purpose[1:]}."
        return groups[group].add_parser(
            word, help=purpose, description=sentence, argument_default=argparse.SUPPRESS
        )

    for name, command in COMMANDS.items():
        group, _, word = name.rpartition(" ")
        if group not in groups:
            groups[group] = add("", group, GROUPS[group]).add_subparsers(required=True, metavar="KIND")
        parser = add(group, word, command.purpose)
        parser.set_defaults(command=name)
        for option in command.options:
            action = parser.add_argument(option.name, **option.settings)
            # With nargs="?", argparse before Python 3.12 would not find such an argument after an option.
            if str(action.metavar).startswith("["):
                action.required = False
    options = vars(root.parse_args(arguments))
    return options.pop("command"), options


class _Parser(argparse.ArgumentParser):
    def format_help(self) -> str:
        text = super().format_help()
        if "{formats}" in text:
            from topdown.publish.export import FORMATS

            text = text.replace("{formats}", ", ".join(FORMATS))
        lines = [f"topdown {name} {each}" for name, command in COMMANDS.items() for each in command.examples]
        examples = "".join(f"  {line}\n" for line in lines if line.startswith(f"{self.prog} "))
        return f"{text}\nexamples:\n{examples}"


def _execute(command: str, options: dict[str, Any]) -> None:
    if command == "run" and "scheduler" not in options and options.get("workers", 0) > 1:
        forking.prepare_workers()  # They load their libraries while this process loads its own.
    arguments = {name: _argument(name, given) for name, given in options.items()}
    if command in _SPECIAL:
        _SPECIAL[command](**arguments)
        return
    result = getattr(topdown, command.replace(" ", "_"))(**arguments)
    if not isinstance(result, Path):  # The user chose that path, and need not be told.
        print(result)


def _argument(name: str, given: Any) -> Any:
    """An option's words, in the form that the functions take."""
    match name:
        case "overrides":
            from topdown.pipeline.document import parse_overrides

            return parse_overrides(given)
        case "where":
            return _named_values("--where", given)
        case "recodes":
            return _named_values("--recode", given)
        case "margins":
            return [names[0] if len(names) == 1 else names for names in given]
    return given


def _named_values(option: str, settings: Sequence[str]) -> dict[str, Any]:
    from topdown.pipeline.document import parse

    named = {}
    for setting in settings:
        name, _, value = (part.strip() for part in setting.partition("="))
        if not name or not value:
            raise UserError(f"{option} {setting}: expected a name, = and its value; --help has examples")
        if name in named:
            raise UserError(
                f"{option}: {name} is given twice. Give it once, with any values as a list [a, b]"
            )
        named[name] = parse(value, f"{option} {name}")
    return named


def _plan(**arguments: Any) -> None:
    as_json = arguments.pop("json", False)
    details = arguments.pop("details", False) or "groups" in arguments
    plan = topdown.plan(**arguments)
    if as_json:
        print(json.dumps(plan.as_dict(), indent=2, allow_nan=False))
    else:
        print(plan.text(details=details))


def _verify(folders: list[str], **arguments: Any) -> None:
    for number, folder in enumerate(folders):
        others = folders[:number] + folders[number + 1 :]
        print(topdown.verify(folder, tied_to=others, **arguments))


def _tabulate(**arguments: Any) -> None:
    from topdown.common import terminal

    table = topdown.tabulate(**arguments)
    if table is None:
        return
    headings = list(table.columns)
    rows = (map(_cell, row) for row in table.head(_MOST_PRINTED_ROWS).itertuples(index=False))
    print(terminal.table(map(list, rows), headings, right_from=headings.index("count")))
    if len(table) > _MOST_PRINTED_ROWS:
        print(f"... and {len(table) - _MOST_PRINTED_ROWS:,} more rows. Give --out for all of them")


def _cell(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    if math.isnan(value):
        return ""
    if value.is_integer():
        return f"{value:.0f}"
    return f"{value:.4f}" if abs(value) < 1 else f"{value:.2f}"


def _experiment(**arguments: Any) -> None:
    result = topdown.experiment(**arguments)
    print(result)
    if result.failures:
        raise CheckError(
            f"{len(result.failures)} of {len(result.variants)} variants failed; the rest are reported"
        )


def _audit_noise(**arguments: Any) -> None:
    audit = topdown.audit_noise(**arguments)
    print(audit)
    if not audit.passed:
        raise CheckError("the measurements reveal more than is claimed; publish nothing made with this code")


_SPECIAL: dict[str, Callable[..., None]] = {
    "plan": _plan,
    "verify": _verify,
    "tabulate": _tabulate,
    "experiment": _experiment,
    "audit noise": _audit_noise,
}
"""The commands that do more than print their function's result."""
