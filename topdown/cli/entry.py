"""The `topdown` command."""

import argparse
import atexit
import errno
import gc
import logging
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from topdown.cli.commands import EXAMPLES, PURPOSES
from topdown.common import stopping
from topdown.common.errors import CheckError, UserError
from topdown.common.version import VERSION
from topdown.engine import forking

_INTERRUPTED = "topdown: interrupted; run the same command again to finish"


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 0 when done, 1 if a check failed, and 2 if the user's files or options are wrong."""
    atexit.register(gc.freeze)  # The last collection would take half a second to walk through the libraries.
    if arguments is None:
        forking.claim_fork_server()
    log, handler = logging.getLogger("topdown"), logging.StreamHandler()
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with stopping.stopping_promptly(_INTERRUPTED, whole_program=arguments is None):
            args = _parse(sys.argv[1:] if arguments is None else list(arguments))
            args.execute(args)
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


class _Parser(argparse.ArgumentParser):
    def format_help(self) -> str:
        examples = [f"  {each}\n" for each in EXAMPLES if each.startswith(f"{self.prog} ")]
        return "".join([super().format_help(), "\nexamples:\n", *examples])


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = _Parser("topdown", description="Differentially private small-area tables.")
    parser.add_argument("--version", action="version", version=VERSION)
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
