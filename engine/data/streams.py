"""A source's documents as one run of tokens, from Megatron's indexed or mock dataset."""

import hashlib
import struct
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
from pretrain_engine.config.errors import ConfigError, raise_if_any

OPEN_FILES = 200  # of each kind: a source may have more files than a process may open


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


@lru_cache(OPEN_FILES)
def _dataset_of(stream: "FileStream") -> Any:
    return _Indexed(stream.name)


def close_files() -> None:
    _dataset_of.cache_clear()


class FileStream:
    def __init__(self, prefix: str) -> None:
        raise_if_any(missing_files("The run", prefix))
        self.name = prefix
        try:
            index = _dataset_of(self).index
            self.sequences = len(index)
            self.tokens = int(index.sequence_pointers[-1]) // index.dtype_size + int(index.sequence_lengths[-1])
        except (AssertionError, ValueError, IndexError, struct.error, OSError) as error:
            raise ConfigError(
                f"{prefix}.idx and {prefix}.bin are empty, damaged or not Megatron token data ({error}). "
                "Make them again with `pretrain-engine prepare`."
            ) from error
        if (size := Path(prefix + ".bin").stat().st_size) != self.tokens * index.dtype_size:
            raise ConfigError(
                f"{prefix}.bin has {size:,} bytes, but its index describes {self.tokens * index.dtype_size:,}. "
                "Copy both files again, or make them again with `pretrain-engine prepare`."
            )

    def read(self, start: int, count: int) -> np.ndarray:
        # Documents lie end to end, so a read that starts in the first can reach any of them.
        tokens: np.ndarray = _dataset_of(self).get(0, offset=start, length=count).astype(np.int64)
        return tokens


class JoinedStream:
    """Streams end to end. It cannot be told from one that holds the same tokens."""

    def __init__(self, name: str, parts: Sequence[Stream]) -> None:
        self.name, self.parts = name, parts
        self._firsts = [0, *accumulate(part.tokens for part in parts)]
        self.tokens = self._firsts[-1]

    def read(self, start: int, count: int) -> np.ndarray:
        pieces, place = [], bisect_right(self._firsts, start) - 1
        while count:
            taken = min(count, self._firsts[place + 1] - start)
            pieces.append(self.parts[place].read(start - self._firsts[place], taken))
            start, count, place = start + taken, count - taken, place + 1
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
