"""A signal ends a command whose main thread does not act on it."""

import signal
import subprocess
import sys

import pytest

PROGRAM = """
import ctypes, os, sys, time
from topdown.common.stopping import if_forced_out, stopping_promptly

def stop():
    os.kill(os.getpid(), int(sys.argv[1]))

def deaf():
    while True:
        try:
            stop()
            time.sleep(600)
        except KeyboardInterrupt:
            pass

def swallowed():
    ctypes.CFUNCTYPE(None)(lambda: (stop(), time.sleep(600)))()
    time.sleep(600)

def disguised():
    try:
        stop()
        time.sleep(600)
    except KeyboardInterrupt as error:
        raise ImportError from error

try:
    with stopping_promptly("farewell", True), if_forced_out(lambda: print("forced", flush=True)):
        globals()[sys.argv[2]]()
except KeyboardInterrupt:
    sys.exit(130)
"""


@pytest.mark.parametrize(
    ("number", "work", "output"),
    [
        (signal.SIGTERM, "deaf", "forced\n"),
        (signal.SIGINT, "swallowed", "forced\n"),
        (signal.SIGTERM, "disguised", ""),
    ],
)
def test_the_command_ends_with_one_line_and_tidies_up(number, work, output):
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, str(int(number)), work],
        capture_output=True,
        text=True,
        timeout=300,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),  # A background job inherits SIGINT ignored.
    )
    assert (done.returncode, done.stdout, done.stderr) == (130, output, "farewell\n")
