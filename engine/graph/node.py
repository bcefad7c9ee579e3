"""Graph nodes, and the constructors of sources and elementwise operations.

A node's value never changes. Constructors here neither broadcast nor promote: operands have one
shape, dtype and device, and a Python number takes those of the other operands.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, Final

from engine.base.dtypes import DType, Scalar, bool_, int64, represent
from engine.base.errors import DeviceError, ShapeError
from engine.base.opcodes import APPROXIMATE, COMPARISONS, IDENTITIES, Op
from engine.base.placement import is_group
from engine.graph.arguments import Copy

Shape = tuple[int, ...]
_serials, _SERIAL = itertools.count(), attrgetter("serial")
_UNTRACKED = frozenset({Op.DETACH, Op.BITCAST})


class _GradMode(threading.local):
    enabled = True


class _Origin(threading.local):
    name: str | int = ""  # of the module at work, which profiles show beside its kernels


grad_mode, current_origin = _GradMode(), _Origin()


@contextlib.contextmanager
def label(name: str | int) -> Iterator[None]:
    """Profiles and traces show `name` beside the kernels of what is computed in the block."""
    outer, current_origin.name = current_origin.name, name
    try:
        yield
    finally:
        current_origin.name = outer


@contextlib.contextmanager
def tracking(enabled: bool) -> Iterator[None]:
    """Whether the nodes made in the block can have gradients."""
    outer, grad_mode.enabled = grad_mode.enabled, enabled
    try:
        yield
    finally:
        grad_mode.enabled = outer


class Node:
    """One value of a tensor program. Serials grow with time, so they sort any graph."""

    __slots__ = (
        *("op", "sources", "arg", "shape", "dtype", "device", "serial", "depth"),
        *("requires_grad", "buffer", "holder", "hook", "origin", "__weakref__"),
    )

    def __init__(
        self,
        op: Op,
        sources: tuple[Node, ...],
        arg: Any,
        shape: Shape,
        dtype: DType,
        device: str,
        origin: str | int | None = None,
    ) -> None:
        """`origin` is a module's label, or in the passes a line of the flat graph."""
        self.op, self.sources, self.arg = op, sources, arg
        self.shape: Final = shape
        self.dtype: Final = dtype
        self.device: Final = device
        self.serial: Final = next(_serials)
        self.origin: Final = current_origin.name if origin is None else origin
        depth, tracked = 0, False
        for source in sources:
            tracked = tracked or source.requires_grad
            if source.depth >= depth:
                depth = source.depth + 1
        self.depth: int = depth  # the longest chain of uncomputed nodes that ends here
        self.requires_grad: bool = (
            tracked and dtype.kind == "float" and grad_mode.enabled and op not in _UNTRACKED
        )
        self.buffer: Any = None  # the value, once it is computed
        self.holder: Any = None  # a weak reference to the last tensor that pointed here
        self.hook: Any = None  # from its whole gradient to the one that flows on

    def __repr__(self) -> str:
        return f"<{self.op} {self.serial} {self.dtype.name}{list(self.shape)}>"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def derive(self, op: Op, arg: Any, shape: Sequence[int], *others: Node) -> Node:
        """A node of this one's dtype and device, with this one as its first source."""
        return Node(op, (self, *others), arg, tuple(shape), self.dtype, self.device)

    def over(self, sources: Sequence[Node]) -> Node:
        """The same operation on other sources."""
        return Node(
            self.op, (*sources,), self.arg, self.shape, self.dtype, self.device, self.origin
        )

    def full_like(self, value: Scalar) -> Node:
        return const(value, self.shape, self.dtype, self.device)

    def cast(self, dtype: DType) -> Node:
        if dtype is self.dtype:
            return self
        if self.op is Op.CONST and (dtype.is_floating_point or math.isfinite(self.arg)):
            return const(self.arg, self.shape, dtype, self.device)
        return Node(Op.CAST, (self,), None, self.shape, dtype, self.device)

    def bitcast(self, dtype: DType) -> Node:
        if dtype is self.dtype:
            return self
        if dtype.itemsize != self.dtype.itemsize or bool_ in (dtype, self.dtype):
            raise ShapeError(f"cannot view {self.dtype} as {dtype}; use numbers of equal width")
        return Node(Op.BITCAST, (self,), None, self.shape, dtype, self.device)

    def copy(self, why: Copy = Copy()) -> Node:  # noqa: B008 (a tuple)
        return self.derive(Op.DENSE, why, self.shape)

    def settle(self, buffer: Any) -> None:
        """Take the computed value for the work. Sources stay only for a gradient to flow through.

        This is for the front end alone: the passes get nodes of their own.
        """
        self.buffer, self.depth = buffer, 0
        if self.op is Op.LEAF or (self.op is Op.DETACH and self.requires_grad):
            self.sources = ()
        elif not self.requires_grad:
            self.op, self.sources, self.arg = Op.BUFFER, (), None

    def detach(self) -> Node:
        return self.derive(Op.DETACH, None, self.shape) if self.requires_grad else self

    def __neg__(self) -> Node:
        return apply(Op.NEG, self)

    def __invert__(self) -> Node:
        return apply(Op.XOR, self, -1)

    def __add__(self, other: Operand) -> Node:
        return apply(Op.ADD, self, other)

    def __sub__(self, other: Operand) -> Node:
        return apply(Op.SUB, self, other)

    def __rsub__(self, other: Scalar) -> Node:
        return apply(Op.SUB, other, self)

    def __mul__(self, other: Operand) -> Node:
        return apply(Op.MUL, self, other)

    def __truediv__(self, other: Operand) -> Node:
        return apply(Op.DIV, self, other)

    def __rtruediv__(self, other: Scalar) -> Node:
        return apply(Op.DIV, other, self)

    def __and__(self, other: Operand) -> Node:
        return apply(Op.AND, self, other)

    def __or__(self, other: Operand) -> Node:
        return apply(Op.OR, self, other)

    def __xor__(self, other: Operand) -> Node:
        return apply(Op.XOR, self, other)

    def __lshift__(self, other: Operand) -> Node:
        return apply(Op.SHL, self, other)

    def __rshift__(self, other: Operand) -> Node:
        return apply(Op.SHR, self, other)

    def __lt__(self, other: Operand) -> Node:
        return apply(Op.LT, self, other)

    def __le__(self, other: Operand) -> Node:
        return apply(Op.LE, self, other)

    def __gt__(self, other: Operand) -> Node:
        return apply(Op.LT, other, self)

    def __ge__(self, other: Operand) -> Node:
        return apply(Op.LE, other, self)

    def eq(self, other: Operand) -> Node:
        return apply(Op.EQ, self, other)

    def ne(self, other: Operand) -> Node:
        return apply(Op.NE, self, other)

    __radd__, __rmul__ = __add__, __mul__


