"""CSV and TSV, with a header row."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, takewhile
from typing import Any

from pretrain_engine.config.errors import ConfigError, Problem
from pretrain_engine.data.text.decoding import Lines
from pretrain_engine.data.text.reading import RECORD_LIMIT, Piece, Reading, Unreadable

_OF_CSV = ",;\t|"  # the delimiters that are tried, the usual one first
_OF_TSV = "\t,;|"
_MOST_TITLE_LINES = 20
_HEAD = 2**16  # characters in which a title and the header are compared
_QUOTED = re.compile(r'"(?:[^"]++|"")*+"')
_QUOTE_IT = "Put quotes around text that holds the delimiter, a quote or a line end, and double its own quotes"


def _split(line: str, reading: Reading, delimiters: str) -> tuple[list[str], str]:
    """The line's cells, by the delimiter that reveals the text column, and that delimiter.

    `csv.Sniffer` goes by the counts of characters, and takes the commas in prose for delimiters.
    """
    splits = {each: _cells(line, each) for each in delimiters}
    delimiter = max(delimiters, key=lambda each: (_is_usable(splits[each], reading), len(splits[each])))
    return splits[delimiter], delimiter


def _end_of_a_misleading_title(lines: Lines, reading: Reading, delimiters: str) -> int:
    """A title may name the text column too, as "Text, 2024" does. Returns the number of its last line, or 0."""
    head = lines.block(_HEAD).split("\n")[: 2 * _MOST_TITLE_LINES]
    head = list(takewhile(lambda line: line.count('"') % 2 == 0, head))  # what follows may lie inside a cell
    naming: dict[tuple[str, ...], tuple[int, str]] = {}  # the lines that name the text column, by their cells
    for number, line in enumerate(head, 1):
        names, delimiter = _split(
            line.lstrip("\ufeff"), reading, delimiters[0] if naming and delimiters == _OF_TSV else delimiters
        )
        if _is_usable(names, reading) and not (naming and _has_a_number(names)):
            naming.setdefault(tuple(names), (number, delimiter))
    if len(naming) != 2:  # with more, that word is a usual value of some column
        return 0

    (upper, (upper_number, _)), (lower, (lower_number, delimiter)) = naming.items()
    below = next(filter(str.strip, head[lower_number:]), "")
    rows_fit_only_the_lower = len(upper) != len(lower) == len(_cells(below, delimiter)) > 1
    if _has_a_number(upper) or rows_fit_only_the_lower:
        return lower_number - 1
    is_exact = reading.options.text_key in map(str.strip, upper) or reading.key_among(upper) is None
    if is_exact and (_is_spaced(lower) or not _is_spaced(upper)):
        return 0
    raise ConfigError(
        Problem(
            f"{lines.name} has two lines that could be its header, line {upper_number} and line {lower_number}.",
            f"If line {upper_number} is a title, remove it. If it is the header, spell the column's name with "
            "--text-key as it stands there, and put no space after the delimiter.",
        )
    )


def _has_a_number(cells: Sequence[str]) -> bool:
    """Or a date. A column's name has a letter, unless it is empty."""
    return any(re.fullmatch(r"[\W\d]*\d[\W\d]*", cell) for cell in cells)


def _is_spaced(cells: Sequence[str]) -> bool:
    return len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])


def _find_header(
    source: Iterator[str], lines: Lines, reading: Reading, delimiters: str, title_end: int
) -> tuple[str, str]:
    """The first line that names the text column, and its delimiter. An empty file has no such line."""
    above: list[str] = []
    refusal = None
    for line in islice(filter(str.strip, source), _MOST_TITLE_LINES + 1):
        declared = re.fullmatch(r"sep=(.)\n", line)
        if declared:  # Excel's own line
            delimiters = declared[1]
            continue
        if lines.number <= title_end:
            continue
        if above and delimiters == _OF_TSV:  # its text is not quoted, so a row with commas could pass for a header
            delimiters = "\t"
        names, delimiter = _split(line, reading, delimiters)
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
        if (above or title_end) and lines.name not in reading.counts.titled[
            -1:
        ]:  # a TSV's start is read more than once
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


def _rows(
    lines: Lines, reading: Reading, delimiters: str, title_end: int, quoting: Any
) -> Iterator[tuple[int, list[str] | csv.Error]]:
    """The header, and each row below it that is not blank, with its first line."""
    csv.field_size_limit(max(csv.field_size_limit(), RECORD_LIMIT))
    source = lines.whole()
    header, delimiter = _find_header(source, lines, reading, delimiters, title_end)
    names = _cells(header, delimiter, quoting)
    if header:
        yield lines.number, names
    body = ("\n" if line == "\ufeff" + header else line for line in source)  # of files joined with `cat`
    reader = csv.reader(body, delimiter=delimiter, quoting=quoting, skipinitialspace=_is_spaced(names), strict=True)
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


def _read(lines: Lines, reading: Reading, delimiters: str, title_end: int, quoting: Any) -> Iterator[Piece]:
    rows = _rows(lines, reading, delimiters, title_end, quoting)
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


def read_csv(lines: Lines, reading: Reading, rewind: Callable[[], None]) -> Iterator[Piece]:
    title_end = _end_of_a_misleading_title(lines, reading, _OF_CSV)
    rewind()
    return _read(lines, reading, _OF_CSV, title_end, csv.QUOTE_MINIMAL)


def read_tsv(lines: Lines, reading: Reading, rewind: Callable[[], None]) -> Iterator[Piece]:
    """Spreadsheets and pandas quote cells, while other programs write a quote as it is.

    The file is taken for the second kind if a quote breaks the first kind's rules, and each line is then a row.
    No library decides that, and the wrong choice silently joins rows or drops quotes.
    """
    title_end = _end_of_a_misleading_title(lines, reading, _OF_TSV)
    rewind()

    def scan(quoting: Any) -> tuple[set[int], bool]:
        """The rows' widths, and whether a quote breaks the rules."""
        widths: set[int] = set()
        is_broken = False
        strays: list[str] = []
        try:
            for _, row in _rows(lines, reading, _OF_TSV, title_end, quoting):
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
    return _read(lines, reading, _OF_TSV, title_end, csv.QUOTE_NONE if is_bare else csv.QUOTE_MINIMAL)
