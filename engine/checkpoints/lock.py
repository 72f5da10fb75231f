"""Keeps a second job out of a save folder. Imports no torch."""

import errno
import fcntl
import os
import socket
import time
from contextlib import suppress
from pathlib import Path

from pretrain_engine.config.errors import ConfigError, Problem

FILE = ".lock"
_PATIENCE_SECONDS = 2  # a job that was just killed may still be going down
_SHOWS_WITHIN_SECONDS = 65  # NFS remembers for up to a minute that a file was not there

_held: set[int] = set()


def _let_go_in_a_child() -> None:
    """A loader worker that outlives its rank must not keep the lock."""
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_let_go_in_a_child)


def shows_here(save: Path) -> bool:
    """Whether this rank sees the folder that rank 0 has locked."""
    deadline = time.monotonic() + _SHOWS_WITHIN_SECONDS
    while not (save / FILE).exists():
        if time.monotonic() > deadline:
            return False
        with suppress(OSError):  # a listing makes NFS look again
            os.listdir(next(path for path in (save.absolute(), *save.absolute().parents) if path.exists()))
        time.sleep(0.2)
    return True


class SaveLock:
    """An `flock`, which the system lifts when its process ends."""

    def __init__(self) -> None:
        self._descriptor: int | None = None
        self.warnings: list[str] = []

    def __enter__(self) -> "SaveLock":
        return self

    def __exit__(self, *_: object) -> None:
        if self._descriptor in _held:
            _held.remove(self._descriptor)
            os.close(self._descriptor)

    def take(self, save: Path) -> None:
        if self._descriptor is not None:
            return
        save.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(save / FILE, os.O_RDWR | os.O_CREAT, 0o666)
        if not self._lock(descriptor, save):
            holder = os.read(descriptor, 300).decode(errors="replace") or "another process"
            os.close(descriptor)
            raise ConfigError(
                Problem(
                    f"save={str(save)!r} is in use by {holder}.",
                    "Stop that job, or choose another folder.",
                    keywords=["save"],
                )
            )
        self._descriptor = descriptor
        _held.add(descriptor)
        with suppress(OSError):  # on a full disk the lock holds all the same
            os.ftruncate(descriptor, 0)
            os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())

    def _lock(self, descriptor: int, save: Path) -> bool:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EAGAIN):
                    self.warnings.append(
                        f"The file system of {save} has no locks ({error.strerror}), so nothing keeps a second job out."
                    )
                    return True
            if time.monotonic() > deadline:
                return False
            time.sleep(0.1)
