"""A source's documents as one run of tokens, from Megatron's indexed or mock dataset."""

import hashlib
import os
import struct
import weakref
import zlib
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from megatron.core.datasets.gpt_dataset import MockGPTLowLevelDataset
from megatron.core.datasets.indexed_dataset import IndexedDataset

from pretrain_engine.config.data_paths import missing_files
from pretrain_engine.config.errors import ConfigError, Problem, TrainingError, raise_if_any
from pretrain_engine.data.token_files import MASK

OPEN_FILES = 200  # of each kind: a source may have more files than a process may open
_END_BYTES = 1024


class Stream(Protocol):
    name: str
    tokens: int

    def read(self, start: int, count: int) -> np.ndarray: ...


def fingerprint(stream: Stream) -> str:
    """Recognises a source wherever it is moved, from its length and 16 evenly spaced excerpts."""
    digest = hashlib.sha256(str(stream.tokens).encode())
    count = min(256, stream.tokens)
    for excerpt in range(16):
        digest.update(stream.read((stream.tokens - count) * excerpt // 15, count).astype("<i8").tobytes())
    return digest.hexdigest()[:16]


class _Indexed(IndexedDataset):
    def __del__(self) -> None:
        with suppress(AttributeError):  # after a failed start, Megatron's would print a traceback
            super().__del__()


class _OpenFile:
    """It is closed when the cache lets go of it."""

    def __init__(self, path: str) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        size = os.fstat(self.descriptor).st_size
        ends = os.pread(self.descriptor, _END_BYTES, 0) + os.pread(
            self.descriptor, _END_BYTES, max(0, size - _END_BYTES)
        )
        self.identity = size, zlib.crc32(ends)


@lru_cache(OPEN_FILES)
def _tokens_file(stream: "FileStream") -> _OpenFile:
    """Without the index, which is slow to open, and a large blend opens a file for nearly every sample."""
    file = _OpenFile(stream.name + ".bin")
    if stream.identity not in (None, file.identity):
        raise TrainingError(f"{stream.name}.bin was replaced while the run was reading it. Put the old file back.")
    return file


def close_files() -> None:
    _tokens_file.cache_clear()
    _mask_file.cache_clear()


class FileStream:
    def __init__(self, prefix: str) -> None:
        raise_if_any(missing_files("The run", prefix))
        self.name = prefix
        self.identity: tuple[int, int] | None = None
        try:
            dataset = _Indexed(prefix)
            index = dataset.index
            self._dtype = np.dtype(index.dtype)
            self.sequences = len(index)
            self.tokens = int(index.sequence_pointers[-1]) // index.dtype_size + int(index.sequence_lengths[-1])
        except (AssertionError, ValueError, IndexError, struct.error, OSError) as error:
            raise ConfigError(
                Problem(
                    f"{prefix}.idx and {prefix}.bin are empty, damaged or not Megatron token data ({error}).",
                    "Make them again with `pretrain-engine prepare`.",
                )
            ) from error
        size = Path(prefix + ".bin").stat().st_size
        if size != self.tokens * index.dtype_size:
            raise ConfigError(
                Problem(
                    f"{prefix}.bin has {size:,} bytes, but its index describes {self.tokens * index.dtype_size:,}.",
                    "Copy both files again, or make them again with `pretrain-engine prepare`.",
                )
            )
        self.identity = _tokens_file(self).identity

    def read(self, start: int, count: int) -> np.ndarray:
        """Documents lie end to end, so the index is not needed."""
        file = _tokens_file(self)
        width = self._dtype.itemsize
        content = os.pread(file.descriptor, count * width, start * width)
        return np.frombuffer(content, self._dtype, count).astype(np.int64)


def sequence_lengths(prefix: str) -> np.ndarray:
    dataset = _Indexed(prefix)  # which unmaps its index when it goes, so it must outlive the copying
    return np.array(dataset.index.sequence_lengths, dtype=np.int64)


@lru_cache(OPEN_FILES)
def _mask_file(stream: "MaskStream") -> _OpenFile:
    return _OpenFile(stream.name + MASK)


class MaskStream:
    """1 for each token of a chat source that is predicted."""

    def __init__(self, tokens: FileStream) -> None:
        self.name = tokens.name
        self.tokens = tokens.tokens
        path = Path(self.name + MASK)
        if not path.is_file() or path.stat().st_size != self.tokens:
            cause = f"{path} is missing or cut short, and says which of the conversations' tokens are predicted."
            raise ConfigError(Problem(cause, "Copy it again, or make it again with `pretrain-engine prepare`."))

    def read(self, start: int, count: int) -> np.ndarray:
        return np.frombuffer(os.pread(_mask_file(self).descriptor, count, start), np.uint8, count)


class JoinedStream:
    """Streams end to end. It cannot be told from one that holds the same tokens."""

    def __init__(self, name: str, parts: Sequence[Stream]) -> None:
        self.name = name
        self.parts = parts
        self._firsts = [0, *accumulate(part.tokens for part in parts)]
        self.tokens = self._firsts[-1]

    def read(self, start: int, count: int) -> np.ndarray:
        pieces = []
        place = bisect_right(self._firsts, start) - 1
        while count:
            taken = min(count, self._firsts[place + 1] - start)
            pieces.append(self.parts[place].read(start - self._firsts[place], taken))
            start = start + taken
            count = count - taken
            place = place + 1
        return np.concatenate(pieces)


class MockStream:
    name = "mock data"

    def __init__(self, tokenizer: Any) -> None:
        self._dataset = MockGPTLowLevelDataset(tokenizer)
        self._dataset.eod_token = tokenizer.eod or 0
        self._ends = np.cumsum(self._dataset.sequence_lengths, dtype=np.int64)
        self.tokens = int(self._ends[-1])

    def read(self, start: int, count: int) -> np.ndarray:
        first, last = np.searchsorted(self._ends, [start, start + count - 1], side="right")
        tokens = np.concatenate([self._dataset[document] for document in range(first, last + 1)])
        skipped = start - (int(self._ends[first - 1]) if first else 0)
        return tokens[skipped : skipped + count]
