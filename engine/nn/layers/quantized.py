"""A matrix of weights in a few bits each, which kernels unpack as they multiply."""

from __future__ import annotations

from typing import Self

from engine.base.dtypes import DType, bfloat16, float16, float32, int32, uint8
from engine.base.errors import ShapeError
from engine.base.expr import ceil_div
from engine.base.quantized import PANEL, BlockFormat, panel_words, sections
from engine.frontend.attributes import DeviceLike
from engine.frontend.checks import checked
from engine.frontend.ops.creation import empty
from engine.frontend.ops.operands import unwrap, wrap
from engine.frontend.ops.precision import lower_precision
from engine.frontend.recorded import recorded
from engine.frontend.tensor import Tensor
from engine.graph.contraction import contract
from engine.graph.grouped import by_rows
from engine.graph.movement import permute, reshape
from engine.graph.node import Node, same_device
from engine.graph.quantized import pack, unpack, unpack_rows
from engine.nn.functional.dense import add_bias, integer_indices
from engine.nn.functional.grouped import add_group_bias, for_each_part, group_bounds, in_parts
from engine.nn.functional.operands import with_gradient
from engine.nn.module import Module
from engine.nn.strategies import Cut


class QuantizedMatrix(Module):
    """A frozen matrix [outputs, inputs]. Calling it is `F.linear` with those weights.

    On x86 the inputs are first rounded to 16-bit integers, with a scale for each 32 or fewer.
    """

    _shown = ("shape", "format")
    _may_stay_whole = True

    def __init__(
        self, format: BlockFormat, shape: tuple[int, int], device: DeviceLike = None
    ) -> None:
        super().__init__()
        outputs, inputs = shape
        if min(shape) < 1 or inputs % format.multiple:
            raise ShapeError(
                f"cannot quantize a matrix of shape {list(shape)}; in this format it needs a row "
                f"or more, of a multiple of {format.multiple} weights"
            )
        self.format, self.shape = format, (outputs, inputs)
        size = ceil_div(outputs, PANEL), panel_words(format, inputs)
        self.register_buffer("words", empty(size, dtype=int32, device=device))

    @classmethod
    def from_codes(
        cls,
        format: BlockFormat,
        codes: Tensor,
        scales: Tensor,
        offsets: Tensor | None = None,
        scale_factors: Tensor | None = None,
        offset_factors: Tensor | None = None,
    ) -> Self:
        """`codes` is uint8 [outputs, inputs]. The others have a column for each group or span."""
        if codes.ndim != 2:
            raise ShapeError(f"expected codes [outputs, inputs], not {list(codes.shape)}")
        outputs, inputs = codes.shape
        matrix = cls(format, (outputs, inputs), codes.device)
        given = {"codes": codes, "scales": scales, "offsets": offsets}
        given |= {"scale_factors": scale_factors, "offset_factors": offset_factors}
        parts = {name: unwrap(x).detach() for name, x in given.items() if x is not None}
        wanted = {
            name: (uint8 if name == "codes" else x.dtype, [outputs, inputs // x.inputs])
            for name, x in sections(format, inputs).items()
        }
        if (found := {name: (x.dtype, list(x.shape)) for name, x in parts.items()}) != wanted:
            raise ShapeError(f"{format} takes {wanted}, but got {found}")
        same_device(*parts.values())
        matrix.words = wrap(pack(format, parts))
        return matrix

    def tensor_cuts(self) -> list[tuple[Tensor, Cut]]:
        """Always by outputs, in whole panels: the words of one row cannot be parted."""
        return [] if self.shape[0] % PANEL else [(self.words, Cut(0))]

    def _shardable(self) -> list[Tensor]:
        return [self.words]

    def dequantize(self, dtype: DType = float32) -> Tensor:
        return wrap(unpack(self.words._node, self.format, self.shape, _supported(dtype)))

    def rows(self, indices: Tensor, dtype: DType = float32) -> Tensor:
        """As `F.embedding`."""
        index, words = integer_indices(indices, "rows"), self.words._node
        same_device(index, words)
        flat = checked(reshape(index, (index.numel,)), self.shape[0])
        found = unpack_rows(words, self.format, flat, self.shape[1], _supported(dtype))
        return wrap(reshape(found, (*index.shape, self.shape[1])))

    def forward(self, input: Tensor, bias: Tensor | None = None) -> Tensor:
        return _product(input, self.words, bias, self.format, self.shape)

    def grouped(self, input: Tensor, offs: Tensor, bias: Tensor | None = None) -> Tensor:
        """As `F.grouped_mm`, where each group has an equal run of the matrix's outputs."""
        return _grouped_product(input, self.words, offs, bias, self.format, self.shape)


@recorded
def _product(
    input: Tensor, packed: Tensor, bias: Tensor | None, form: BlockFormat, shape: tuple[int, int]
) -> Tensor:
    (x,), words = lower_precision(unwrap(input)), packed._node
    if x.shape[-1:] != shape[1:]:
        raise ShapeError(f"expected an input [..., {shape[1]}], not {list(x.shape)}")
    rows = {f"row{dim}": size for dim, size in enumerate(x.shape[:-1])}
    sizes = dict(zip(("out", "in"), shape, strict=True))

    def times(left: Node, summed: str, kept: str) -> Node:
        matrix = unpack(words, form, shape, _supported(x.dtype), kept == "in")
        result = rows | {kept: sizes[kept]}
        return contract(left, [*rows, summed], matrix, list(sizes), result)

    y = with_gradient("quantized", [x], times(x, "in", "out"), lambda g: [times(g, "out", "in")])
    return wrap(add_bias(y, bias))


@recorded
def _grouped_product(
    input: Tensor,
    packed: Tensor,
    offs: Tensor,
    bias: Tensor | None,
    form: BlockFormat,
    shape: tuple[int, int],
) -> Tensor:
    (x,), words = lower_precision(unwrap(input)), packed._node
    (outputs, inputs), groups = shape, offs.shape[-1] if offs.ndim else 0
    if x.ndim not in (2, 3) or x.shape[-1] != inputs or not groups or outputs % groups:
        raise ShapeError(
            f"expected an input [rows, {inputs}] and offs for a count of groups that divides "
            f"{outputs}, but got {list(x.shape)} and {list(offs.shape)}"
        )
    same_device(x, words)
    bounds, rows = group_bounds(offs, groups, x), in_parts(x)

    def times(left: Node, order: tuple[int, ...], backward: bool) -> Node:
        matrix = unpack(words, form, shape, _supported(x.dtype), backward)
        matrices = permute(reshape(matrix, (groups, outputs // groups, inputs)), order)
        return by_rows(left, for_each_part(matrices, bounds), bounds)

    y = times(rows, (0, 2, 1), False)
    y = with_gradient("quantized", [rows], y, lambda g: [times(g, (0, 1, 2), True)])
    return wrap(reshape(add_group_bias(y, bias, bounds), (*x.shape[:-1], y.shape[2])))


def _supported(dtype: DType) -> DType:
    if dtype not in (float32, float16, bfloat16):
        raise ShapeError(f"a quantized matrix unpacks to float32, float16 or bfloat16, not {dtype}")
    return dtype
