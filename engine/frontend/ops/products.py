"""Matrix products and einsum. Each pair of operands is one contraction, whatever its batching."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from engine.base.dtypes import bool_, int64
from engine.base.errors import ShapeError
from engine.base.opcodes import Op
from engine.frontend.ops import precision, shape
from engine.frontend.ops.operands import (
    axis,
    composite,
    full_under_autocast,
    integers,
    unwrap,
    wrap,
)
from engine.frontend.recorded import recorded
from engine.graph.contraction import contract
from engine.graph.movement import expand, permute, reshape
from engine.graph.node import Node
from engine.graph.primitives import reduce

if TYPE_CHECKING:
    from engine.frontend.tensor import Tensor

Labelled = tuple[Node, list[str]]


def _without(term: Labelled, labels: set[str]) -> Labelled:
    """The term summed over the labels, which it loses."""
    x, own = term
    x = reduce(x, Op.ADD, [dim for dim, label in enumerate(own) if label in labels])
    kept = [dim for dim, label in enumerate(own) if label not in labels]
    return reshape(x, [x.shape[dim] for dim in kept]), [own[dim] for dim in kept]


def _product(left: Labelled, right: Labelled, result: Sequence[str]) -> Node:
    """Sum the products over the labels that `result` lacks. A size of 1 broadcasts."""
    if bool_ in (left[0].dtype, right[0].dtype):
        raise ShapeError("products of bool tensors are not defined; cast them, as with .float()")
    mine, its = (dict(zip(labels, x.shape, strict=True)) for x, labels in (left, right))
    left = _without(left, {k for k, size in mine.items() if size == 1 != its.get(k, 1)})
    right = _without(right, {k for k, size in its.items() if size == 1 != mine.get(k, 1)})
    left = _without(left, set(left[1]) - {*right[1], *result})
    right = _without(right, set(right[1]) - {*left[1], *result})
    sizes = dict(zip(left[1] + right[1], left[0].shape + right[0].shape, strict=True))
    kept = {label: sizes[label] for label in result}
    return contract(*left, *right, kept, precision.allows_tf32(left[0]))


def _operands(*tensors: Tensor) -> Sequence[Node]:
    return precision.lower_precision(*map(unwrap, tensors))


def _batch(count: int) -> list[str]:
    """Labels for leading dimensions, which line up from the right."""
    return [f"batch{place}" for place in reversed(range(count))]


@recorded
def matmul(input: Tensor, other: Tensor) -> Tensor:
    a, b = _operands(input, other)
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise ShapeError(
            f"shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied: the first's last "
            "dimension must have the size of the second's rows"
        )
    rows, columns = ["row"][: a.ndim - 1], ["column"][: b.ndim - 1]
    left = a, [*_batch(a.ndim - 2), *rows, "inner"]
    right = b, [*_batch(b.ndim - 2), "inner", *columns]
    return wrap(_product(left, right, [*_batch(max(a.ndim, b.ndim) - 2), *rows, *columns]))


def _require_ranks(name: str, tensors: Sequence[Tensor], ranks: Sequence[int]) -> None:
    shapes = [list(unwrap(tensor).shape) for tensor in tensors]
    if [len(sizes) for sizes in shapes] != list(ranks):
        raise ShapeError(
            f"{name} takes tensors of {ranks[0]} and {ranks[1]} dimensions, "
            f"but got shapes {shapes[0]} and {shapes[1]}; matmul takes any"
        )


def mm(input: Tensor, mat2: Tensor) -> Tensor:
    _require_ranks("mm", (input, mat2), (2, 2))
    return matmul(input, mat2)


def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    _require_ranks("bmm", (input, mat2), (3, 3))
    if len(input) != len(mat2):
        raise ShapeError(f"bmm needs batches of one size, not {len(input)} and {len(mat2)}")
    return matmul(input, mat2)


def mv(input: Tensor, vec: Tensor) -> Tensor:
    _require_ranks("mv", (input, vec), (2, 1))
    return matmul(input, vec)


def dot(input: Tensor, tensor: Tensor) -> Tensor:
    _require_ranks("dot", (input, tensor), (1, 1))
    return matmul(input, tensor)


def outer(input: Tensor, vec2: Tensor) -> Tensor:
    _require_ranks("outer", (input, vec2), (1, 1))
    return input.unsqueeze(1) * vec2


def inner(input: Tensor, other: Tensor) -> Tensor:
    return tensordot(input, other, ([-1], [-1])) if input.ndim and other.ndim else input * other


def _added(input: Tensor, product: Tensor, beta: float, alpha: float) -> Tensor:
    """With a beta of 0 the input is ignored, its NaNs too."""
    (bias,) = _operands(input)
    if bias.dtype is not product._dtype:
        raise ShapeError(f"expected tensors of one dtype, not {bias.dtype} and {product._dtype}")

    def formula(x: Node, y: Node) -> Node:
        y = y if alpha == 1 else y * alpha
        return y if beta == 0 else y + (x if beta == 1 else x * beta)

    return composite(formula, bias.dtype, wrap(expand(bias, product._shape)), product)


def addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    return _added(input, mm(mat1, mat2), beta, alpha)


def addmv(input: Tensor, mat: Tensor, vec: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return _added(input, mv(mat, vec), beta, alpha)


def baddbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    return _added(input, bmm(batch1, batch2), beta, alpha)


def tensordot(a: Tensor, b: Tensor, dims: int | Sequence[Sequence[int]] = 2) -> Tensor:
    x, y = _operands(a, b)
    mine, its = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    if len(mine) != len(its) or (isinstance(dims, int) and dims < 0):
        raise ShapeError(f"dims is {dims}; give a count, or two lists of one length")
    left, right = [f"a{dim}" for dim in range(x.ndim)], [f"b{dim}" for dim in range(y.ndim)]
    for first, second in zip(integers([mine]), integers([its]), strict=True):
        right[axis(second, y.ndim)] = left[axis(first, x.ndim)]
    result = [label for label in left + right if (label in left) != (label in right)]
    return wrap(_product((x, left), (y, right), result))


def trace(input: Tensor) -> Tensor:
    if input.ndim != 2:
        raise ShapeError(f"trace takes a matrix, but the shape is {list(input._shape)}")
    return shape.diagonal(full_under_autocast(input)).sum()


def kron(input: Tensor, other: Tensor) -> Tensor:
    ndim = max(input.ndim, other.ndim)
    mine, its = ((1,) * (ndim - x.ndim) + x._shape for x in (input, other))
    blocks = input.reshape([n for size in mine for n in (size, 1)])
    blocks = blocks * other.reshape([n for size in its for n in (1, size)])
    return blocks.reshape([m * n for m, n in zip(mine, its, strict=True)])


def _subscripts(text: str, equation: str) -> list[str]:
    if not re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", text):
        raise ShapeError(f"{text!r} in {equation!r} is not letters with at most one ellipsis")
    return re.findall(r"\.\.\.|.", text)


def _spelled_out(subscripts: list[str], batch: int) -> list[str]:
    return [label for s in subscripts for label in (_batch(batch) if s == "..." else [s])]


def _term(x: Tensor, subscripts: list[str]) -> tuple[Tensor, list[str]]:
    """A view with a label for each dimension. A repeated label takes the diagonal."""
    labels = _spelled_out(subscripts, x.ndim - len(subscripts) + 1)
    if len(labels) != x.ndim:
        raise ShapeError(f"the subscripts {''.join(subscripts)!r} do not fit shape {list(x.shape)}")
    while repeated := [label for label in labels if labels.count(label) > 1]:
        first = labels.index(repeated[0])
        second = labels.index(repeated[0], first + 1)
        if x.shape[first] != x.shape[second]:
            raise ShapeError(f"{repeated[0]!r} repeats over different sizes in {list(x.shape)}")
        x = shape.diagonal(x, 0, first, second)
        labels = [k for dim, k in enumerate(labels) if dim not in (first, second)] + repeated[:1]
    return x, labels


def _widened(terms: list[Labelled], result: Sequence[str]) -> list[Labelled]:
    """Integers and bool as int64 if a dimension is summed in one operand alone, as `sum` does."""
    sizes = [dict(zip(labels, x.shape, strict=True)) for x, labels in terms]
    summed = {label for own in sizes for label in own} - set(result)
    if len(terms) > 1:
        summed = {label for label in summed if sum(own.get(label, 1) != 1 for own in sizes) == 1}
    if not summed or any(x.dtype.is_floating_point for x, _ in terms):
        return terms
    return [(x.cast(int64), labels) for x, labels in terms]


def einsum(equation: str, *operands: Any) -> Tensor:
    """Operands are contracted from left to right."""
    tensors = operands[0] if operands and isinstance(operands[0], list | tuple) else operands
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    subscripts = [_subscripts(text, equation) for text in inputs.split(",")]
    if len(subscripts) != len(tensors):
        raise ShapeError(f"{equation!r} names {len(subscripts)} operands, but got {len(tensors)}")
    given = map(wrap, _operands(*tensors)) if len(tensors) > 1 else [shape.viewed(tensors[0])]
    views = [_term(x, own) for x, own in zip(given, subscripts, strict=True)]
    terms = [(view._node, labels) for view, labels in views]
    known = {label for _, labels in terms for label in labels}
    if not arrow:
        output = "..." + "".join(sorted(k for k in known if inputs.count(k) == 1))
    result = _spelled_out(_subscripts(output, equation), sum(len(k) > 1 for k in known))
    if len(set(result)) < len(result) or not known.issuperset(result):
        raise ShapeError(f"each result label of {equation!r} must occur once, and in an operand")
    if len(views) == 1 and len(result) == len(known):  # nothing is summed, so it is an alias
        return shape.permute(views[0][0], [views[0][1].index(label) for label in result])
    current, *rest = _widened(terms, result)
    while rest:
        term, *rest = rest
        needed = {*result, *(label for _, labels in rest for label in labels)}
        kept = [k for k in dict.fromkeys(current[1] + term[1]) if k in needed] if rest else result
        current = _product(current, term, kept), kept
    x, labels = _without(current, set(current[1]) - set(result))
    return wrap(permute(x, [labels.index(label) for label in result]))


def addbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    return _added(input, bmm(batch1, batch2).sum(0, dtype=batch1._dtype), beta, alpha)


def addr(input: Tensor, vec1: Tensor, vec2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return _added(input, outer(vec1, vec2), beta, alpha)


def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    """Without `dim`, it takes the first of size 3."""
    dim = (input._shape.index(3) if 3 in input._shape else -1) if dim is None else dim
    if input.ndim != other.ndim or input.size(dim) != 3 or other.size(dim) != 3:
        shapes = f"{list(input.shape)} and {list(other.shape)}"
        raise ShapeError(f"cross needs a size of 3 at dimension {dim}, but got {shapes}")
    return input.roll(-1, dim) * other.roll(1, dim) - input.roll(1, dim) * other.roll(-1, dim)
