"""JSON: one record a line, or an array of them, which is read without holding it whole."""

import json
import re
from collections.abc import Iterator
from typing import Any

from pretrain_engine.data.text.decoding import Lines
from pretrain_engine.data.text.reading import RECORD_LIMIT, Piece, Reading, Unreadable

_BLOCK = 2**18
_DECODER = json.JSONDecoder(strict=False)  # a bare tab in a string can mean only one thing
_SPACE = re.compile(r"[\s\ufeff]*")  # files joined with `cat` keep their byte-order marks


def read_json_lines(lines: Lines, reading: Reading) -> Iterator[Piece]:
    for line in lines.whole():
        line = line.removeprefix("\ufeff")
        if not line or line.isspace() or not lines.is_text(line):
            continue
        try:
            record = _DECODER.decode(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            fix = "Put one JSON object on each line"
            if line.lstrip().startswith("["):
                fix += ". Name a file that holds an array .json"
            reading.fault(f"{lines.where()} is not valid JSON ({reason})", fix)
        else:
            yield from reading.of_record(record, lines.where)


def is_one_record_a_line(lines: Lines) -> bool:
    """Of a `.json` file, by its start. It may also hold an array, or objects that span lines."""
    head = lines.block(_BLOCK).lstrip()
    first = head.partition("\n")[0].rstrip()
    return not (first.startswith("[") or first.endswith(("{", "[", ",")))


def read_json_values(lines: Lines, reading: Reading) -> Iterator[Piece]:
    """After a mistake of syntax, nothing tells where the next record begins."""
    text = _Cursor(lines)
    while mark := text.next_mark():
        if mark != "[":
            yield from reading.of_record(text.value(), lines.where)
            continue
        text.advance(1)
        while (mark := text.next_mark()) != "]":
            if not mark:
                raise Unreadable("is cut short")
            item = text.value()
            yield from (reading.of_value if isinstance(item, str | None) else reading.of_record)(item, lines.where)
            mark = text.next_mark()
            if mark == ",":
                text.advance(1)
            elif mark not in ("]", ""):
                raise Unreadable("is not valid JSON (Expecting ',' or ']')")
        text.advance(1)


class _Cursor:
    """A place in the file. `lines.number` stays at the start of the value that was taken last."""

    def __init__(self, lines: Lines) -> None:
        self._lines = lines
        self._text = ""
        self._at = 0
        self._counted = 0

    def advance(self, count: int) -> None:
        self._at += count

    def _count_lines(self, up_to: int) -> None:
        self._lines.number += self._text.count("\n", self._counted, up_to)
        self._counted = up_to

    def _read_more(self) -> bool:
        self._count_lines(self._at)
        held = self._text[self._at :]
        more = self._lines.block(min(max(_BLOCK, len(held)), RECORD_LIMIT + 1 - len(held)))
        self._text = held + more
        self._at = 0
        self._counted = 0
        return bool(more)

    def next_mark(self) -> str:
        """The next character that is not space, or nothing at the end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                self._count_lines(self._at)
                return self._text[self._at : self._at + 1]

    def value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if not may_go_on:
                    self._count_lines(error.pos)
                    raise Unreadable(f"is not valid JSON ({error.msg})") from None
                if len(self._text) - self._at > RECORD_LIMIT:
                    raise Unreadable(f"begins a record of more than {RECORD_LIMIT:,} characters") from None
                if not self._read_more():
                    raise Unreadable("is cut short, or not valid JSON") from None
            except (ValueError, RecursionError) as error:
                raise Unreadable(f"is not valid JSON ({error})") from None
            else:
                self._at = end
                return value
