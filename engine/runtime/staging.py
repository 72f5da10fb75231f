"""Folders for unfinished files, which the next job removes if their own job was killed. Imports no torch.

A job holds an `flock` on a file in its folder, and the system lifts that when the job ends, however it ends.
"""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from pretrain_engine.runtime.machine import cache_home

PREFIX = ".incomplete-"
_LOCK = ".pretrain-engine.lock"  # which also shows that the folder is ours


class StagingFolder:
    """A new hidden folder in `parent`, which must exist. Any process that inherits `lock` keeps it from removal."""

    def __init__(self, parent: Path) -> None:
        remove_abandoned(parent)
        self.root = Path(tempfile.mkdtemp(prefix=PREFIX, dir=parent))
        self.path = self.root / "files"
        try:
            self.lock = _locked_file(self.root)
            self.path.mkdir()
        except OSError:
            shutil.rmtree(self.root, ignore_errors=True)
            raise

    def remove(self) -> None:
        remove(self.root)
        self.lock.close()
        shutil.rmtree(self.root, ignore_errors=True)  # NFS keeps an open file, and so its folder


@contextmanager
def staging_folder(parent: Path) -> Iterator[Path]:
    """An empty folder on the file system of `parent`, from which files can be renamed into place."""
    folder = StagingFolder(parent)
    try:
        yield folder.path
    finally:
        folder.remove()


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """An empty folder for a model that is needed only for a while."""
    with staging_folder(scratch_parent("scratch")) as folder:
        yield folder


def scratch_parent(name: str) -> Path:
    """In the cache, since the temporary folder is often too small for a model."""
    folder = cache_home() / name
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if os.access(folder, os.W_OK):
        return folder
    return Path(tempfile.gettempdir())


def remove_abandoned(parent: Path) -> None:
    """Where the file system has no locks, a job cannot be shown to have ended, and its folder stays."""
    for root in parent.glob(f"{PREFIX}*"):
        if root.is_symlink():
            continue
        with suppress(OSError), (root / _LOCK).open("r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            remove(root)


def is_staging(path: Path) -> bool:
    return path.name.startswith(PREFIX) and (path / _LOCK).is_file()


def remove(root: Path) -> None:
    """The lock's file goes last, so that a kill in the middle leaves a folder that is still known as ours."""
    shutil.rmtree(root / "files", ignore_errors=True)
    with suppress(OSError):
        (root / _LOCK).unlink()
        root.rmdir()


def _locked_file(root: Path) -> IO[bytes]:
    """It gets its name only once it is locked, or another job could take the new folder for an abandoned one."""
    unnamed = root / "lock"
    lock = unnamed.open("wb")
    with suppress(OSError):  # a file system without locks
        fcntl.flock(lock, fcntl.LOCK_EX)
    unnamed.rename(root / _LOCK)
    return lock
