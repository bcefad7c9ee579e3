"""The forms in which checkpoints hold a block's experts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import engine
from engine import Tensor, nn
from zoo.base.errors import ZooError

# The 16 values of a 4-bit float. Each 32 of them share a power of two (OCP Microscaling, 2023).
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
MXFP4 = nn.BlockFormat(4, group=32, levels=(*_MAGNITUDES, *(-each for each in _MAGNITUDES)))
_EXPONENT_BIAS, _LARGEST_EXPONENT = 127, 15  # The packed scales are float16.

Parts = Mapping[str, Tensor]  # ours, by names such as "gate.weight"
Read = Callable[[str], Tensor]


@dataclass(frozen=True)
class Separate:
    """Each expert has three linear layers, of these names."""

    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"

    def store(self, layer: nn.Module, parts: Parts) -> dict[str, Tensor]:
        return {
            self._name(part, number): each
            for part, whole in parts.items()
            for number, each in enumerate(whole.chunk(layer.count))
        }

    def load(self, layer: nn.Module, part: str, read: Read) -> list[Tensor]:
        return [read(self._name(part, number)) for number in range(layer.count)]

    def _name(self, part: str, number: int) -> str:
        return f"{number}.{getattr(self, part.removesuffix('.weight'))}.weight"


class Stacked:
    """Two tensors [experts, outputs, inputs], of which the first has the gate's rows and then the
    up projection's."""

    def store(self, layer: nn.Module, parts: Parts) -> dict[str, Tensor]:
        gate, up, down = _by_expert(layer, parts, "weight")
        return {"gate_up_proj": engine.cat([gate, up], dim=1), "down_proj": down}

    def load(self, layer: nn.Module, part: str, read: Read) -> Tensor:
        if part == "down.weight":
            return read("down_proj").flatten(0, 1)
        return read("gate_up_proj").chunk(2, dim=1)[part == "up.weight"].flatten(0, 1)


class Interleaved:
    """gpt-oss's: tensors [experts, inputs, outputs] and biases, where the gate's outputs and the up
    projection's take turns."""

    def store(self, layer: nn.Module, parts: Parts) -> dict[str, Tensor]:
        stored: dict[str, Tensor] = {}
        for kind in ("weight", "bias"):
            gate, up, down = _by_expert(layer, parts, kind)
            both = engine.stack([gate, up], dim=2).flatten(1, 2)
            for name, rows in (("gate_up_proj", both), ("down_proj", down)):
                stored |= {f"{name}_bias": rows} if kind == "bias" else self._matrix(name, rows)
        return stored

    def load(self, layer: nn.Module, part: str, read: Read) -> Tensor | nn.QuantizedMatrix:
        projection, _, kind = part.partition(".")
        name = "down_proj" if projection == "down" else "gate_up_proj"
        turns = {"gate": slice(0, None, 2), "up": slice(1, None, 2), "down": slice(None)}

        def own(rows: Tensor) -> Tensor:
            return rows[:, turns[projection]].flatten(0, 1)

        return own(read(f"{name}_bias")) if kind == "bias" else self._read_matrix(name, read, own)

    def _matrix(self, name: str, rows: Tensor) -> dict[str, Tensor]:
        return {name: rows.transpose(1, 2)}

    def _read_matrix(
        self, name: str, read: Read, own: Callable[[Tensor], Tensor]
    ) -> Tensor | nn.QuantizedMatrix:
        return own(read(name).transpose(1, 2))


class InterleavedMXFP4(Interleaved):
    """The same in MXFP4, which is read and not written: `store` gives only the shapes. A byte holds
    two neighbouring weights, the first in its low half."""

    def _matrix(self, name: str, rows: Tensor) -> dict[str, Tensor]:
        groups = *rows.shape[:2], -(-rows.shape[2] // MXFP4.group)
        shapes = {"blocks": (*groups, MXFP4.group // 2), "scales": groups}
        return {f"{name}_{k}": engine.empty(v, dtype=engine.uint8) for k, v in shapes.items()}

    def _read_matrix(
        self, name: str, read: Read, own: Callable[[Tensor], Tensor]
    ) -> nn.QuantizedMatrix:
        pairs = own(read(f"{name}_blocks"))
        codes = engine.stack([pairs & 15, pairs >> 4], dim=-1).flatten(1)
        return pack_mxfp4(codes, own(read(f"{name}_scales")))


def pack_mxfp4(codes: Tensor, exponents: Tensor) -> nn.QuantizedMatrix:
    if exponents.max().item() > _EXPONENT_BIAS + _LARGEST_EXPONENT:
        raise ZooError(
            f"the MXFP4 weights have a scale above 2^{_LARGEST_EXPONENT}, which no trained model "
            "has. Download them again."
        )
    scales = (exponents.float() - _EXPONENT_BIAS).exp2().half()
    return nn.QuantizedMatrix.from_codes(MXFP4, codes, scales)


def _by_expert(layer: nn.Module, parts: Parts, kind: str) -> list[Tensor]:
    names = (f"{projection}.{kind}" for projection in ("gate", "up", "down"))
    return [parts[name].unflatten(0, (layer.count, -1)) for name in names]
