"""CSV and TSV, with a header row."""

import csv
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from pretrain_engine.config.errors import ConfigError, Problem
from pretrain_engine.data.text.decoding import Lines
from pretrain_engine.data.text.reading import RECORD_LIMIT, Piece, Reading, Unreadable

_OF_CSV = ",;\t|"  # the delimiters that are tried, the usual one first
_OF_TSV = "\t,;|"
_MOST_TITLE_LINES = 20
_QUOTED = re.compile(r'"(?:[^"]++|"")*+"')
_QUOTE_IT = "Put quotes around text that holds the delimiter, a quote or a line end, and double its own quotes"


def _find_header(source: Iterator[str], lines: Lines, reading: Reading, delimiters: str) -> tuple[str, str]:
    """The first line that names the text column, and the delimiter that reveals it. An empty file has no such line.

    `csv.Sniffer` goes by the counts of characters, and takes the commas in prose for delimiters.
    """
    above: list[str] = []
    refusal = None
    for line in islice(filter(str.strip, source), _MOST_TITLE_LINES + 1):
        declared = re.fullmatch(r"sep=(.)\n", line)
        if declared:  # Excel's own line
            delimiters = declared[1]
            continue
        if above and delimiters == _OF_TSV:  # its text is not quoted, so a row with commas could pass for a header
            delimiters = "\t"
        splits = {each: _cells(line, each) for each in delimiters}
        delimiter = max(delimiters, key=lambda each: (_is_usable(splits[each], reading), len(splits[each])))
        names = splits[delimiter]
        are_titles = all(_is_a_title(_cells(each, delimiter), names) for each in above)
        try:
            if not reading.record_columns(names):
                reading.column_among(names, lines.where())
        except ConfigError as error:
            if not refusal or (len(above) == 1 and are_titles):
                refusal = error
            above.append(line)
            continue
        if not are_titles:
            raise ConfigError(
                Problem(
                    f"{refusal}", f"If that line is a title, remove the lines above the header in line {lines.number}."
                )
            )
        if above and lines.name not in reading.counts.titled[-1:]:  # a TSV's start is read more than once
            reading.counts.titled.append(lines.name)
        return line, delimiter
    if refusal:
        raise refusal
    return "", delimiters[0]


def _is_usable(names: list[str], reading: Reading) -> bool:
    return reading.key_among(names) is not None or bool(reading.record_columns(names))


def _cells(line: str, delimiter: str, quoting: Any = csv.QUOTE_MINIMAL) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, quoting=quoting), [])


def _is_a_title(row: list[str], header: list[str]) -> bool:
    """A row as wide as the header could be the header itself, above a record that holds the column's name."""
    is_empty = not any(row)
    is_narrower = len(row) < len(header) or not any(row[1:])
    return is_empty or (is_narrower and sum(map(bool, header)) > 1)


def _rows(lines: Lines, reading: Reading, delimiters: str, quoting: Any) -> Iterator[tuple[int, list[str] | csv.Error]]:
    """The header, and each row below it that is not blank, with its first line."""
    csv.field_size_limit(max(csv.field_size_limit(), RECORD_LIMIT))
    source = lines.whole()
    header, delimiter = _find_header(source, lines, reading, delimiters)
    names = _cells(header, delimiter, quoting)
    if header:
        yield lines.number, names
    is_spaced = len(names) > 1 and all(name.startswith(" ") for name in names[1:])
    body = ("\n" if line == "\ufeff" + header else line for line in source)  # of files joined with `cat`
    reader = csv.reader(body, delimiter=delimiter, quoting=quoting, skipinitialspace=is_spaced, strict=True)
    while True:
        first = lines.number + 1
        try:
            row = next(reader)
            if len(row) > 1 or any(map(str.strip, row)):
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
    of_records = reading.record_columns(header)
    column = 0 if of_records else header.index(reading.column_among(header, lines.where()))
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
        elif of_records:
            if any(row) and lines.is_text("".join(row)):
                record = {name: cell for name, cell in zip(header, row, strict=False) if name in of_records}
                yield from reading.of_record(record, lambda: where)  # noqa: B023
        else:
            text = row[column] if column < len(row) else ""
            if lines.is_text(text):
                yield text, True


def read_csv(lines: Lines, reading: Reading) -> Iterator[Piece]:
    return _read(lines, reading, _OF_CSV, csv.QUOTE_MINIMAL)


def read_tsv(lines: Lines, reading: Reading, rewind: Callable[[], None]) -> Iterator[Piece]:
    """Spreadsheets and pandas quote cells, while other programs write a quote as it is.

    The file is taken for the second kind if a quote breaks the first kind's rules, and each line is then a row.
    No library decides that, and the wrong choice silently joins rows or drops quotes.
    """

    def scan(quoting: Any) -> tuple[set[int], bool]:
        """The rows' widths, and whether a quote breaks the rules."""
        widths: set[int] = set()
        is_broken = False
        strays: list[str] = []
        try:
            for _, row in _rows(lines, reading, _OF_TSV, quoting):
                if isinstance(row, csv.Error):
                    return widths, "end of data" not in str(row)  # that is more likely a quoted file, cut short
                widths.add(len(row))
                if quoting == csv.QUOTE_NONE and not is_broken:
                    earlier = strays
                    strays = [cell for cell in row if '"' in cell and not _QUOTED.fullmatch(cell)]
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
    return _read(lines, reading, _OF_TSV, csv.QUOTE_NONE if is_bare else csv.QUOTE_MINIMAL)
