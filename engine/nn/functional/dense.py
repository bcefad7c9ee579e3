"""Linear layers, embeddings and one-hot codes."""

from __future__ import annotations

from engine.base.dtypes import int64, widened
from engine.base.errors import GradientError, OutOfRangeError, ShapeError
from engine.base.opcodes import Op
from engine.frontend.checks import checked
from engine.frontend.ops.operands import unwrap, wrap
from engine.frontend.ops.precision import allows_tf32, lower_precision, wants_float8
from engine.frontend.recorded import recorded
from engine.frontend.tensor import Tensor
from engine.graph import float8
from engine.graph.contraction import contract
from engine.graph.movement import expand
from engine.graph.node import Node, const, iota, where
from engine.graph.primitives import scatter
from engine.nn.functional.operands import select, spread, wide, with_gradient


def add_bias(y: Node, bias: Tensor | None, dim: int | None = None) -> Node:
    """Add a bias whose dimensions start at `dim`, or else end with the last."""
    if bias is None:
        return y
    (offsets,) = lower_precision(unwrap(bias))
    if offsets.dtype is not y.dtype:
        raise ShapeError(
            f"the bias is {offsets.dtype}, but the input is {y.dtype}; cast one, or use autocast"
        )
    return y + (expand(offsets, y.shape) if dim is None else spread(offsets, dim, y.shape))


@recorded
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    x, matrix = lower_precision(unwrap(input), unwrap(weight))
    if x.ndim == 0 or matrix.ndim not in (1, 2) or x.shape[-1] != matrix.shape[-1]:
        raise ShapeError(
            "linear expects an input [..., in_features] and a weight [out_features, in_features], "
            f"but got {list(x.shape)} and {list(matrix.shape)}"
        )
    if wants_float8(weight._node) and x.dtype is matrix.dtype and x.numel:
        return wrap(add_bias(float8.linear(x, weight._node), bias))
    rows = {f"row{dim}": size for dim, size in enumerate(x.shape[:-1])}
    columns = {"out": matrix.shape[0]} if matrix.ndim == 2 else {}
    y = contract(x, [*rows, "in"], matrix, [*columns, "in"], rows | columns, allows_tf32(x))
    return wrap(add_bias(y, bias))


def integer_indices(tensor: Tensor, name: str) -> Node:
    index = unwrap(tensor)
    if not index.dtype.is_integer:
        raise ShapeError(f"{name} expects integers, but got {index.dtype}; cast them with .long()")
    return index


def padding_row(padding_idx: int, rows: int) -> int:
    if not -rows <= padding_idx < rows:
        raise OutOfRangeError(f"padding_idx is {padding_idx}, but the embedding has {rows} rows")
    return padding_idx % rows


@recorded
def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    shape = unwrap(weight).shape
    if len(shape) != 2:
        raise ShapeError(f"embedding expects a weight [rows, features], but got {list(shape)}")
    if sparse:
        raise GradientError("there are no sparse gradients; use sparse=False, for the same values")
    padding_idx = None if padding_idx is None else padding_row(padding_idx, shape[0])
    index = checked(integer_indices(input, "embedding"), shape[0])
    if max_norm is not None:
        _limit_norms(weight.detach(), _occurrences(index, shape[0]) > 0, max_norm, norm_type)
    rows = select(weight._node, 0, index)
    if padding_idx is not None and rows.requires_grad:
        padding = index.eq(padding_idx)
        rows = where(spread(padding, 0, rows.shape), rows.detach(), rows)
    if scale_grad_by_freq:
        counts = select(_occurrences(index, shape[0]), 0, index).cast(widened(rows.dtype))
        counts = spread(counts, 0, rows.shape)
        rows = with_gradient(
            "frequency scaling", [rows], rows, lambda g: [(wide(g) / counts).cast(g.dtype)]
        )
    return wrap(rows)


def _occurrences(index: Node, rows: int) -> Node:
    return scatter(const(0, [rows], int64, index.device), [index], index.full_like(1), Op.ADD)


def _limit_norms(weight: Tensor, used: Node, max_norm: float, norm_type: float) -> None:
    """Shrink, in place, those of the used rows whose norm is above `max_norm`."""
    table = wide(weight._node)
    norms = wrap(table).norm(norm_type, dim=1)._node
    factors = where(used & (norms > max_norm), max_norm / (norms + 1e-7), 1)
    weight._write((table * spread(factors, 0, table.shape)).cast(weight.dtype))


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Without `num_classes` it reads the largest label, which `jit` cannot replay."""
    labels = integer_indices(tensor, "one_hot")
    if num_classes == -1 and labels.numel:
        num_classes = int(tensor.max()) + 1
    if num_classes < 1:
        raise ShapeError(f"one_hot has {num_classes} classes; give a num_classes of 1 or more")
    shape = (*labels.shape, num_classes)
    classes = iota(shape, labels.ndim, labels.device)
    return wrap(classes.eq(spread(checked(labels, num_classes), 0, shape)).cast(int64))


def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    sizes = input1.shape[-1:] + input2.shape[-1:]
    if weight.ndim != 3 or weight.shape[1:] != sizes or input1.shape[:-1] != input2.shape[:-1]:
        shapes = [list(x.shape) for x in (input1, input2, weight)]
        raise ShapeError(f"bilinear expects [..., a], [..., b] and [out, a, b], but got {shapes}")
    return linear(
        (input1.unsqueeze(-1) * input2.unsqueeze(-2)).flatten(-2), weight.flatten(1), bias
    )
