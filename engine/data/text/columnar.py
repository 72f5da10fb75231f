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
            of_records = reading.record_columns(table.schema_arrow.names)
            keys = of_records or [reading.column_among(table.schema_arrow.names, name)]
            batches = table.iter_batches(_ROWS_AT_ONCE, columns=keys, use_threads=False)
        else:
            has_index = file.read(6) == b"ARROW1"  # Feather's form; a saved dataset's is a stream
            file.seek(0)
            table = (arrow.ipc.open_file if has_index else arrow.ipc.open_stream)(file)
            of_records = reading.record_columns(table.schema.names)
            keys = of_records or [reading.column_among(table.schema.names, name)]
            if has_index:
                batches = map(table.get_batch, range(table.num_record_batches))
            else:
                batches = table
        for batch in batches:
            if of_records:
                read = reading.of_record
                values: list[Any] = list(map(without_nulls, batch.select(keys).to_pylist()))
            else:
                read = reading.of_value  # type: ignore[assignment]
                values = _as_bytes(arrow, batch.column(keys[0]), name, keys[0])
            for value in values:
                row += 1
                yield from read(value, lambda: f"{name}, row {row},")  # noqa: B023
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        reading.fault(f"{name}, row {row + 1}, is cut short or not sound {kind} data ({reason})", "Copy the file again")


def without_nulls(record: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives each object inside a row the keys of all the others, with null for those that it lacks."""

    def cleaned(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: cleaned(item) for key, item in value.items() if item is not None}
        return list(map(cleaned, value)) if isinstance(value, list) else value

    return {key: cleaned(value) for key, value in record.items()}


def _as_bytes(arrow: Any, column: Any, name: str, key: str) -> list[bytes | None]:
    """Undecoded, so that one bad value fails alone."""
    if arrow.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if not str(column.type).removeprefix("large_").startswith(("string", "binary", "null")):
        raise ConfigError(Problem(f"{name} holds {column.type} in the column {key!r}, not text.", "Check --text-key."))
    values: list[bytes | None] = column.cast(arrow.large_binary()).to_pylist()
    return values
