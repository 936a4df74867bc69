"""Parquet cannot be appended to, so rows gather as JSON Lines and are converted at the end."""

import json
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq

from lvqserve.errors import LvqError
from lvqserve.files import atomically
from lvqserve.scoring.formats import BY_CLASS, SCALARS

GROUP_BYTES = 2 * 2**20


def from_json_lines(source: Path, target: Path, classes: Sequence[str]) -> None:
    by_class = pa.struct([(name, pa.float64()) for name in classes])
    schema = pa.schema(
        [
            (name, pa.float64() if name in ("novelty", "p_value") else pa.string())
            for name in SCALARS
        ]
        + [(name, by_class) for name in BY_CLASS]
        + [("model", pa.string())]
    )
    parsing = pyarrow.json.ParseOptions(explicit_schema=schema)
    reading = pyarrow.json.ReadOptions(use_threads=False, block_size=2 * GROUP_BYTES)
    with (
        atomically(target) as scratch,
        scratch.open("wb") as sink,
        pq.ParquetWriter(
            sink, schema, use_dictionary=["status", "label", "best_class", "model"]
        ) as writer,
        source.open("rb") as file,
    ):
        while block := file.read(GROUP_BYTES) + file.readline():
            writer.write_table(pyarrow.json.read_json(pa.BufferReader(block), reading, parsing))


def to_json_lines(source: Path, target: Path) -> None:
    """For going on from a finished file."""
    with atomically(target) as scratch, scratch.open("w") as file, source.open("rb") as stream:
        try:
            for batch in pq.ParquetFile(stream).iter_batches(1000):
                rows = batch.to_pylist()
                file.writelines(json.dumps(row, separators=(",", ":")) + "\n" for row in rows)
        except (pa.ArrowException, TypeError) as error:
            raise LvqError(f"cannot resume {source}: it holds no scores ({error})") from error
