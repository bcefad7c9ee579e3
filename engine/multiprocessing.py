"""Python's `multiprocessing` under PyTorch's name. Tensors cross to other processes as copies."""

import multiprocessing
from typing import Any, NoReturn


def spawn(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        "one process drives all devices; call the function itself, and use Module.shard, "
        "as in docs/devices.md"
    )


def __getattr__(name: str) -> Any:
    return getattr(multiprocessing, name)
