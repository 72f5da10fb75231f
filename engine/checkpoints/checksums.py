"""A checkpoint's `checksums.sha256`, in the form that `sha256sum --check` reads. Imports no torch."""

import errno
import hashlib
import re
from collections.abc import Iterator
from pathlib import Path

from pretrain_engine.checkpoints import metadata
from pretrain_engine.config.errors import ConfigError, Problem

FILE = "checksums.sha256"


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write(folder: Path, known: dict[str, str]) -> None:
    """Lists every file of the folder. `known` has the digests that other ranks took."""
    unseen = next((name for name in known if not (folder / name).is_file()), None)
    if unseen:
        raise FileNotFoundError(errno.ENOENT, f"rank 0 does not see another rank's {unseen}, so the disk is not shared")
    names = sorted({*known, *(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())})
    lines = (f"{known.get(name) or digest(folder / name)}  {name}\n" for name in names)
    (folder / FILE).write_text("".join(lines), encoding="utf-8")


def listed(folder: Path) -> dict[str, str]:
    """Each file's digest. Raises ValueError for a list that is garbled or cut short."""
    lines = [
        re.fullmatch(r"([0-9a-f]{64})  ([^/].*)", line) for line in (folder / FILE).read_text("utf-8").splitlines()
    ]
    digests = {line[2]: line[1] for line in lines if line and ".." not in Path(line[2]).parts}
    if len(digests) != len(lines) or metadata.FILE not in digests:
        raise ValueError(FILE)
    return digests


def damage(folder: Path, share: int = 0, shares: int = 1) -> Iterator[str]:
    """What is wrong with one share of the files. Raises ConfigError where the folder cannot be judged."""
    name = FILE
    try:
        if not (folder / FILE).exists():
            yield from _without_a_list(folder)
            return
        for name, expected in list(listed(folder).items())[share::shares]:
            if digest(folder / name) != expected:
                yield f"{name} does not match its checksum"
    except ConfigError:
        raise
    except ValueError:
        yield f"{FILE} is garbled"
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.EISDIR, errno.EIO):  # which say nothing of the checkpoint
            raise ConfigError(
                Problem(f"{folder / name} cannot be read: {error.strerror}.", "Check its permissions.")
            ) from error
        yield f"{name} is missing" if error.errno == errno.ENOENT else f"{name} cannot be read ({error.strerror})"


def _without_a_list(folder: Path) -> Iterator[str]:
    if not any(folder.iterdir()):
        yield "it is empty"
    elif metadata.CheckpointMetadata.read(folder).format_version > 1:  # format 1 has no checksums
        yield f"{FILE} is missing"
