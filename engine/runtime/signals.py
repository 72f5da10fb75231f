"""Turns the signals that ask a job to end into a request, which the loop answers between two steps."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_ECHO_SECONDS = 1  # within this, a second SIGINT is the same key press, passed on by a launcher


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
