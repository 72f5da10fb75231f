"""Plain text: a file, a paragraph or a line is a document."""

from collections.abc import Iterator

from pretrain_engine.data.text.decoding import Lines
from pretrain_engine.data.text.reading import Piece, Reading

_PIECE = 2**16


def read_plain(lines: Lines, reading: Reading) -> Iterator[Piece]:
    """A whole file ends in one line end. A paragraph or a line loses the line end after it."""
    split_at = reading.options.split_at
    pieces = _documents(lines, reading)
    return _trimmed(pieces) if reading.options.trims and not split_at else pieces


def _trimmed(pieces: Iterator[Piece]) -> Iterator[Piece]:
    """One document, without the blank lines before and after it. Editors add and drop those unasked."""
    space: list[str] = []  # since the last text
    has_text = False
    for piece, _ in pieces:
        text = piece.rstrip()
        if not text:
            space.append(piece)
            continue
        text = "".join(space) + text
        space = [piece[len(piece.rstrip()) :]]
        if not has_text:
            first = len(text) - len(text.lstrip())
            text = text[text.rfind("\n", 0, first) + 1 :]
        has_text = True
        yield text, False
    yield "".join(space).partition("\n")[0] + "\n", True


def _documents(lines: Lines, reading: Reading) -> Iterator[Piece]:
    split_at = reading.options.split_at
    held: list[str] = []
    size = 0
    is_open = split_at is None
    starts_line = True
    for fragment in lines.fragments():
        ends_line = fragment[-1] == "\n"
        is_blank = starts_line and fragment.isspace() and (ends_line or len(fragment) < _PIECE)
        starts_line = ends_line
        if not (split_at and is_blank) and lines.is_text(fragment):
            if size >= _PIECE:
                yield "".join(held), False
                held = []
                size = 0
            held.append(fragment)
            size = size + len(fragment)
            is_open = True
        if is_open and ((split_at == "lines" and ends_line) or (split_at and is_blank)):
            yield "".join(held).removesuffix("\n"), True
            held = []
            size = 0
            is_open = False
    if is_open:
        yield "".join(held).removesuffix("\n" if split_at else ""), True
