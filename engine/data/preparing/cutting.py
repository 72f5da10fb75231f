"""Cuts long documents into segments whose ids, end to end, are those of the whole document.

A tokenizer needs some hundred bytes a character, and one thread a text. A segment is encoded behind
some of the text before it, whose ids are then dropped, since many tokenizers mark a text's start.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple, Protocol

import numpy as np

from pretrain_engine.config.errors import ConfigError, Problem
from pretrain_engine.data.preparing.encoders import Encode, rows_of
from pretrain_engine.data.text.reading import RECORD_LIMIT, Piece

SIZE = 2**17  # characters
OVERLAP = 256  # characters at a segment's start that the one before has too
_CONTEXTS = (OVERLAP, 193)  # that both give the same ids after the cut shows that these do not depend on the start
_SEARCHED = 2048
_TEXT_COST = 64  # what a text costs beyond its characters, so that a batch of very short ones stays small too
_WORD_END = re.compile(r"(?<=\S)\s")
_BEFORE_A_SIGN = re.compile(r"(?<=\w)\W")


class Segment(NamedTuple):
    text: str
    dropped: int  # ids at its start, which the segment before has given
    is_last: bool


def segments(pieces: Iterable[Piece], encode: Encode, longest_uncut: int = RECORD_LIMIT) -> Iterator[Segment]:
    held = ""
    dropped = 0
    aim = SIZE
    for text, is_last in pieces:
        held = held + text
        start = 0
        while len(held) - start > aim + 2 * _SEARCHED:
            cut = _cut_near(held, start + aim, encode)
            if cut:
                yield Segment(held[start : cut[0]], dropped, False)
                start = cut[0] - OVERLAP
                dropped = cut[1]
                aim = SIZE
                continue
            aim += SIZE
            if aim > longest_uncut:
                raise ConfigError(
                    Problem(
                        f"A text runs for {longest_uncut:,} characters without a place where this tokenizer lets it be "
                        f"cut, from {held[start : start + 40]!r} on.",
                        "Break it into lines or documents.",
                    )
                )
        held = held[start:]
        if is_last:
            yield Segment(held, dropped, True)
            held = ""
            dropped = 0
            aim = SIZE


def _cut_near(text: str, aim: int, encode: Encode) -> tuple[int, int] | None:
    """A place at which a token ends whatever follows, and the number of ids in the context before it."""
    matches = (islice(kind.finditer(text, aim, aim + _SEARCHED), 4) for kind in (_WORD_END, _BEFORE_A_SIGN))
    for place in chain((match.start() for match in chain(*matches)), range(aim, aim + 12)):
        ends = (place, place + _CONTEXTS[0])
        rows = rows_of(encode([text[place - context : end] for context in _CONTEXTS for end in ends]))
        (before, across) = rows[:2]
        (other_before, other_across) = rows[2:]
        count = len(before)
        other_count = len(other_before)
        if (
            0 < other_count < len(other_across)  # a tokenizer may strip a context of nothing but space
            and np.array_equal(across[:count], before)
            and np.array_equal(other_across[:other_count], other_before)
            and np.array_equal(across[count:], other_across[other_count:])
            and np.array_equal(before[-4:], other_before[-4:])
        ):
            return place, count
    return None


class _HasText(Protocol):
    @property
    def text(self) -> str: ...


def batches[Item: _HasText](stream: Iterable[Item], characters: int) -> Iterator[list[Item]]:
    batch: list[Item] = []
    size = 0
    for item in stream:
        batch.append(item)
        size = size + len(item.text) + _TEXT_COST
        if size >= characters:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch
