"""Ctrl-C, `kill` and a closed terminal end a command promptly, whatever it is doing.

Python acts on a signal only between two of its own steps, and a library may swallow the exception. So a
thread watches too. If the command has not ended in good order after a moment, the thread removes what must
not be left behind and ends the process. Nothing is lost by that, as every command survives `kill -9`.
"""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

STATUS = 130
"""The shell's exit status for Ctrl-C."""
_GRACE_SECONDS = 1.0
"""A command ends within two seconds, and removing a nation's true counts takes part of them."""
_DEFAULTS = (signal.SIG_DFL, signal.default_int_handler)
_cleanups: list[Callable[[], object]] = []


@contextmanager
def if_forced_out(cleanup: Callable[[], object]) -> Iterator[None]:
    """Call `cleanup`, on another thread, if the process is ended before this block is."""
    _cleanups.append(cleanup)
    try:
        yield
    finally:
        _cleanups.remove(cleanup)


@contextmanager
def stopping_promptly(farewell: str, whole_program: bool) -> Iterator[None]:
    """Turn the signals into a `KeyboardInterrupt`, and print `farewell` once if one comes.

    For a `whole_program` the watch goes on after the block, as Python's own exit may wait for threads.
    """
    if threading.current_thread() is not threading.main_thread():  # Only that one may set handlers.
        yield
        return
    stops = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    watch = _Watch(farewell, [each for each in stops if signal.getsignal(each) in _DEFAULTS])
    with ExitStack() as undo:
        watch.start(undo)
        if whole_program:
            undo.pop_all()
        try:
            yield
        except BaseException:
            if watch.signalled:  # An interrupted library may raise an error of its own instead.
                watch.say_farewell()
                raise KeyboardInterrupt from None
            raise
        finally:
            watch.raising = False


class _Watch:
    def __init__(self, farewell: str, signals: list[signal.Signals]) -> None:
        self.signalled = False
        self.raising = True
        self._farewells = [farewell]  # Only one thread can pop it.
        self._signals = signals
        self._over = threading.Event()

    def start(self, undo: ExitStack) -> None:
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        undo.callback(os.close, writer)
        undo.callback(self._over.set)
        undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer))
        undo.callback(setattr, sys, "unraisablehook", sys.unraisablehook)
        for each in self._signals:
            undo.callback(signal.signal, each, signal.signal(each, self._interrupt))
        threading.Thread(target=self._wait, args=[reader], daemon=True).start()

    def say_farewell(self) -> None:
        with suppress(IndexError, OSError):  # It is said already, or the terminal is gone.
            os.write(2, f"{self._farewells.pop()}\n".encode())

    def _interrupt(self, *_: object) -> None:
        """Only the first signal raises, so that a second cannot cut the tidying short."""
        if not self.signalled:
            self.signalled = True
            sys.unraisablehook = lambda _: None  # A callback from compiled code would print its traceback.
            if self.raising:
                raise KeyboardInterrupt

    def _wait(self, reader: int) -> None:
        with open(reader, "rb", buffering=0) as numbers:
            stopped = any(number[0] in self._signals for number in iter(lambda: numbers.read(1), b""))
            if not stopped or self._over.wait(_GRACE_SECONDS):
                return
        for cleanup in _cleanups[::-1]:
            with suppress(OSError):
                cleanup()
        self.say_farewell()
        os._exit(STATUS)
