"""A part: the tokens of some consecutive inputs. It is what a worker does, and what outlasts an interruption."""

import hashlib
import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, astuple, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from pretrain_engine.data.preparing.cutting import Segment, segments
from pretrain_engine.data.preparing.encoders import Definition, Encode, Encoded, reference_encoder
from pretrain_engine.data.preparing.giga import Gigatoken
from pretrain_engine.data.text.corpus import Input, with_text
from pretrain_engine.data.text.reading import Counts, Piece, Reading, ReadOptions
from pretrain_engine.data.token_files import id_type
from pretrain_engine.runtime.files import replace_text, sync

type OnProgress = Callable[[int, int], None]  # further bytes of input, and further tokens

_BATCH_CHARACTERS = 2**19  # for each thread
_TEXT_COST = 64  # what a text costs beyond its characters, so that a batch of very short ones stays small too


@dataclass(frozen=True)
class Recipe:
    """All that decides a part's tokens, beside its inputs."""

    definition: Definition
    options: ReadOptions
    every: tuple[int, int] = (0, 1)  # (I, N) keeps each N-th document from the I-th on
    tries_gigatoken: bool = False

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr(astuple(self)).encode()).hexdigest()


@dataclass(frozen=True)
class Part:
    inputs: tuple[Input, ...]
    stem: Path  # of its .ids, its .lengths and, once it is finished, its .json

    @classmethod
    def of(cls, inputs: Iterable[Input], recipe: Recipe, folder: Path) -> "Part":
        inputs = tuple(inputs)
        name = hashlib.sha256(json.dumps([recipe.digest, *(each.identity for each in inputs)]).encode()).hexdigest()
        return cls(inputs, folder / name[:32])

    @property
    def size(self) -> int:
        return sum(each.size for each in self.inputs)

    def file(self, suffix: str) -> Path:
        return self.stem.with_suffix(suffix)

    def outcome(self) -> dict[str, Any] | None:
        """None until it is finished."""
        try:
            outcome: dict[str, Any] = json.loads(self.file(".json").read_bytes())
            is_whole = all(self.file(suffix).stat().st_size == size for suffix, size in outcome["sizes"].items())
        except (FileNotFoundError, ValueError):
            return None
        return outcome if is_whole else None


class PartMaker:
    def __init__(self, recipe: Recipe, threads: int, on_progress: OnProgress) -> None:
        self._recipe = recipe
        self._threads = threads
        self._on_progress = on_progress
        self._reference = reference_encoder(recipe.definition, threads)
        fast = None
        if recipe.tries_gigatoken:
            fast = Gigatoken.tried(recipe.definition, self._reference, threads)
        self._encode: Encode = fast or self._reference

    def make(self, part: Part) -> None:
        definition = self._recipe.definition
        reading = Reading(self._recipe.options)
        done = reported = 0  # bytes: of the inputs before the present one, and in all

        def pieces() -> Iterator[Piece]:
            nonlocal done
            for each in part.inputs:
                yield from with_text(each.read(reading), reading.counts)
                done += each.size

        documents = _Documents(definition)
        unknown = 0
        with part.file(".ids").open("wb") as ids_file, part.file(".lengths").open("wb") as lengths_file:
            for batch, encoded in self._encoded(segments(_every(pieces(), *self._recipe.every), self._encode)):
                ids, lengths = documents.add(batch, encoded)
                ids_file.write(ids.astype(id_type(definition.vocab_size)).data)
                lengths_file.write(lengths.data)
                if definition.unknown not in (None, definition.eod):
                    unknown += int(np.count_nonzero(ids == definition.unknown))
                read = max(reported, min(done + reading.position(), part.size))
                self._on_progress(read - reported, len(ids))
                reported = read
        self._on_progress(part.size - reported, 0)
        sizes = {suffix: part.file(suffix).stat().st_size for suffix in (".ids", ".lengths")}
        for suffix in sizes:
            sync(part.file(suffix))
        counts = reading.counts if self._recipe.every[0] == 0 else Counts()  # every shard has met the same
        outcome = {"sizes": sizes, "counts": asdict(counts), "unknown": unknown}
        replace_text(part.file(".json"), json.dumps(outcome | {"gigatoken": self._encode is not self._reference}))

    def _encoded(self, stream: Iterable[Segment]) -> Iterator[tuple[list[Segment], Encoded]]:
        """Two batches are under way at once, so that no core idles while this thread reads and writes."""
        under_way: deque[tuple[list[Segment], Future[Encoded]]] = deque()
        with ThreadPoolExecutor(min(2, self._threads)) as pool:
            for batch in _batches(stream, _BATCH_CHARACTERS * self._threads):
                under_way.append((batch, pool.submit(self._encode, [segment.text for segment in batch])))
                if len(under_way) > 2:
                    earliest, outcome = under_way.popleft()
                    yield earliest, outcome.result()
            yield from ((batch, outcome.result()) for batch, outcome in under_way)


class _Documents:
    """Joins segments into documents, each with its start token if that is wanted, and one end token."""

    def __init__(self, definition: Definition) -> None:
        self._bos = definition.bos
        self._eod = definition.eod
        self._may_be_spelt = definition.parses_special
        # Whether a document goes on from the batch before, and its ids so far.
        self._is_open = False
        self._carried = 0

    def add(self, batch: list[Segment], encoded: Encoded) -> tuple[np.ndarray, np.ndarray]:
        """The batch's ids, and the lengths of the documents that end in it."""
        ids, lengths = encoded
        if any(segment.dropped for segment in batch):
            starts = lengths.cumsum() - lengths
            spans = (np.arange(start, start + each.dropped) for start, each in zip(starts, batch, strict=True))
            ids = np.delete(ids, np.concatenate(list(spans)))
            lengths = lengths - [each.dropped for each in batch]
        stops = lengths.cumsum()
        is_last = np.array([segment.is_last for segment in batch])
        gets_bos = np.append(not self._is_open, is_last[:-1]) & (self._bos is not None)
        gets_eod = is_last.copy()
        if self._may_be_spelt and len(ids):  # a text that already has the token does not get a second
            gets_bos &= (lengths == 0) | (ids.take(stops - lengths, mode="clip") != self._bos)
            gets_eod &= (lengths == 0) | (ids.take(stops - 1, mode="clip") != self._eod)
        # At one place, the end of a document must come before the start of the next.
        places = np.concatenate([stops[gets_eod], (stops - lengths)[gets_bos]])
        order = np.argsort(np.concatenate([2 * np.flatnonzero(gets_eod) + 1, 2 * np.flatnonzero(gets_bos)]))
        marks = np.repeat([self._eod, self._bos or 0], [gets_eod.sum(), gets_bos.sum()])
        ids = np.insert(ids, places[order], marks[order])

        ends = np.append(0, (lengths + gets_bos + gets_eod).cumsum()[is_last] + self._carried)
        self._is_open = not is_last[-1]
        self._carried = len(ids) + self._carried - int(ends[-1])
        return ids, np.diff(ends).astype(np.int64)


def _every(pieces: Iterator[Piece], index: int, count: int) -> Iterator[Piece]:
    number = 0
    for piece in pieces:
        if number % count == index:
            yield piece
        number += piece[1]


def _batches(stream: Iterable[Segment], characters: int) -> Iterator[list[Segment]]:
    batch: list[Segment] = []
    size = 0
    for segment in stream:
        batch.append(segment)
        size = size + len(segment.text) + _TEXT_COST
        if size >= characters:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch
