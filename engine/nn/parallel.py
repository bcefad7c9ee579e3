"""PyTorch's wrappers for several devices, for scripts that run them on one."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from engine.base.errors import DeviceError
from engine.frontend import tree
from engine.frontend.attributes import DeviceLike
from engine.frontend.tensor import Tensor
from engine.nn.module import Module
from engine.runtime.group import job

__all__ = ["DataParallel", "DistributedDataParallel"]


class DataParallel(Module):
    """Moves the inputs to the module's one device, and calls it there."""

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[DeviceLike] | None = None,
        output_device: DeviceLike = None,
        dim: int = 0,
    ) -> None:
        super().__init__()
        if len({*(device_ids or ()), *([] if output_device is None else [output_device])}) > 1:
            raise DeviceError(
                f"{type(self).__name__} runs on one device; for several, use Module.shard, "
                "as in docs/devices.md"
            )
        self.module, self.device_ids = module, device_ids

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if (weight := next(self.module.parameters(), None)) is not None:
            leaves: list[Any] = []
            structure = tree.flatten((args, kwargs), leaves)
            moved = (x.to(weight.device) if isinstance(x, Tensor) else x for x in leaves)
            args, kwargs = tree.unflatten(structure, moved)
        return self.module(*args, **kwargs)


class DistributedDataParallel(DataParallel):
    """For a job of one process, where the options of its exchanges have nothing to change."""

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[DeviceLike] | None = None,
        output_device: DeviceLike = None,
        dim: int = 0,
        **exchange_options: Any,
    ) -> None:
        if (world := job.world()) and world.size > 1:
            raise DeviceError(
                "DistributedDataParallel runs in one process; for several, use Module.shard, "
                "as in docs/devices.md"
            )
        super().__init__(module, device_ids, output_device, dim)

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()
