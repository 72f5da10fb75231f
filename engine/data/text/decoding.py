"""A file's bytes as lines of text, whatever its encoding and line ends."""

import codecs
import io
import json
from collections.abc import Iterator
from typing import Any

from pretrain_engine.data.text.reading import RECORD_LIMIT, Reading, is_unicode

_FRAGMENT = 2**16
# Python's own `surrogateescape` raises on damaged UTF-16, before the line that it is in is known.
_MARKING = "pretrain_engine.mark"
codecs.register_error(_MARKING, lambda error: ("\udcff", getattr(error, "end", 0)))


def _encoding_of(head: bytes) -> str:
    marked = json.detect_encoding(head)
    if marked in ("utf-8-sig", "utf-16", "utf-32"):
        return marked
    # Without a byte-order mark that function goes by the first character, which holds only for JSON. In mostly Latin
    # UTF-16 every second byte is zero.
    even = head[::2].count(0)
    odd = head[1::2].count(0)
    if max(even, odd) > len(head) / 4 and min(even, odd) <= len(head) / 100:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


class Lines:
    """Every kind of line end becomes `\\n`. U+2028 and its kin end no line."""

    def __init__(self, name: str, reading: Reading) -> None:
        self.name = name
        self._reading = reading
        self.number = 1  # of the line at hand

    def where(self) -> str:
        return f"{self.name}, line {self.number},"

    def start(self, stream: Any) -> None:
        self.number = 1
        self._encoding = _encoding_of(stream.peek(4096)[:4096])
        self._text = io.TextIOWrapper(stream, self._encoding, _MARKING)

    def release(self) -> None:
        """Leaves the stream open."""
        self._text.detach()

    def is_text(self, text: str) -> bool:
        """Else it is a fault of the line at hand."""
        if "\0" not in text and is_unicode(text):
            return True
        if is_unicode(text):
            self._reading.fault(f"{self.where()} holds a NUL character", "Remove it, or save the file as UTF-8")
            return False
        encoding = self._encoding.upper()[:6].rstrip("-")
        self._reading.fault(f"{self.where()} is not {encoding} text", "Save the file as UTF-8")
        return False

    def fragments(self) -> Iterator[str]:
        """Lines, and the long ones in parts, of which the last alone ends in `\\n`. Unchecked."""
        read = self._text.readline
        while fragment := read(_FRAGMENT):
            yield fragment
            self.number += fragment[-1] == "\n"

    def whole(self) -> Iterator[str]:
        """Whole lines, up to the limit on a record. Unchecked."""
        read = self._text.readline
        while line := read(RECORD_LIMIT + 1):
            if len(line) <= RECORD_LIMIT or line[-1] == "\n":
                yield line
            else:
                self._reading.too_long(self.where())
                while line and line[-1] != "\n":
                    line = read(_FRAGMENT)
            self.number += 1

    def block(self, size: int) -> str:
        """Unchecked, and `number` is the caller's to keep."""
        return self._text.read(size)
