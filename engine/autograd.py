"""Gradients: backward passes, the modes that stop recording, and functions with their own rule."""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar, cast

from engine.base.errors import GradientError, ShapeError
from engine.base.opcodes import Op
from engine.frontend.history import distinct
from engine.frontend.modes import modes
from engine.frontend.ops.differentiation import backward, grad
from engine.frontend.tensor import Tensor
from engine.graph.movement import expand, reshape
from engine.graph.node import Node, grad_mode
from engine.graph.primitives import call, reduce

__all__ = [
    "Function",
    "Variable",
    "backward",
    "detect_anomaly",
    "enable_grad",
    "grad",
    "inference_mode",
    "no_grad",
    "set_detect_anomaly",
    "set_grad_enabled",
]

F = TypeVar("F", bound=Callable[..., Any])


def Variable(data: Tensor, requires_grad: bool = False) -> Tensor:
    """What old scripts wrap their tensors in."""
    return data.detach().requires_grad_(requires_grad)


def is_grad_enabled() -> bool:
    return grad_mode.enabled


class _GradMode:
    """Sets this thread's recording of gradients, as a context or as a decorator."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._outer: list[bool] = []

    def __enter__(self) -> None:
        self._outer.append(grad_mode.enabled)
        grad_mode.enabled = self._enabled

    def __exit__(self, *exception: object) -> None:
        grad_mode.enabled = self._outer.pop()

    def __call__(self, function: F) -> F:
        def run(step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            with _GradMode(self._enabled):
                return step(*args, **kwargs)

        def plain(*args: Any, **kwargs: Any) -> Any:
            return run(function, *args, **kwargs)

        def generating(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            """The mode holds while the generator runs, but not while it is suspended."""
            generator = function(*args, **kwargs)
            resume, message = generator.send, None
            while True:
                try:
                    value = run(resume, message)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, message = generator.send, (yield value)
                except BaseException as error:
                    resume, message = generator.throw, error

        wrapper = generating if inspect.isgeneratorfunction(function) else plain
        return cast(F, functools.wraps(function)(wrapper))


class no_grad(_GradMode):
    def __new__(cls, function: Callable[..., Any] | None = None) -> Any:
        """It also decorates without parentheses."""
        return super().__new__(cls) if function is None else cls()(function)

    def __init__(self) -> None:
        super().__init__(False)


class enable_grad(_GradMode):
    def __new__(cls, function: Callable[..., Any] | None = None) -> Any:
        return super().__new__(cls) if function is None else cls()(function)

    def __init__(self) -> None:
        super().__init__(True)


class inference_mode(_GradMode):
    """The same as `no_grad`: its tensors stay usable afterwards."""

    def __new__(cls, mode: Any = True) -> Any:
        return cls()(mode) if callable(mode) else super().__new__(cls)

    def __init__(self, mode: bool = True) -> None:
        super().__init__(not mode)


class set_grad_enabled(_GradMode):
    """Takes effect at once, so it also works as a plain call."""

    def __init__(self, mode: bool) -> None:
        super().__init__(bool(mode))
        self._before, grad_mode.enabled = grad_mode.enabled, self._enabled

    def __enter__(self) -> None:
        grad_mode.enabled = self._before
        super().__enter__()

    def __call__(self, function: F) -> F:
        grad_mode.enabled = self._before
        return super().__call__(function)


def is_anomaly_enabled() -> bool:
    return modes.anomalies


class set_detect_anomaly:
    """Have backward passes raise at a NaN, and name its source. A plain call, or a context."""

    def __init__(self, mode: bool, check_nan: bool = True) -> None:
        self._before, modes.anomalies = modes.anomalies, bool(mode and check_nan)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        modes.anomalies = self._before


@contextlib.contextmanager
def detect_anomaly(check_nan: bool = True) -> Generator[None]:
    with set_detect_anomaly(True, check_nan):
        yield


class FunctionContext:
    """What a function's `forward` leaves for its `backward`.

    Tensors are kept as their values at the end of `forward`, so no later write can disturb them.
    """

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self._to_save: Sequence[Tensor | None] = ()
        self._saved: list[Callable[[], Node | None]] = []
        self._attributes: dict[str, Node] = {}
        self._constant: set[int] = set()  # ids of outputs
        self._materialize = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self._to_save = tensors

    def mark_non_differentiable(self, *outputs: Tensor) -> None:
        self._constant.update(map(id, outputs))

    def set_materialize_grads(self, value: bool) -> None:
        self._materialize = value

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        nodes = (saved() for saved in self._saved)
        return tuple(None if node is None else Tensor._of(node) for node in nodes)

    def __getattr__(self, name: str) -> Any:
        if name not in self.__dict__.get("_attributes", ()):
            raise AttributeError(f"the context has no attribute {name!r}; set it in forward")
        return Tensor._of(self._attributes[name])

    def _seal(self, tracked: dict[int, Node]) -> None:
        """Swap tensors for nodes. `tracked` has the outputs' nodes, which must be held weakly."""

        def keep(tensor: Tensor | None) -> Callable[[], Node | None]:
            value = None if tensor is None else tensor._node
            output = weakref.ref(tracked[id(tensor)]) if id(tensor) in tracked else None
            return lambda: (output and output()) or value

        self._saved, self._to_save = [keep(tensor) for tensor in self._to_save], ()
        for name, value in list(vars(self).items()):
            if isinstance(value, Tensor):
                self._attributes[name] = value._node
                delattr(self, name)


