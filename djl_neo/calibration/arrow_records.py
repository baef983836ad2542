"""Parquet and Arrow files, read a few rows at a time."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from djl_neo.calibration import columns

Records = Iterator[tuple[int, dict[str, Any]]]

_BATCH_ROWS = 128


def read_parquet(path: Path, chosen: tuple[str, ...]) -> Records:
    import pyarrow.parquet

    # Without a buffer size, a whole row group is read at once, and one group may be the whole file.
    with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        names = _useful(file.schema_arrow, chosen)
        yield from _records(file.iter_batches(_BATCH_ROWS, columns=names, use_threads=False))


def read_arrow(path: Path, chosen: tuple[str, ...], streamed: bool) -> Records:
    import pyarrow

    with pyarrow.OSFile(str(path)) as file:
        reader = pyarrow.ipc.open_stream(file) if streamed else pyarrow.ipc.open_file(file)
        batches = reader if streamed else map(reader.get_batch, range(reader.num_record_batches))
        names = _useful(reader.schema, chosen)
        yield from _records(batch.select(names) for batch in batches)


def _useful(schema: Any, chosen: tuple[str, ...]) -> list[str]:
    return columns.useful({field.name: str(field.type) in ("string", "large_string") for field in schema}, chosen)


def _records(batches: Iterable[Any]) -> Records:
    slices = (batch.slice(start, _BATCH_ROWS) for batch in batches for start in range(0, len(batch), _BATCH_ROWS))
    return enumerate((record for part in slices for record in part.to_pylist()), 1)
