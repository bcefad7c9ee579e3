"""What a GGUF file says of its model, apart from the weights' values and the tokenizer."""

import reprlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

_REQUIRED: Any = object()


@dataclass(frozen=True)
class Description:
    architecture: str
    keys: dict[str, Any] = field(default_factory=dict)  # without the architecture's name in front
    factors: dict[str, tuple[float, ...]] = field(default_factory=dict)  # the rotary tensors
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # of the weights

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        value = self.keys.get(key)
        if value is None and default is not _REQUIRED:
            return default
        if type(value) is not kind:
            found = "is missing" if value is None else f"is {reprlib.repr(value)}"
            raise ValueError(
                f"its {self.architecture}.{key} {found}, and must be of the type {kind.__name__}"
            )
        return decimal(value) if isinstance(value, float) else value

    def for_each_block(self, key: str, kind: type) -> list[Any]:
        """Of a key that may have one value for all."""
        count, given = self.get("block_count", int), self.keys.get(key)
        if not isinstance(given, list):
            return [self.get(key, kind)] * min(count, 2**16)
        if len(given) != count or not all(type(each) is kind for each in given):
            raise ValueError(f"its {self.architecture}.{key} must have a value for each block")
        return given


def decimal(value: float) -> float:
    """The shortest number with this float32 value: 1e-05, not 9.999999747378752e-06."""
    return float(str(np.float32(value)))