Operand = Node | Scalar


def const(value: Scalar, shape: Sequence[int], dtype: DType, device: str) -> Node:
    return Node(Op.CONST, (), represent(value, dtype), tuple(shape), dtype, device)


def iota(shape: Sequence[int], dim: int, device: str, dtype: DType = int64) -> Node:
    """Each element's own index along `dim`, as int32 or int64."""
    return Node(Op.IOTA, (), dim, tuple(shape), dtype, device)


def buffer_node(buffer: Any, shape: Shape, dtype: DType, device: str) -> Node:
    node = Node(Op.BUFFER, (), None, shape, dtype, device)
    node.buffer = buffer
    return node


def placeholder(shape: Shape, dtype: DType, device: str, requires_grad: bool = False) -> Node:
    """An input whose value each call brings."""
    node = Node(Op.INPUT, (), None, shape, dtype, device)
    node.requires_grad = requires_grad
    return node


def is_at_hand(node: Node) -> bool:
    """Whether a plan takes it as an input."""
    return node.buffer is not None or node.op in (Op.INPUT, Op.TRANSFER)


def needs(node: Node) -> Sequence[Node]:
    """The sources from which its value has yet to be computed."""
    if node.buffer is not None:
        return ()
    return node.sources[:1] if node.op in IDENTITIES else node.sources


def same_device(*nodes: Node) -> None:
    for node in nodes[1:]:
        if node.device != nodes[0].device:
            sharded = is_group(node.device) or is_group(nodes[0].device)
            raise DeviceError(
                f"expected tensors on one device, but got {nodes[0].device} and {node.device}; "
                + ("shard both over the same devices" if sharded else "move one with .to(device)")
            )


def _alike(operands: Sequence[Operand]) -> tuple[Node, ...]:
    """Most nodes come through here, so it is written for speed."""
    for model in operands:
        if isinstance(model, Node):
            break
    assert isinstance(model, Node)
    shape, dtype, device, nodes = model.shape, model.dtype, model.device, []
    for x in operands:
        if not isinstance(x, Node):
            x = Node(Op.CONST, (), represent(x, dtype), shape, dtype, device)
        elif x.shape != shape or x.dtype is not dtype or x.device != device:
            same_device(model, x)
            raise ShapeError(f"elementwise operands differ: {model} and {x}")
        nodes.append(x)
    return tuple(nodes)


def apply(op: Op, *operands: Operand) -> Node:
    """An elementwise operation. On 16-bit floats it computes in float32 and rounds once."""
    nodes = _alike(operands)
    dtype = bool_ if op in COMPARISONS else nodes[0].dtype
    return Node(op, nodes, None, nodes[0].shape, dtype, nodes[0].device)


def approximately(op: Op, *operands: Operand) -> Node:
    """EXP, DIV or ERF, for formulas that can spare its last digits."""
    nodes = _alike(operands)
    return Node(op, nodes, APPROXIMATE, nodes[0].shape, nodes[0].dtype, nodes[0].device)


def where(condition: Node, then: Operand, otherwise: Operand) -> Node:
    """At least one of the two branches is a node."""
    first, second = _alike((then, otherwise))
    same_device(condition, first)
    if condition.dtype is not bool_ or condition.shape != first.shape:
        raise ShapeError(f"the condition {condition} does not fit the branches {first}")
    return Node(Op.WHERE, (condition, first, second), None, first.shape, first.dtype, first.device)


def ancestors(
    roots: Iterable[Node], sources: Callable[[Node], Iterable[Node]] = lambda node: node.sources
) -> list[Node]:
    """The roots and all that they reach through `sources`, oldest first."""
    seen = set(roots)
    pending = list(seen)
    while pending:
        for source in sources(pending.pop()):
            if source not in seen:
                seen.add(source)
                pending.append(source)
    return sorted(seen, key=_SERIAL)
