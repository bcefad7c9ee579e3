"""Where a model and its batches lie: on one device, or spread over several by a strategy."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from numpy.typing import NDArray

import engine
from engine import Tensor, distributed, nn

STRATEGIES = ("data", "fsdp", "tensor")

Model = TypeVar("Model", bound=nn.Module)


@dataclass(frozen=True)
class Placement:
    device: str  # The engine's name of one device, or of a group, which joins theirs with commas.
    strategy: str = "data"
    core_sharers: int = 1  # The processes of the job that run on this one's cores.

    @classmethod
    def of(cls, device: Any) -> "Placement":
        """Of a placement, a device, or None for where new tensors go."""
        return (
            device if isinstance(device, cls) else cls(str(device or engine.get_default_device()))
        )

    @property
    def count(self) -> int:
        return self.device.count(",") + 1

    @property
    def weight_parts(self) -> int:
        """Into how many parts the weights are split."""
        return self.width if self.strategy == "data" else self.count

    @property
    def width(self) -> int:
        """Over how many devices each layer is split. They all see the same rows of a batch."""
        plain = self.count if self.strategy == "tensor" else 1
        return int(self.device.partition("/")[2] or plain)

    @property
    def batch_parts(self) -> int:
        return self.count // self.width

    @property
    def is_dry(self) -> bool:
        return "?" in self.device

    def in_rows(self, width: int) -> "Placement":
        """With the "tensor" strategy over each `width` devices, and its own across those rows."""
        if width == 1:
            return self
        strategy = "tensor" if width == self.count else self.strategy
        return replace(self, device=distributed.mesh(self.device, width), strategy=strategy)

    @property
    def staging(self) -> str:
        """Where a tensor is read to from a file. From the host, each device gets only its part."""
        return self.device if self.count == 1 else "cpu"

    @property
    def title(self) -> str:
        if self.count == 1:
            return self.device.rstrip("?")
        members = "ranks" if self._spans_ranks else "devices"
        rows = f" {self.batch_parts} × tensor {self.width}" if "/" in self.device else ""
        return f"{self.count} {engine.device(self.device).type} {members} ({self.strategy}{rows})"

    def memory(self) -> tuple[int, int]:
        """The free and the total bytes of each device. A host's CPU devices share its memory."""
        free, total = engine.memory_info(self.device)
        if engine.device(self.device).type != "cpu":
            return free, total
        sharers = self.core_sharers if self._spans_ranks else self.count
        return free // sharers, total // sharers

    def place(self, model: Model) -> Model:
        """In place. Weights that are not computed yet are never whole on a device."""
        return model.to(self.device) if self.count == 1 else model.shard(self.device, self.strategy)

    def split(self, rows: Tensor) -> Tensor:
        """A batch's tensor, as the model takes it. Under "tensor" each device sees every row."""
        if self.count == 1:
            return rows.to(self.device)
        return rows.shard(self.device, None if self.strategy == "tensor" else 0)

    def own_rows(self, size: int) -> range:
        """Those of a batch that this process needs."""
        if not self._reads_a_share:
            return range(size)
        return distributed.own_rows(size, self.device)[0]

    def batch(self, arrays: Mapping[str, NDArray[Any]], size: int = 0) -> dict[str, Tensor]:
        """From whole arrays; or with the batch's `size`, from only the `own_rows`."""
        tensors = {name: engine.tensor(each, device=self.staging) for name, each in arrays.items()}
        if size and self._reads_a_share:
            return {n: distributed.from_shards([t], self.device, size) for n, t in tensors.items()}
        return {name: self.split(tensor).realize() for name, tensor in tensors.items()}

    @property
    def _spans_ranks(self) -> bool:
        return "@" in self.device

    @property
    def _reads_a_share(self) -> bool:
        return self._spans_ranks and self.strategy != "tensor"


def is_sharded(tensor: Tensor) -> bool:
    return "," in str(tensor.device)


def replicated(tensor: Tensor) -> Tensor:
    """Whole on each of its devices."""
    return tensor.shard(tensor.device) if is_sharded(tensor) else tensor
