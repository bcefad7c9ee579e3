"""From an operation's arguments to graph nodes and back: promotion, broadcasting, dimensions."""

from __future__ import annotations

import functools
import math
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, ParamSpec, TypeAlias, TypeVar

import numpy as np

from engine.base.dtypes import DType, Scalar, bool_, int64, promote_types, widened
from engine.base.errors import OutOfRangeError, ShapeError
from engine.base.opcodes import Op
from engine.frontend import strides
from engine.frontend.attributes import Size, finfo
from engine.frontend.cell import Cell
from engine.frontend.modes import modes
from engine.frontend.ops import precision
from engine.graph import movement
from engine.graph.node import Node, Shape, apply, const, iota, same_device
from engine.graph.primitives import call, transfer

if TYPE_CHECKING:
    from engine.frontend.tensor import Tensor

P = ParamSpec("P")
R = TypeVar("R")
Operand: TypeAlias = "Tensor | Scalar"
Dims = int | Sequence[int] | None
_CATEGORIES = {"bool": 0, "unsigned": 1, "signed": 1, "float": 2}
_SHAPE = operator.attrgetter("shape")
_OPERANDS = Cell, int, float, np.number, np.bool_


class ValuesAndIndices(NamedTuple):
    values: Tensor
    indices: Tensor


def tensor_type() -> type[Tensor]:
    return Cell._tensor_type


def wrap(node: Node) -> Tensor:
    tensor: Tensor = Cell._tensor_type._of(node)
    return tensor


def wrap_like(node: Node, *operands: Operand) -> Tensor:
    """An elementwise result, whose strides follow its operands' as PyTorch's do."""
    tensor: Tensor = Cell._tensor_type._of(node)
    for operand in operands:
        if isinstance(operand, Cell) and operand._strides is not None:
            layouts = [(x._value.shape, x._torch_strides) for x in operands if isinstance(x, Cell)]
            tensor._strides = strides.elementwise(node.shape, *layouts)
            break
    return tensor


def keeps_channels_last(operation: Callable[P, R]) -> Callable[P, R]:
    """The result has those strides if an operand of its rank has them, as in PyTorch."""

    @functools.wraps(operation)
    def keeping(*args: P.args, **kwargs: P.kwargs) -> R:
        result = operation(*args, **kwargs)
        for given in (*args, *kwargs.values()):
            if isinstance(given, Cell) and strides.is_channels_last(given._shape, given._strides):
                for part in result if isinstance(result, tuple) else [result]:
                    assert isinstance(part, Cell)
                    if part._root is None and len(part._shape) == len(given._shape):
                        part._strides = strides.channels_last(part._shape)
        return result

    return keeping


def unwrap(tensor: Tensor) -> Node:
    if not isinstance(tensor, Cell):
        raise TypeError(f"expected a tensor, but got {type(tensor).__name__}; use engine.tensor")
    return tensor._node


def is_operand(value: object) -> bool:
    return isinstance(value, _OPERANDS)


def number(value: Any) -> Scalar:
    """A Python number from itself, from NumPy's, or by reading a tensor of one element."""
    if type(value) is float or type(value) is int:
        return value
    if isinstance(value, np.number | np.bool_ | Cell._tensor_type):
        value = value.item()
    if not isinstance(value, int | float):
        raise TypeError(f"expected a tensor or a real number, but got {type(value).__name__}")
    return value


def number_dtype(value: Scalar) -> DType:
    if isinstance(value, bool):
        return bool_
    return int64 if isinstance(value, int) else modes.default_dtype


def can_cast(from_: DType, to: DType) -> bool:
    """Whether a result of one dtype may be written in place into the other."""
    return _CATEGORIES[from_.kind] <= _CATEGORIES[to.kind]


def result_type(*operands: Operand) -> DType:
    """Tensors outrank 0-d tensors, and those numbers, unless the lesser is of a higher category."""
    ranked = []
    for x in operands:
        if isinstance(x, Cell):
            ranked.append((0 if x._value.shape else 1, x._value.dtype))
        else:
            ranked.append((2, number_dtype(number(x))))
    return _promoted(*ranked)


@functools.lru_cache(1024)
def _promoted(*ranked: tuple[int, DType]) -> DType:
    ranks: list[DType | None] = [None, None, None]
    for rank, dtype in ranked:
        known = ranks[rank]
        ranks[rank] = dtype if known is None else promote_types(known, dtype)
    result, *lesser = (dtype for dtype in ranks if dtype is not None)
    for dtype in lesser:
        if not can_cast(dtype, result):
            result = dtype
    return result


def floating(dtype: DType) -> DType:
    """The dtype of a result that need not be whole."""
    return dtype if dtype.is_floating_point else modes.default_dtype


def wide_range(input: Tensor) -> Tensor:
    """The input of a sum, a power or the like: on a GPU, PyTorch's autocast makes it float32."""
    return wrap(input._node.cast(wide_dtype(input._node))) if _widens(unwrap(input)) else input


def wide_dtype(x: Node) -> DType:
    """Of the result of such an operation, or of a norm."""
    return precision.full_precision(x)[0].dtype if _widens(x) else x.dtype


def _widens(x: Node) -> bool:
    return bool(modes.autocast) and not x.device.startswith("cpu")


def require_floating(name: str, dtype: DType) -> None:
    if not dtype.is_floating_point:
        raise ShapeError(f"{name} needs a floating-point tensor, but got {dtype}; use .float()")


def require_in_range(value: Operand, dtype: DType) -> None:
    """A finite number must not become infinite in a floating-point dtype."""
    if isinstance(value, Cell) or not dtype.is_floating_point:
        return
    if finfo(dtype).max < abs(number(value)) < math.inf:
        raise ShapeError(f"{value} overflows {dtype}; use finfo(dtype).min or .max, or infinity")


