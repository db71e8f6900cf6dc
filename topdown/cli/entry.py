"""The `topdown` command."""

import argparse
import atexit
import errno
import gc
import logging
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import version

from topdown.cli.commands import EXAMPLES, PURPOSES
from topdown.common.errors import CheckError, UserError


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0 when done, 1 if a check failed, and 2 if the user's files or options are wrong."""
    args = _parse(sys.argv[1:] if arguments is None else list(arguments))
    atexit.register(gc.freeze)  # The last collection would take half a second to walk through the libraries.
    log, handler = logging.getLogger("topdown"), logging.StreamHandler()
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with _stopping_in_order():
            args.execute(args)
    except UserError as error:
        return _fail(str(error), 2)
    except CheckError as error:
        return _fail(f"check failed: {error}", 1)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return _fail(f"the disk is full ({error}). Make room, and run the same command again", 1)
        return _fail(str(error), 2 if error.filename else 1)
    except KeyboardInterrupt:
        return _fail("interrupted; run the same command again to finish", 130)
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
    return 0


@contextmanager
def _stopping_in_order() -> Iterator[None]:
    """Treat `kill` and a closed terminal as Ctrl-C, so that confidential scratch files are removed."""
    stops = [each for each in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) == signal.SIG_DFL]
    if threading.current_thread() is not threading.main_thread():  # Only that one may set handlers.
        stops = []
    for each in stops:
        signal.signal(each, signal.default_int_handler)
    try:
        yield
    finally:
        for each in stops:
            signal.signal(each, signal.SIG_DFL)


class _Parser(argparse.ArgumentParser):
    def format_help(self) -> str:
        examples = [f"  {each}\n" for each in EXAMPLES if each.startswith(f"{self.prog} ")]
        return "".join([super().format_help(), "\nexamples:\n", *examples])


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = _Parser("topdown", description="Differentially private small-area tables.")
    parser.add_argument("--version", action="version", version=version("topdown-dp"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, purpose in PURPOSES.items():
        command = commands.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")
        if arguments[:1] == [name]:  # The others' libraries would take seconds to import.
            module = import_module(f"topdown.cli.{name}{'_' * (name == 'import')}")
            module.configure(command)
            command.set_defaults(execute=module.execute)
    return parser.parse_args(arguments)


def _fail(message: str, status: int) -> int:
    print(f"topdown: {message}", file=sys.stderr)
    return status
