"""Parquet, and the Arrow files of a saved Hugging Face dataset."""

import json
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
            for read, value in rows_of(batch.select(keys), name, reading, are_records=bool(of_records)):
                row += 1
                yield from read(value, lambda: f"{name}, row {row},")  # noqa: B023
    except (arrow.ArrowException, OSError, UnicodeDecodeError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        reading.fault(f"{name}, row {row + 1}, is cut short or not sound {kind} data ({reason})", "Copy the file again")


def rows_of(batch: Any, name: str, reading: Reading, *, are_records: bool) -> Iterator[tuple[Any, Any]]:
    """Each row of the columns that are to be read, after the method of `reading` that takes it."""
    arrow = package("pyarrow", "Reading a table")
    if are_records:
        for row in batch.to_pylist():
            yield reading.of_record, {each.name: _as_written(row[each.name], each.type) for each in batch.schema}
    elif _is_json(batch.schema[0].type):
        for value in batch.column(0).to_pylist():
            decoded = _as_written(value, batch.schema[0].type)
            # `datasets` stores a text such as "42" as it is, since that is JSON already.
            yield reading.of_value, value if isinstance(decoded, int | float) else decoded
    else:
        for value in _as_bytes(arrow, batch.column(0), name, batch.schema[0].name):
            yield reading.of_value, value


def _is_json(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def _as_written(value: Any, kind: Any) -> Any:
    """The value as it was before Arrow gave it that type.

    `datasets` stores values whose shapes differ as JSON. A struct gives each object the keys of all the others, with
    null for those that it lacks. A null inside JSON is the user's own, and stays.
    """
    if value is None:
        return None
    if _is_json(kind):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):  # `datasets` too then takes it for text
            return value
    if hasattr(kind, "key_type"):  # a map, which comes as pairs
        return {key: _as_written(item, kind.item_type) for key, item in value}
    if isinstance(value, dict) and hasattr(kind, "field"):
        return {key: _as_written(item, kind.field(key).type) for key, item in value.items() if item is not None}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_written(item, kind.value_type) for item in value]
    return value


def _as_bytes(arrow: Any, column: Any, name: str, key: str) -> list[bytes | None]:
    """Undecoded, so that one bad value fails alone."""
    if arrow.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if not str(column.type).removeprefix("large_").startswith(("string", "binary", "null")):
        raise ConfigError(Problem(f"{name} holds {column.type} in the column {key!r}, not text.", "Check --text-key."))
    values: list[bytes | None] = column.cast(arrow.large_binary()).to_pylist()
    return values
