"""Writing files so that a crash leaves the old content or the new, never a part."""

import os
from pathlib import Path


def sync(path: Path) -> None:
    """Waits until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(finished: Path, path: Path) -> None:
    sync(finished)
    finished.replace(path)
    sync(path.parent)


def replace_text(path: Path, text: str, mode: int = 0o666) -> None:
    replace_bytes(path, text.encode(), mode)


def replace_bytes(path: Path, content: bytes, mode: int = 0o666) -> None:
    aside = path.with_name(f".{path.name}.partial")
    aside.unlink(missing_ok=True)  # one that a kill left may have another mode
    aside.touch(mode)
    aside.write_bytes(content)
    publish(aside, path)


def os_error_behind(error: BaseException | None) -> OSError | None:
    """The system's own error, where a library has raised another over it."""
    while error is not None and not isinstance(error, OSError):
        error = error.__cause__ or error.__context__
    return error


def why_unwritable(folder: Path) -> str | None:
    """Why files cannot be made in this folder, which need not exist yet."""
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    if not existing.is_dir():
        return f"{existing} is a file"
    if os.access(existing, os.W_OK | os.X_OK):
        return None
    return f"{existing} is not writable"