class Function:
    """Subclass it with static `forward` and `backward` methods, and call `apply`."""

    @staticmethod
    def forward(*args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("a Function needs a static method forward(ctx, *inputs)")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        """Where a subclass defines it, `forward` takes no context."""

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise NotImplementedError("a Function needs a static method backward(ctx, *gradients)")

    @classmethod
    def apply(cls, *args: Any) -> Any:
        inputs = [x._node if isinstance(x, Tensor) and x.requires_grad else None for x in args]
        context = FunctionContext(tuple(node is not None for node in inputs))
        with no_grad():
            if cls.setup_context is Function.setup_context:
                returned = cls.forward(context, *args)
            else:
                cls.setup_context(context, args, returned := cls.forward(*args))
        outputs = list(returned) if isinstance(returned, tuple) else [returned]
        places = [place for place, x in enumerate(outputs) if isinstance(x, Tensor)]
        if not (grad_mode.enabled and any(inputs) and places):
            return returned
        zeros = {place: outputs[place]._node.full_like(0) for place in places}
        rule = functools.partial(_backward, cls, context, inputs, zeros, len(outputs))
        nodes = call(
            cls.__name__, list(filter(None, inputs)), [outputs[p]._node for p in places], rule
        )
        tracked = {id(outputs[place]): node for place, node in zip(places, nodes, strict=True)}
        context._seal({key: node for key, node in tracked.items() if key not in map(id, args)})
        for place, node in zip(places, nodes, strict=True):
            constant = id(outputs[place]) in context._constant
            outputs[place] = Tensor._of(node.detach() if constant else node)
        return tuple(outputs) if isinstance(returned, tuple) else outputs[0]


def _backward(
    function: type[Function],
    context: FunctionContext,
    inputs: list[Node | None],
    zeros: dict[int, Node],
    count: int,
    gradients: list[Node | None],
) -> list[Node | None]:
    """Run the user's `backward` on tensors. `zeros` has a node for each output that is a tensor."""
    given: list[Tensor | None] = [None] * count
    for (place, zero), gradient in zip(zeros.items(), gradients, strict=True):
        if gradient is not None or context._materialize:
            given[place] = Tensor._of(distinct(gradient or zero))
    returned = function.backward(context, *given)
    parts = list(returned) if isinstance(returned, tuple) else [returned]
    if len(parts) < len(inputs) or any(part is not None for part in parts[len(inputs) :]):
        raise GradientError(
            f"{function.__name__}.backward returned {len(parts)} gradients for {len(inputs)} "
            "inputs; return one for each, with None for those that have none"
        )
    pairs = zip(parts, inputs, strict=False)
    return [None if part is None else _summed_to(part._node, x) for part, x in pairs if x]


def _summed_to(gradient: Node, x: Node) -> Node:
    """A gradient may come in the shape to which its input was broadcast."""
    try:
        expand(x, gradient.shape)
    except ShapeError:
        raise GradientError(
            f"backward returned shape {list(gradient.shape)} for an input of {list(x.shape)}"
        ) from None
    padded = (1,) * (gradient.ndim - x.ndim) + x.shape
    total = reduce(gradient, Op.ADD, [dim for dim, size in enumerate(padded) if size == 1])
    return reshape(total, x.shape).cast(x.dtype)
