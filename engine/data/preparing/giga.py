"""gigatoken, as far as it proves to give the tokenizer's own ids."""

import ctypes
import json
import sys
import threading
import unicodedata
from typing import Any

import numpy as np

from pretrain_engine.data.preparing.encoders import Definition, Encode, Encoded, rows_of

_PROBES = [
    "The cat's   nap,  I'M told, isn't long...\n\n\tIt's 1234567.89% (approx.) of 2024-01-02!\r\n",
    "  def f(x_1):\n        return {'a': x_1[0] >= 0x1F}  # CamelCaseName://a/b\n \n",
    "na\u00efve e\u0301 \ufb01n \u00a0\u2028\u3000",
    "\u4e2d\u6587\u3002 \u0416\u0443\u043a \u0627\u0644\u0639 \U0001f426\u200d\u2b1b",
    "a" * 300 + " " * 70 + "=" * 130 + "\n" * 9,
    "".join(f"{chr(code)}a{chr(code) * 2} {chr(code)}1" for code in range(128)),
    " ",
    "x",
]
_SPOT_CHECK = 4096  # characters of each batch
_LIFETIME = 2**26  # characters. It remembers every word that it has seen, so it is replaced to keep memory flat
_UNSEEN = 0
_SAFE = 1
_UNSAFE = 2


class Differs(Exception):
    """gigatoken passed its trial, and then gave other ids on the user's text."""


def _same(ours: Encoded, theirs: Encoded) -> bool:
    return all(map(np.array_equal, ours, theirs))


def _return_freed_memory() -> None:
    """glibc keeps what the encoder's threads have freed, a little more each time."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim:
        trim(0)


class Gigatoken:
    """The two libraries follow different versions of Unicode, so each character is tried when it first appears.

    A text with one on which they differ goes to the reference.
    """

    def __init__(self, definition: Definition, reference: Encode, threads: int) -> None:
        config = json.loads(definition.json)
        self._added = [token["content"] for token in config["added_tokens"]]
        if not definition.parses_special:
            config["added_tokens"] = [token for token in config["added_tokens"] if not token["special"]]
        self._json = json.dumps(config)
        self._reference = reference
        self._is_parallel = threads > 1
        self._verdicts = np.full(sys.maxunicode + 1, _UNSEEN, np.uint8)
        self._verdicts[:128] = _SAFE
        self._native: Any = None
        self._used = 0
        self._lock = threading.Lock()

    @classmethod
    def tried(cls, definition: Definition, reference: Encode, threads: int) -> "Gigatoken | None":
        """None where it is not installed, does not know this kind of tokenizer, or differs from it."""
        try:
            encoder = cls(definition, reference, threads)
            probes = [*_PROBES, *(f"{token}a {token} b\n{token}{token}" for token in encoder._added[:1000])]
            return encoder if _same(encoder._fast(probes), reference(probes)) else None
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException:  # a panic in Rust is no Exception
            return None

    def _fast(self, texts: list[str]) -> Encoded:
        import awkward
        import gigatoken

        with self._lock:
            if self._native is None or self._used > _LIFETIME:
                self._native = None  # or both would be held at once
                _return_freed_memory()
                self._native = gigatoken.Tokenizer.from_json(self._json)
                self._used = 0
            self._used += sum(map(len, texts))
            rows = self._native.encode_batch(texts, parallel=self._is_parallel and len(texts) > 4)
        return awkward.to_numpy(awkward.flatten(rows)), awkward.to_numpy(awkward.num(rows)).astype(np.int64)

    def __call__(self, texts: list[str]) -> Encoded:
        encoded = self._fast(texts)
        risky = self._risky(texts)
        if risky:
            rows = rows_of(encoded)
            for place, row in zip(risky, rows_of(self._reference([texts[place] for place in risky])), strict=True):
                rows[place] = row
            encoded = np.concatenate(rows), np.array(list(map(len, rows)))
        middle = len(texts) // 2
        if len(texts) > 4 and middle not in risky:
            sample = [texts[middle][:_SPOT_CHECK]]
            if not _same(self._fast(sample), self._reference(sample)):
                raise Differs
        return encoded

    def _risky(self, texts: list[str]) -> list[int]:
        places = [place for place, text in enumerate(texts) if not text.isascii()]
        codes = np.frombuffer("".join(texts[place] for place in places).encode("utf-32-le"), np.uint32)
        beyond_ascii = np.flatnonzero(codes > 127)
        codes = codes[beyond_ascii]
        unseen = np.unique(codes[self._verdicts[codes] == _UNSEEN])
        if len(unseen):
            self._judge(unseen)
        ends = np.cumsum([len(texts[place]) for place in places])
        hit = np.searchsorted(ends, beyond_ascii[self._verdicts[codes] == _UNSAFE], side="right")
        return [places[number] for number in np.unique(hit)]

    def _judge(self, codes: np.ndarray) -> None:
        characters = list(map(chr, codes))
        trials = [f"{c}'s a{c}a A{c}Aa 1{c}123 {c}{c}. .{c}...\n\n{c}  {c}e\u0301{c}\n" for c in characters]
        outcomes = zip(characters, rows_of(self._fast(trials)), rows_of(self._reference(trials)), strict=True)
        # A character that Python does not know is new, and the likeliest to be known to only one of the two.
        is_safe = [unicodedata.category(c) != "Cn" and np.array_equal(ours, theirs) for c, ours, theirs in outcomes]
        self._verdicts[codes] = np.where(is_safe, _SAFE, _UNSAFE)
