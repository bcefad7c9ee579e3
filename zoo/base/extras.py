"""Imports the libraries that only some users need, and that a plain install leaves out."""

import importlib
from typing import Any

from zoo.base.errors import ZooError


def require(module: str, purpose: str) -> Any:
    """The module, whose package has the same name on PyPI. `purpose` begins the error."""
    package = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ZooError(f"{purpose} needs {package}. Run `pip install {package}`.") from error