def full_under_autocast(input: Tensor) -> Tensor:
    """The input of the few operations that autocast makes float32 on the CPU too."""
    return wrap(precision.full_precision(unwrap(input))[0]) if modes.autocast else input


def broadcast_shapes(*given: Sequence[int] | int) -> Size:
    shapes = [(x,) if isinstance(x, int) else x for x in given]
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            if result[dim] == 1:
                result[dim] = size
            elif size not in (1, result[dim]):
                raise ShapeError(
                    f"shapes {' and '.join(str(list(s)) for s in shapes)} do not broadcast: "
                    f"at dimension {dim}, the sizes {result[dim]} and {size} must be equal or 1"
                )
    return Size(result)


def common_frame(operands: Sequence[Operand]) -> tuple[Shape, str]:
    """The shape and the device on which the operands meet. A 0-d CPU tensor goes anywhere."""
    values = [operand._value for operand in operands if isinstance(operand, Cell)]
    if not values:
        raise TypeError("expected at least one tensor, but got only numbers; use engine.tensor")
    shape, device = values[0].shape, values[0].device
    for value in values:
        if value.shape != shape:
            shape = _common_shape(*map(_SHAPE, values))
        if value.device != device:
            placed = [x for x in values if x.shape or x.device != "cpu"]
            same_device(*placed)
            device = placed[0].device
    return shape, device


@functools.lru_cache(4096)
def _common_shape(*shapes: Shape) -> Shape:
    return tuple(broadcast_shapes(*shapes))


def fitted(operand: Operand, shape: Shape, dtype: DType, device: str) -> Node:
    """The operand converted, moved and broadcast."""
    if not isinstance(operand, Cell):
        return const(number(operand), shape, dtype, device)
    if (x := operand._node).dtype is not dtype or x.device != device:
        x = transfer(x, device).cast(dtype)
    return x if x.shape == shape else movement.expand(x, shape)


def aligned(operands: Sequence[Operand], dtype: DType) -> list[Node]:
    shape, device = common_frame(operands)
    return [fitted(operand, shape, dtype, device) for operand in operands]


def composite(formula: Callable[..., Node], dtype: DType, *operands: Operand) -> Tensor:
    """An elementwise formula with a result of `dtype`. 16-bit floats round once, at the end."""
    return wrap_like(formula(*aligned(operands, widened(dtype))).cast(dtype), *operands)


def primitive(op: Op, dtype: DType, *operands: Operand) -> Tensor:
    """One elementwise operation. It stays in 16 bits where it can, so that its gradient does."""
    if dtype.is_half and not all(isinstance(x, Cell) and x._dtype is dtype for x in operands):
        return wrap_like(apply(op, *aligned(operands, widened(dtype))).cast(dtype), *operands)
    return wrap_like(apply(op, *aligned(operands, dtype)), *operands)


def with_gradient(
    name: str, x: Node, value: Node, rule: Callable[[Node, Node, Node], Node]
) -> Node:
    """`value`, computed from `x`, whose gradient is `rule(gradient, x, result)`."""
    if not x.requires_grad:
        return value

    def backward(gradients: list[Node | None]) -> list[Node | None]:
        gradient, y = gradients[0], reference()
        assert gradient is not None and y is not None
        return [rule(gradient, x, y)]

    (result,) = call(name, [x], [value], backward)
    reference = weakref.ref(result)  # a strong one would leave the graph to the cycle collector
    return result


def positions(like: Node, dim: int, dtype: DType = int64) -> Node:
    """Each element's own index along `dim`."""
    return iota(like.shape, dim, like.device, dtype)


def axis(dim: int, ndim: int) -> int:
    """`dim` counted from zero. A 0-d tensor takes 0 and -1, as if it had one dimension."""
    count = max(ndim, 1)
    if not -count <= (dim := operator.index(dim)) < count:
        raise OutOfRangeError(
            f"dimension {dim} is out of range for {ndim} dimensions; "
            f"expected one from {-count} to {count - 1}"
        )
    return dim % count


def axes(dims: Dims, ndim: int) -> Shape:
    """Distinct dimensions counted from zero. None, or none, means all."""
    given = () if dims is None else integers([dims])
    result = tuple(axis(dim, ndim) for dim in given)
    if len(set(result)) < len(result):
        raise ShapeError(f"the dimensions {list(given)} name one twice; give each once")
    return result if result and ndim else tuple(range(ndim))


def numpy_spellings(operation: Callable[P, R]) -> Callable[P, R]:
    """Let the operation take `axis` for `dim` and `keepdims` for `keepdim`, as PyTorch's does."""

    @functools.wraps(operation)
    def respelled(*args: P.args, **kwargs: P.kwargs) -> R:
        for theirs, ours in (("axis", "dim"), ("keepdims", "keepdim")):
            if theirs in kwargs and ours not in kwargs:
                kwargs[ours] = kwargs.pop(theirs)
        return operation(*args, **kwargs)

    return respelled


def along(tensor: Tensor, dim: int) -> tuple[Node, int]:
    """The tensor's node, with one dimension if it has none, and `dim` counted from zero."""
    x = unwrap(tensor)
    return movement.reshape(x, x.shape or (1,)), axis(dim, x.ndim)


def integers(arguments: Sequence[Any]) -> Shape:
    """Whole numbers given either one by one or as one sequence."""
    if len(arguments) == 1 and isinstance(arguments[0], list | tuple | range):
        arguments = arguments[0]
    return tuple(map(operator.index, arguments))
