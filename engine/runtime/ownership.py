"""One rule for folders that users share with us: replace or delete only what we can show that we wrote.

A text file shows it by a checksum in its last line, and the files of an export or a tokenizer by a list of
checksums beside them. Any other file stays where it is or, where we need its name, is renamed. Imports no torch.
"""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from itertools import count
from pathlib import Path

from pretrain_engine.runtime.files import replace_text, sync

MANIFEST = ".pretrain-engine.sha256"  # in the format of `sha256sum`

_SIGNATURE = "# pretrain-engine replaces this file for as long as it has this checksum: "
_LONGEST_SIGNED = 2**26  # bytes


def free_name(path: Path) -> Path:
    """The path itself if nothing has it, else the first of `name.1.suffix`, `name.2.suffix`... that is free."""
    if not os.path.lexists(path):
        return path
    numbered = (path.with_name(f"{path.stem}.{number}{path.suffix}") for number in count(1))
    return next(candidate for candidate in numbered if not os.path.lexists(candidate))


def set_aside(path: Path) -> Path:
    """Its new name has a suffix that no reader looks for."""
    return path.rename(free_name(path.with_name(f"{path.name}.replaced")))


def _signed(text: str) -> str:
    return f"{text}{_SIGNATURE}{hashlib.sha256(text.encode()).hexdigest()[:16]}\n"


def _text_in(path: Path) -> str | None:
    """None for what cannot be a file of ours. We write no links."""
    with suppress(PermissionError, UnicodeDecodeError):
        if path.is_file() and not path.is_symlink() and path.stat().st_size < _LONGEST_SIGNED:
            return path.read_bytes().decode()
    return None


def write_signed(path: Path, text: str, mode: int = 0o666) -> Path:
    """Writes a file whose comments start with `#`. Returns its path, which is another if `path` is the user's."""
    others = (f"{path.stem}.generated{number or ''}{path.suffix}" for number in count())
    while os.path.lexists(path):
        found = _text_in(path)
        if found is not None and found == _signed(found.rpartition(_SIGNATURE)[0]):
            break
        path = path.with_name(next(others))
    replace_text(path, _signed(text), mode)
    return path


def _manifest_line(folder: Path, name: Path) -> str:
    with (folder / name).open("rb") as file:
        return f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {name}\n"


def move_in(staged: Path, folder: Path, conflicting: Iterable[str], last: str) -> str | None:
    """Moves the staged files into the folder. Returns what to tell the user, if files of theirs had to give way.

    `conflicting` are the patterns of files that a reader would take together with the new ones. Without the file
    `last` a reader takes none, so the old one goes first and the new one comes last.
    """
    names = [path.relative_to(staged) for path in staged.rglob("*") if path.is_file()]
    lines = sorted(_manifest_line(staged, name) for name in names)
    earlier = (_text_in(folder / MANIFEST) or "").splitlines(keepends=True)
    in_the_way = {name for name in names if os.path.lexists(folder / name)}
    in_the_way |= {path.relative_to(folder) for pattern in conflicting for path in folder.glob(pattern)}

    def is_ours(name: Path) -> bool:
        path = folder / name
        is_listed = any(line.endswith(f"  {name}\n") for line in earlier)
        return is_listed and path.is_file() and not path.is_symlink() and _manifest_line(folder, name) in earlier

    theirs = {name for name in in_the_way if not is_ours(name)}
    for name in names:
        sync(staged / name)
    replace_text(folder / MANIFEST, "".join(sorted({*earlier, *lines})))  # a kill may leave some of each
    kept_in = free_name(folder / "replaced")
    for name in sorted(in_the_way, key=lambda name: str(name) != last):
        if name in theirs:
            (kept_in / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).rename(kept_in / name)
        else:
            (folder / name).unlink()
    for name in sorted(names, key=lambda name: str(name) == last):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (staged / name).replace(folder / name)
    replace_text(folder / MANIFEST, "".join(lines))
    if not theirs:
        return None
    listed = ", ".join(sorted(map(str, theirs)))
    return f"Moved {listed} to {kept_in}: they were in the way, and are not known to be this engine's."
