"""Writes rows in each format."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tests.zoo.text import texts
from zoo.data.sources import Sources, read_rows

FORMATS = ("jsonl", "csv", "parquet", "arrow", "feather")


def write(path, rows, classes=None):
    """`classes` are the names of the numbers in the column label, as datasets notes them."""
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    if path.suffix in (".jsonl", ".csv"):
        return texts.write(path, (texts.table if path.suffix == ".csv" else texts.json_lines)(rows))
    table = rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows)
    if classes:
        note = {"info": {"features": {"label": {"names": classes, "_type": "ClassLabel"}}}}
        table = table.replace_schema_metadata({"huggingface": json.dumps(note)})
    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=7, write_page_checksum=True)
    else:
        new = pa.ipc.new_stream if path.suffix == ".arrow" else pa.ipc.new_file
        with new(path, table.schema) as writer:
            writer.write_table(table, max_chunksize=300)
    return path


def fields(path, needs=(), **settings):
    found = Sources(path if isinstance(path, tuple) else str(path), **settings).find()
    return [row.fields for row in read_rows(found.train, needs)]
