"""Rows from any source: a file, a data set's folder or a hub id, in any of the formats.

found = Sources("owner/name", subset="en", columns={"prompt": "question"}).find()
for row in read_rows(found.train, needs=("prompt",)):
    with row.blamed():
        ...  # A RowError gets the row's file and line.
"""

from zoo.data.sources.files import DataFile, Found, Row, read_rows
from zoo.data.sources.settings import Sources

__all__ = ["DataFile", "Found", "Row", "Sources", "read_rows"]
