"""One command at a time in a folder."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path
from typing import IO

from topdown.common.errors import UserError


def lock(path: Path, refusal: str) -> IO[bytes]:
    """Hold the file's lock until it is closed, however the process ends, or raise `refusal`."""
    with suppress(FileNotFoundError):
        file = open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
        with suppress(BlockingIOError, FileNotFoundError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A command that is ending may delete the file, and a lock on a deleted file keeps nobody out.
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                return file
        file.close()
    raise UserError(refusal)
