"""CSV and TSV, with a header row."""

import csv
import re
from collections.abc import Callable, Iterator
from typing import Any

from pretrain_engine.data.text.decoding import Lines
from pretrain_engine.data.text.reading import RECORD_LIMIT, Piece, Reading, Unreadable

_QUOTED = re.compile(r'"(?:[^"]++|"")*+"')
_QUOTE_IT = "Put quotes around text that holds the delimiter, a quote or a line end, and double its own quotes"


def _rows(lines: Lines, reading: Reading, delimiters: str, quoting: Any) -> Iterator[tuple[int, list[str] | csv.Error]]:
    """Each row that is not blank, with its first line. The delimiter is the one that reveals the text column."""
    csv.field_size_limit(max(csv.field_size_limit(), RECORD_LIMIT))
    source = lines.whole()
    header = next((line for line in source if line.strip()), "")
    if declared := re.fullmatch(r"sep=(.)\n", header):  # Excel's own line
        delimiters, header = declared[1], next(source, "")
    splits = {each: next(csv.reader([header], delimiter=each, quoting=quoting), []) for each in delimiters}
    delimiter = max(delimiters, key=lambda each: (reading.key_among(splits[each]) is not None, len(splits[each])))
    if header:
        yield lines.number, splits[delimiter]
    is_spaced = len(splits[delimiter]) > 1 and all(name.startswith(" ") for name in splits[delimiter][1:])
    body = ("\n" if line == "\ufeff" + header else line for line in source)  # of files joined with `cat`
    reader = csv.reader(body, delimiter=delimiter, quoting=quoting, skipinitialspace=is_spaced, strict=True)
    while True:
        first = lines.number + 1
        try:
            if len(row := next(reader)) > 1 or any(map(str.strip, row)):
                yield first, row
        except StopIteration:
            return
        except csv.Error as error:
            if "limit" in str(error):
                lines.number = first
                raise Unreadable(f"begins a record of more than {RECORD_LIMIT:,} characters") from None
            yield first, error


def _read(lines: Lines, reading: Reading, delimiters: str, quoting: Any) -> Iterator[Piece]:
    rows = _rows(lines, reading, delimiters, quoting)
    _, header = next(rows, (0, None))
    if not isinstance(header, list):
        return
    column = header.index(reading.column_among(header, lines.where()))
    needed = max(place for place, name in enumerate(header) if name) + 1  # spreadsheets pad rows with empty cells
    for first, row in rows:
        where = f"{lines.name}, line {first},"
        if isinstance(row, csv.Error):
            lost = f", up to line {lines.number}" if lines.number > first + 1 else ""
            reading.fault(f"{where} is not a valid row ({row}{lost})", _QUOTE_IT)
        elif row == header and needed > 1:  # of files joined with `cat`
            continue
        elif any(row) and (len(row) < needed or any(row[needed:])):
            reading.fault(f"{where} has {len(row)} cells, and the header names {needed}", _QUOTE_IT)
        elif lines.is_text(text := row[column] if column < len(row) else ""):
            yield text, True


def read_csv(lines: Lines, reading: Reading) -> Iterator[Piece]:
    return _read(lines, reading, ",;\t|", csv.QUOTE_MINIMAL)


def read_tsv(lines: Lines, reading: Reading, rewind: Callable[[], None]) -> Iterator[Piece]:
    """Spreadsheets and pandas quote cells, while other programs write a quote as it is.

    The file is taken for the second kind if a quote breaks the first kind's rules, and each line is then a row.
    """

    def scan(quoting: Any) -> tuple[set[int], bool]:
        """The rows' widths, and whether a quote breaks the rules."""
        widths, is_broken, strays = set[int](), False, list[str]()
        try:
            for _, row in _rows(lines, reading, "\t", quoting):
                if isinstance(row, csv.Error):
                    return widths, "end of data" not in str(row)  # that is more likely a quoted file, cut short
                widths.add(len(row))
                if quoting == csv.QUOTE_NONE and not is_broken:
                    earlier, strays = strays, [cell for cell in row if '"' in cell and not _QUOTED.fullmatch(cell)]
                    # A quote that the last row leaves open may be one of a quoted file that was cut short.
                    is_broken = bool(earlier) or not all(_QUOTED.fullmatch(cell + '"') for cell in strays)
        except Unreadable:
            pass  # it is reported when the reading gets there
        finally:
            rewind()
        return widths, is_broken

    widths, is_broken = scan(csv.QUOTE_NONE)
    # With one column, a quoted cell of several lines looks like rows with a stray quote.
    is_bare = len(widths) == 1 and is_broken and (widths != {1} or scan(csv.QUOTE_MINIMAL)[1])
    return _read(lines, reading, "\t", csv.QUOTE_NONE if is_bare else csv.QUOTE_MINIMAL)
