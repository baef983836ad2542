"""The time and memory that it takes to sample the default sequences from large files of made-up words."""

import argparse
import json
import multiprocessing
import random
import resource
import string
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from djl_neo.calibration.sequences import make_sequences
from djl_neo.calibration.source import find_data
from djl_neo.model.source import ModelSource

FILES = {
    "text.txt": "Text without a line break",
    "rows.parquet": "Parquet in one row group",
    "rows.jsonl": "JSON Lines",
}
ROW_CHARACTERS = 1000


def rows(size: int) -> Iterator[str]:
    chance = random.Random(0)
    words = " ".join("".join(chance.choices(string.ascii_lowercase, k=chance.randint(2, 9))) for _ in range(1 << 20))
    starts = (chance.randrange(len(words) - ROW_CHARACTERS) for _ in range(size // ROW_CHARACTERS))
    return (words[start : start + ROW_CHARACTERS] for start in starts)


def write(path: Path, size: int) -> None:
    if path.suffix == ".parquet":
        table = pa.table({"text": list(rows(size))})
        pq.write_table(table, path, row_group_size=len(table))
        return
    with path.open("w") as file:
        file.writelines(rows(size) if path.suffix == ".txt" else (json.dumps({"text": r}) + "\n" for r in rows(size)))


def sample(path: Path, model: str) -> tuple[float, float]:
    """CPU seconds, and the growth of peak memory in MB. Hashing the file is left out."""
    data, tokenizer = find_data(str(path), None, None), ModelSource(model).tokenizer()
    data.digest()
    before, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    make_sequences(data, tokenizer, 128, 512, 1234, 8)
    return time.process_time() - started, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1000


def fresh_process() -> Executor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for its tokenizer")
    parser.add_argument("--gigabytes", type=float, default=1.0)
    arguments = parser.parse_args()
    print("| Data | CPU seconds | Growth of peak memory, MB |\n|---|--:|--:|")
    for name, kind in FILES.items():
        with tempfile.TemporaryDirectory(prefix="djl_neo-bench-") as folder:
            with fresh_process() as writer:
                writer.submit(write, Path(folder, name), round(arguments.gigabytes * 1e9)).result()
            with fresh_process() as reader:
                seconds, growth = reader.submit(sample, Path(folder, name), arguments.model).result()
        print(f"| {kind} | {seconds:.0f} | {growth:.0f} |", flush=True)


if __name__ == "__main__":
    main()
