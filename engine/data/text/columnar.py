"""Parquet, and the Arrow files of a saved Hugging Face dataset."""

from collections.abc import Iterator
from typing import IO, Any

from pretrain_engine.config.errors import ConfigError, Problem
from pretrain_engine.data.text.reading import Piece, Reading, package

_ROWS_AT_ONCE = 256


def read_columnar(file: IO[bytes], name: str, kind: str, reading: Reading) -> Iterator[Piece]:
    arrow = package("pyarrow", f"Reading {kind}")
    row = 0
    try:
        if kind == ".parquet":
            table = package("pyarrow.parquet", "Reading .parquet").ParquetFile(
                file, buffer_size=2**20, pre_buffer=False
            )
            key = reading.column_among(table.schema_arrow.names, name)
            batches = table.iter_batches(_ROWS_AT_ONCE, columns=[key], use_threads=False)
        else:
            has_index = file.read(6) == b"ARROW1"  # Feather's form; a saved dataset's is a stream
            file.seek(0)
            table = (arrow.ipc.open_file if has_index else arrow.ipc.open_stream)(file)
            key = reading.column_among(table.schema.names, name)
            if has_index:
                batches = map(table.get_batch, range(table.num_record_batches))
            else:
                batches = table
        for batch in batches:
            for value in _as_bytes(arrow, batch.column(key), name, key):
                row += 1
                yield from reading.of_value(value, lambda: f"{name}, row {row},")  # noqa: B023
    except (arrow.ArrowException, OSError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        reading.fault(f"{name}, row {row + 1}, is cut short or not sound {kind} data ({reason})", "Copy the file again")


def _as_bytes(arrow: Any, column: Any, name: str, key: str) -> list[bytes | None]:
    """Undecoded, so that one bad value fails alone."""
    if arrow.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    else:
        column = column
    if not str(column.type).removeprefix("large_").startswith(("string", "binary", "null")):
        raise ConfigError(Problem(f"{name} holds {column.type} in the column {key!r}, not text.", "Check --text-key."))
    values: list[bytes | None] = column.cast(arrow.large_binary()).to_pylist()
    return values
