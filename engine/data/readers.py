"""Documents from users' text files: finding the files, decoding them and reading their formats."""

import codecs
import glob
import io
import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pretrain_engine.config.errors import ConfigError, one_of, raise_if_any

_MARKS = (  # UTF-32's little-endian mark begins with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Numbered lines, with every kind of line end as `\\n`. U+2028 and its kin end no line."""
    try:
        with path.open("rb") as raw:
            head = raw.peek(4)
            encoding = next((name for mark, name in _MARKS if head.startswith(mark)), "utf-8-sig")
            # Undecodable bytes become lone surrogates, so that the error can name their line.
            errors = "surrogateescape" if encoding == "utf-8-sig" else "strict"
            for number, line in enumerate(io.TextIOWrapper(raw, encoding, errors), 1):
                if "\0" in line or not _is_unicode(line):
                    raise ConfigError(f"{path}, line {number}, is not UTF-8 text. Save the file as UTF-8.")
                yield number, line
    except UnicodeError as error:
        raise ConfigError(f"{path} is not valid {encoding.upper()} ({error}). Save the file as UTF-8.") from error
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}. Check the file and its permissions.") from error


def _is_unicode(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def _whole_file(path: Path, _text_key: str) -> Iterator[str | None]:
    yield "".join(line for _, line in _lines(path))


def _json_lines(path: Path, text_key: str) -> Iterator[str | None]:
    for number, line in _lines(path):
        line = line.removeprefix("\ufeff")  # files joined with `cat` keep their marks
        if not line.strip():
            continue
        where = f"{path}, line {number},"
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise ConfigError(
                f"{where} is not valid JSON ({getattr(error, 'msg', error)}). Put one JSON object on each line."
            ) from error
        yield _text_of(record, text_key, where)


def _text_of(record: Any, text_key: str, where: str) -> str | None:
    if not isinstance(record, dict):
        raise ConfigError(f'{where} is not a JSON object. Write each line as {{"{text_key}": "..."}}.')
    keys = [text_key] if text_key in record else [key for key in record if key.lower() == text_key.lower()]
    if len(keys) != 1:
        raise ConfigError(f"{where} has no key {text_key!r}, but {list(record)}. Choose one with --text-key.")
    text = record[keys[0]]
    if text is not None and not isinstance(text, str):
        raise ConfigError(f"{where} holds {type(text).__name__} under {text_key!r}, not text. Check --text-key.")
    if text and not _is_unicode(text):
        raise ConfigError(f"{where} has half of a surrogate pair in its text. Mend or remove that line.")
    return text


_FORMATS: dict[str, Callable[[Path, str], Iterator[str | None]]] = {
    ".txt": _whole_file,
    ".raw": _whole_file,
    ".jsonl": _json_lines,
}


@dataclass
class Corpus:
    """Iterates over the documents of files, folders and globs, in a stable order."""

    files: list[Path]
    text_key: str
    passed_over: list[Path]  # files in a folder that have no known format
    empty: int = 0  # documents that were skipped for holding no text

    @classmethod
    def find(cls, inputs: Sequence[str], text_key: str = "text") -> "Corpus":
        files: dict[Path, Path] = {}  # by their real place, so that none is read twice
        passed_over, problems = [], []
        formats = one_of(_FORMATS)
        for name in inputs:
            path = Path(name).expanduser()
            found = _files_under([path] if path.exists() else map(Path, glob.glob(str(path), recursive=True)))
            known = [file for file in found if file.suffix.lower() in _FORMATS]
            passed_over += [file for file in found if file.suffix.lower() not in _FORMATS]
            if not found and not path.exists():
                problems.append(f"{name} does not exist, and matches no file. Check the path.")
            elif not known:
                verb = "is not a" if path.is_file() else "holds no"
                problems.append(f"{name} {verb} {formats} file. Convert or rename your text to one of those.")
            for file in known:
                files.setdefault(file.resolve(), file)
        raise_if_any(problems)
        return cls(list(files.values()), text_key, passed_over)

    def __iter__(self) -> Iterator[str]:
        self.empty = 0
        any_text = False
        for path in self.files:
            for text in _FORMATS[path.suffix.lower()](path, self.text_key):
                if text is None or not text.strip():
                    self.empty += 1
                    continue
                any_text = True
                yield text
        if not any_text:
            raise ConfigError("The input holds no text. Check the files, and --text-key.")


def _files_under(paths: Any) -> list[Path]:
    files = []
    for path in sorted(paths):
        if not path.is_dir():
            files.append(path)
            continue
        for folder, folders, names in os.walk(path, followlinks=True):
            folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
            files += [Path(folder, name) for name in sorted(names) if not name.startswith(".")]
    return files
