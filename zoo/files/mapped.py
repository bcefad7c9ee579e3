"""Maps files into memory, and gives their pages back, so that a pass over one holds little."""

import mmap
from pathlib import Path


def map_file(path: Path) -> mmap.mmap:
    """An empty file raises ValueError."""
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def release(pages: mmap.mmap) -> None:
    """They stay in the system's cache, and come back when they are read."""
    if hasattr(pages, "madvise"):  # Windows has none.
        pages.madvise(mmap.MADV_DONTNEED)
