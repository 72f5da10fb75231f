"""Counts what of an input does not reach its tokens, and stops where that is more than a small share."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import tokenizers

from pretrain_engine.config.errors import Problem

MAX_LEFT_OUT = 0.05
# In a small input, a stray line or a README is a large share and no cause for alarm.
_FEW = 10  # records, files, characters or tokens
_FEW_BYTES = 2**20
_AT_ONCE = 2**20  # characters
_LACKING = "\ufdd0lacking"
_COVERING_TOKENIZER = "Use a tokenizer that covers this text"


@dataclass(frozen=True)
class Losses:
    documents: int
    skipped: int  # records that could not be read
    files: int
    other_files: int  # of no known format
    size: int  # bytes
    other_size: int  # of those files
    unread_size: int  # after the damage in a file
    characters: int
    lacking_characters: int
    tokens: int
    unknown_tokens: int

    def problems(self, limit: float) -> Iterator[Problem]:
        def exceeds(lost: int, whole: int, few: int = 0) -> bool:
            return lost > few and lost > limit * whole

        records = self.documents + self.skipped
        if exceeds(self.skipped, records, _FEW):
            yield too_much(f"{self.skipped:,} of {records:,} records could not be read", "Mend them", limit)
        if exceeds(self.unread_size, self.size, _FEW_BYTES):
            cause = f"Damage leaves about {self.unread_size:,} of {self.size:,} bytes unread"
            yield too_much(cause, "Copy the files again", limit)
        files = self.files + self.other_files
        size = self.size + self.other_size
        are_numerous = exceeds(self.other_files, files, _FEW) and exceeds(self.other_size, size)
        if are_numerous or exceeds(self.other_size, size, _FEW_BYTES):
            share = self.other_size / size
            cause = f"{self.other_files:,} of {files:,} files, {share:.0%} by size, have no known format"
            yield too_much(cause, "Convert them, name only the others, as in 'FOLDER/*.txt'", limit)
        if exceeds(self.lacking_characters, self.characters, _FEW):
            cause = f"The tokenizer has no token for {self.lacking_characters:,} of {self.characters:,} characters"
            yield too_much(cause, _COVERING_TOKENIZER, limit)
        elif exceeds(self.unknown_tokens, self.tokens, _FEW):
            cause = f"{self.unknown_tokens:,} of {self.tokens:,} tokens are the unknown token"
            yield too_much(cause, _COVERING_TOKENIZER, limit)


def too_much(cause: str, fix: str, limit: float) -> Problem:
    return Problem(
        f"{cause}. At most {100 * limit:g}% of a source may be lost.",
        f"{fix}, or accept the loss with a larger max_left_out (`--max-left-out` for `prepare`).",
    )


def are_many(count: int, whole: int) -> bool:
    return count > _FEW and count > MAX_LEFT_OUT * whole


class Coverage:
    """Counts the characters that a tokenizer drops, or turns into its unknown token, which may stand for many."""

    def __init__(self, tokenizer_json: str) -> None:
        self._config = json.loads(tokenizer_json)
        self._can_lack = _can_lack_characters(self._config)
        self._lacks: dict[int, bool] = {}  # by code point

    def lacking_in(self, texts: Iterable[str]) -> int:
        if not self._can_lack:
            return 0
        text = "".join(texts)
        lacking = 0
        for start in range(0, len(text), _AT_ONCE):
            counts = np.bincount(np.frombuffer(text[start : start + _AT_ONCE].encode("utf-32-le"), np.uint32))
            lacking += sum(int(counts[code]) for code in np.flatnonzero(counts).tolist() if self._is_lacking(code))
        return lacking

    def _is_lacking(self, code: int) -> bool:
        if code not in self._lacks:
            tokenizer, unknown = self._with_an_unknown_token
            self._lacks[code] = unknown in tokenizer.encode(chr(code), add_special_tokens=False).ids
        return self._lacks[code]

    @cached_property
    def _with_an_unknown_token(self) -> tuple[Any, int | None]:
        """A BPE tokenizer without one drops a character and leaves no trace."""
        model = self._config["model"]
        if model["type"] == "Unigram":
            unknown = model.get("unk_id")
        elif model["type"] == "BPE":
            unknown = len(model["vocab"]) + len(self._config["added_tokens"]) + max(model["vocab"].values())
            model = model | {"vocab": model["vocab"] | {_LACKING: unknown}, "unk_token": _LACKING}
        else:
            unknown = model["vocab"].get(model.get("unk_token"))
        return tokenizers.Tokenizer.from_str(json.dumps(self._config | {"model": model, "added_tokens": []})), unknown


def _can_lack_characters(config: dict[str, Any]) -> bool:
    """A vocabulary of whole words lacks words, which show as unknown tokens."""
    model = config["model"]
    if model["type"] == "WordLevel":
        return False
    vocabulary = dict(model["vocab"])
    if model.get("byte_fallback"):
        return not all(f"<0x{byte:02X}>" in vocabulary for byte in range(256))
    is_of_bytes = "ByteLevel" in json.dumps([config["normalizer"], config["pre_tokenizer"]])
    return not (is_of_bytes and all(each in vocabulary for each in tokenizers.pre_tokenizers.ByteLevel.alphabet()))
