"""Token data on disk: Megatron's `PREFIX.bin` and `PREFIX.idx`, and our `PREFIX.json`."""

import json
import struct
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pretrain_engine.config.errors import ConfigError
from pretrain_engine.runtime.files import publish

FORMAT_VERSION = 1
SUFFIXES = (".json", ".bin", ".idx")  # in the order of publishing: without .idx, the data is absent

_INDEX_MAGIC = b"MMIDIDX\0\0"
_TYPE_CODES = {"uint16": 8, "int32": 4}


class TokenWriter:
    """Writes aside. Nothing appears under the prefix until `finish`."""

    def __init__(self, prefix: str, vocab_size: int) -> None:
        self._dtype = np.dtype("uint16" if vocab_size <= 2**16 else "int32")
        self._final = {suffix: Path(prefix + suffix) for suffix in SUFFIXES}
        self._aside = {suffix: path.with_name(f".{path.name}.partial") for suffix, path in self._final.items()}
        self._lengths = array("i")

    def __enter__(self) -> "TokenWriter":
        self._final[".bin"].parent.mkdir(parents=True, exist_ok=True)
        self._tokens = self._aside[".bin"].open("wb")
        return self

    def __exit__(self, *_: object) -> None:
        self._tokens.close()
        for path in self._aside.values():
            path.unlink(missing_ok=True)

    def add(self, document: Sequence[int]) -> None:
        self._tokens.write(np.array(document, dtype=self._dtype).tobytes())
        self._lengths.append(len(document))

    def finish(self, facts: dict[str, Any]) -> dict[str, Any]:
        """Publishes the files. Returns the content of `PREFIX.json`."""
        self._tokens.close()
        lengths = np.frombuffer(self._lengths, dtype=np.int32)
        count, ends = len(lengths), lengths.cumsum(dtype=np.int64)
        with self._aside[".idx"].open("wb") as index:
            index.write(_INDEX_MAGIC + struct.pack("<QBQQ", 1, _TYPE_CODES[self._dtype.name], count, count + 1))
            lengths.tofile(index)
            ((ends - lengths) * self._dtype.itemsize).tofile(index)  # byte offsets
            np.arange(count + 1, dtype=np.int64).tofile(index)  # each sequence is one document
        description = {
            "format_version": FORMAT_VERSION,
            "documents": count,
            "tokens": int(ends[-1]),
            "dtype": self._dtype.name,
        } | facts
        self._aside[".json"].write_text(json.dumps(description, indent=2) + "\n", encoding="utf-8")
        self._final[".idx"].unlink(missing_ok=True)  # an older index must never meet the new tokens
        for suffix in SUFFIXES:
            publish(self._aside[suffix], self._final[suffix])
        return description


def read_description(prefix: str) -> dict[str, Any] | None:
    """None for data that another tool made. A `PREFIX.json` beside that may well be its source text."""
    try:
        with Path(prefix + ".json").open("rb") as file:
            description = json.loads(file.read(2**20))
    except (FileNotFoundError, ValueError):
        return None
    if not isinstance(description, dict) or "format_version" not in description:
        return None
    if description["format_version"] != FORMAT_VERSION:
        raise ConfigError(
            f"{prefix} is in token format {description['format_version']}, and this release reads format "
            f"{FORMAT_VERSION}. Upgrade pretrain-engine."
        )
    return description
