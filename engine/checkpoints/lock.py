"""Keeps a second job out of a save folder. Imports no torch."""

import errno
import fcntl
import os
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

from pretrain_engine.config.errors import ConfigError

_PATIENCE_SECONDS = 2  # a job that was just killed may still be going down


class SaveLock:
    """A POSIX record lock. The system lifts it when its process ends, and loader workers do not inherit it."""

    _held_here: ClassVar[set[Path]] = set()  # such a lock does not keep out its own process

    def __init__(self) -> None:
        self._held: tuple[Path, int] | None = None
        self.warnings: list[str] = []

    def __enter__(self) -> "SaveLock":
        return self

    def __exit__(self, *_: object) -> None:
        if self._held:
            self._held_here.discard(self._held[0])
            os.close(self._held[1])

    def take(self, save: Path) -> None:
        if self._held:
            return
        save.mkdir(parents=True, exist_ok=True)
        path = save.resolve() / ".lock"
        holder = "this process"
        if path not in self._held_here:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            if self._lock(descriptor, save):
                self._held = path, descriptor
                self._held_here.add(path)
                with suppress(OSError):  # on a full disk the lock holds all the same
                    os.ftruncate(descriptor, 0)
                    os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
                return
            holder = os.read(descriptor, 300).decode(errors="replace") or "another process"
            os.close(descriptor)
        raise ConfigError(f"save={str(save)!r} is in use by {holder}. Stop that job, or choose another folder.")

    def _lock(self, descriptor: int, save: Path) -> bool:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            try:
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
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
