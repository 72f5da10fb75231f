"""A file of logs whose disk may fail. The run goes on, and the file catches up when the disk is back."""

import glob
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_MOST_HELD = 2**26  # bytes; what comes after that is dropped
_RETRY_SECONDS = 5


class LogFile:
    """Appends, and never raises OSError. Any thread may call it.

    `prepare` runs before the file is first opened, and again at each retry until it has succeeded.
    """

    def __init__(
        self,
        path: Path,
        on_failure: Callable[[Path, OSError], None] = lambda _path, _error: None,
        prepare: Callable[[], None] | None = None,
    ) -> None:
        self.path = path
        self._on_failure = on_failure
        self._prepare = prepare
        self._descriptor: int | None = None
        self._inode: int | None = None
        self._held = bytearray()
        self._retry_at = 0.0
        self._lock = threading.RLock()  # `on_failure` may write its warning here

    @property
    def is_behind(self) -> bool:
        return bool(self._held) or self._prepare is not None

    def write(self, content: str | bytes) -> None:
        with self._lock:
            if len(self._held) < _MOST_HELD:
                self._held += content.encode(errors="backslashreplace") if isinstance(content, str) else content
            if time.monotonic() >= self._retry_at:
                self.flush()

    def flush(self) -> None:
        with self._lock:
            try:
                descriptor = self._opened()
                while self._held:
                    del self._held[: os.write(descriptor, self._held)]
                self._retry_at = 0.0
            except OSError as error:
                self._release()  # after a remount, only a new descriptor works
                self._retry_at = time.monotonic() + _RETRY_SECONDS
                self._on_failure(self.path, error)

    def head(self, count: int) -> bytes:
        """The first bytes of the file that is being written, even if another run has renamed it."""
        with self._lock, suppress(OSError):
            if self._descriptor is not None:
                return os.pread(self._descriptor, count, 0)
        return b""

    def sync(self) -> None:
        """Without the lock, so that a slow disk holds up no writer."""
        descriptor = self._descriptor
        if descriptor is not None:
            with suppress(OSError):
                os.fsync(descriptor)

    def close(self) -> None:
        with self._lock:
            if self._held:
                self.flush()
            self._release()

    def _opened(self) -> int:
        if self._descriptor is None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if self._prepare:
                self._prepare()
                self._prepare = None
            self._descriptor = os.open(self._present_path(), os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
            self._inode = os.fstat(self._descriptor).st_ino
        return self._descriptor

    def _present_path(self) -> Path:
        """A later run in the same folder may have taken the name, and given this file a number."""
        numbered = self.path.parent.glob(f"{glob.escape(self.path.stem)}.[0-9]*{self.path.suffix}")
        return next((path for path in numbered if path.stat().st_ino == self._inode), self.path)

    def _release(self) -> None:
        if self._descriptor is not None:
            with suppress(OSError):
                os.close(self._descriptor)
        self._descriptor = None
