"""The folder for downloads and for prepared data, which can be deleted at any time."""

import os
from pathlib import Path


def root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "zoo" / "data"
