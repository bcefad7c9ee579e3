"""What every family's settings and models have, whatever their kind."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any, ClassVar, Self

import engine
from engine import Tensor, nn
from zoo.models.settings import Shapes


@dataclass(frozen=True)
class Settings:
    """All that is needed to build a model. A bad value is a ValueError that names it."""

    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {}  # by a recipe's model.size

    @classmethod
    def preset(cls, size: str | int, **changes: Any) -> Self:
        if str(size) not in cls.PRESETS:
            raise ValueError(f"size must be one of {', '.join(cls.PRESETS)}, not {size!r}")
        return cls(**cls.PRESETS[str(size)] | changes)

    @classmethod
    def from_hub(cls, table: Mapping[str, Any]) -> Self:
        """From config.json. Each key that changes the result is honoured, or refused by name."""
        raise NotImplementedError

    def to_hub(self) -> dict[str, Any]:
        raise NotImplementedError

    @classmethod
    def reads_quantized(cls, method: Any) -> bool:
        """Whether it reads checkpoints whose config.json has this quant_method."""
        return False

    @classmethod
    def from_shapes(cls, shapes: Shapes) -> Self:
        """From a file of weights that has no config.json."""
        raise ValueError("the weights alone do not tell the settings")

    def with_shapes(self, shapes: Shapes) -> Self:
        """With what only a published checkpoint's weights tell, such as whether it has a head."""
        return self

    def layers_unlike(self, source: Self) -> tuple[str, ...]:
        """The layers that a model of the `source` settings cannot hand on to this one."""
        return ()


class Model(nn.Module):
    """A model that a config.json describes, and that can be published and fine-tuned."""

    kind: ClassVar[str]  # which tasks take it: "decoder", "encoder", "image" or "volume"

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config

    @property
    def dtype(self) -> engine.dtype:
        """What it computes in. Its matrices may be narrower."""
        return self._vector.dtype

    @property
    def device(self) -> engine.device:
        return self._vector.device

    @property
    def _vector(self) -> Tensor:
        """A model with none has its first matrix, the embedding, as it computes."""
        tensors = chain(self.parameters(), self.buffers())
        vectors = (each for each in tensors if each.ndim == 1 and each.is_floating_point())
        return next(chain(vectors, self.parameters()))

    def example(self, length: int) -> tuple[Tensor | None, ...]:
        """The arguments for one example, for estimates. `length` is a text's, in tokens."""
        raise NotImplementedError
