"""Parquet and Arrow files, read a few rows at a time."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from djl_neo.calibration import columns

Records = Iterator[tuple[int, dict[str, Any]]]

_BATCH_ROWS = 128


def read_parquet(path: Path, chosen: tuple[str, ...]) -> Records:
    import pyarrow.parquet

    # Without a buffer size, a whole row group is read at once, and one group may be the whole file.
    with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        names = columns.useful(file.schema_arrow, chosen)
        yield from _records(file.iter_batches(_BATCH_ROWS, columns=names, use_threads=False))


def read_arrow(path: Path, chosen: tuple[str, ...], streamed: bool) -> Records:
    import pyarrow

    with pyarrow.OSFile(str(path)) as file:
        reader = pyarrow.ipc.open_stream(file) if streamed else pyarrow.ipc.open_file(file)
        batches = reader if streamed else map(reader.get_batch, range(reader.num_record_batches))
        names = columns.useful(reader.schema, chosen)
        yield from _records(batch.select(names) for batch in batches)


def _records(batches: Iterable[Any]) -> Records:
    slices = (batch.slice(start, _BATCH_ROWS) for batch in batches for start in range(0, len(batch), _BATCH_ROWS))
    records = (_as_written(record, part.schema) for part in slices for record in part.to_pylist())
    return enumerate(records, 1)


def _as_written(record: dict[str, Any], fields: Any) -> dict[str, Any]:
    return {field.name: _cell(record[field.name], field.type) for field in fields}


def _cell(value: Any, kind: Any) -> Any:
    """Undoes what one type for all rows did: JSON kept as a string, and null for each key that only other rows have."""
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_cell(item, kind.value_type) for item in value]
    if isinstance(value, dict) and str(kind).startswith("struct"):
        return {name: item for name, item in _as_written(value, kind).items() if item is not None}
    return value
