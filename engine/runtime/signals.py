"""Turns the signals that ask a job to end into a request, which the loop answers between two steps."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_ECHO_SECONDS = 1  # within this, a second SIGINT is the same key press, passed on by a launcher
_INTERRUPTING = signal.SIGURG  # which nothing else here uses, and which is ignored by default
_CHECK_SECONDS = 0.5


class Signals:
    """Notes signals while it is entered. Python allows that on the main thread alone."""

    def __init__(self) -> None:
        self.received: dict[signal.Signals, float] = {}  # and when
        self.has_work_to_lose = False  # until then, Ctrl-C interrupts at once
        self._before: dict[signal.Signals, Any] = {}
        self._pid = os.getpid()

    def __enter__(self) -> "Signals":
        if threading.current_thread() is threading.main_thread():
            self._before = {number: signal.signal(number, self._note) for number in STOP_SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _frame: Any) -> None:
        if os.getpid() != self._pid:  # a process that the user's code forked must stay one that can be ended
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        is_new = number not in self.received
        first = self.received.setdefault(signal.Signals(number), time.monotonic())
        if number != signal.SIGINT:
            return
        if not self.has_work_to_lose or time.monotonic() - first > _ECHO_SECONDS:
            raise KeyboardInterrupt
        if is_new and os.environ.get("LOCAL_RANK", "0") == "0":
            with suppress(OSError):  # not `print`, which the signal may have interrupted
                os.write(2, b"\nStopping after this step. Press Ctrl-C again to stop without saving it.\n")


class _Interruption(BaseException):
    """A user's `except Exception` must not swallow it."""


@contextmanager
def interrupted_when(check: Callable[[], None]) -> Iterator[None]:
    """Soon after `check` starts to raise, the block ends with that error, wherever it is. Only on the main thread."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    is_over = threading.Event()

    def interrupt(_number: int, _frame: Any) -> None:
        if not is_over.is_set():
            raise _Interruption

    def watch() -> None:
        while not is_over.wait(_CHECK_SECONDS):
            try:
                check()
            except Exception:
                signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPTING)

    before = signal.signal(_INTERRUPTING, interrupt)
    watcher = threading.Thread(target=watch, name="stop watcher", daemon=True)
    try:
        watcher.start()
        yield
    except _Interruption:
        is_over.set()
        check()
        raise KeyboardInterrupt from None  # the request was taken back, and the work is lost
    finally:
        is_over.set()
        watcher.join()
        signal.signal(_INTERRUPTING, signal.SIG_DFL if before is None else before)


def hold_back_signals(*_: object) -> None:
    """For this thread, and for the processes that it starts."""
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)


@contextmanager
def children_spared() -> Iterator[None]:
    """Processes that start inside outlive the signals, which schedulers and terminals send to a whole job."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
