"""`@engine.kernel`: build a user's function into a kernel, and put that into the graph."""

from __future__ import annotations

import functools
import math
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from engine.base.dtypes import DType, int32
from engine.base.errors import CompileError, EngineError, GradientError
from engine.base.opcodes import Op
from engine.custom.block_machine import Setup, setups
from engine.custom.language import Language, NothingToDo, Ref
from engine.custom.loops import Loops
from engine.frontend.kinds import argument_key
from engine.frontend.observer import Observer
from engine.frontend.snapshot import Snapshot
from engine.frontend.tensor import Tensor
from engine.frontend.tracing import guard
from engine.graph.node import Node, Shape, const, same_device
from engine.graph.primitives import call
from engine.ir.builder import Builder
from engine.ir.target import Target
from engine.kernels.loops.schedule import index_type
from engine.kernels.routine import Prebuilt
from engine.passes.backend import Backend
from engine.passes.binaries import building
from engine.runtime import cache
from engine.targets import registry

_ENGINE = Path(__file__).parents[1]


class _Signature(NamedTuple):
    shape: Shape
    dtype: DType


@dataclass(frozen=True)
class _Built:
    digest: str  # of the source and the launch; with the results, it identifies the kernel
    results: tuple[_Signature, ...]
    routine: Prebuilt | None = field(compare=False, repr=False)  # None if it has nothing to do
    returned: int | tuple[int, ...] = field(compare=False, repr=False)


class CustomKernel:
    """Called like a function of tensors. Other arguments are compiled in, and must be hashable."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._backward: Callable[..., Any] | None = None
        self._built: dict[object, tuple[_Built, Snapshot]] = {}

    def _calls(self) -> list[object]:
        """For `jit`. The kernel's own function has a guard."""
        return [self._backward]

    def gradient(self, backward: Callable[..., Any]) -> Callable[..., Any]:
        """Decorate `backward(gradient, *arguments)`, which returns one for each tensor argument.

        It works on tensors. With several outputs, `gradient` is a tuple.
        """
        self._backward = backward
        return backward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        values = [*args, *kwargs.values()]
        nodes = [value._node for value in values if isinstance(value, Tensor)]
        if not nodes:
            raise CompileError(f"{self._where()}: a kernel needs a tensor, to know its device")
        same_device(*nodes)
        device = nodes[0].device
        target = registry.own(device)[0].target
        described = [_Signature(x._shape, x._dtype) if isinstance(x, Tensor) else x for x in values]
        key = target, tuple(kwargs), argument_key(tuple(described))
        if key not in self._built or not self._built[key][1].holds():
            backend, observer = registry.backend(device), Observer()
            with observer.observing():
                built = self._build(described, list(kwargs), backend, target)
            self._built[key] = built, Snapshot(observer.usage(), [self._function, *described])
        built, outside = self._built[key]
        guard(outside.holds)

        launch = Node(Op.CUSTOM, tuple(node.detach() for node in nodes), built, (), int32, device)
        results = [
            Node(Op.RESULT, (launch,), position, shape, dtype, device)
            if built.routine
            else const(0, shape, dtype, device)
            for position, (shape, dtype) in enumerate(built.results)
        ]

        def arranged(outputs: Sequence[Node]) -> Any:
            if isinstance(built.returned, int):
                return Tensor._of(outputs[built.returned])
            return tuple(Tensor._of(outputs[position]) for position in built.returned)

        def backward(gradients: list[Node | None]) -> list[Node | None]:
            filled = [
                g or result.full_like(0) for g, result in zip(gradients, results, strict=True)
            ]
            saved = iter(nodes)
            given = [Tensor._of(next(saved)) if isinstance(x, _Signature) else x for x in described]
            return self._differentiate(arranged(filled), given, names, nodes)

        names = list(kwargs)
        return arranged(call(self._function.__name__, nodes, results, backward))

    def _differentiate(
        self, gradient: Any, values: list[Any], names: list[str], nodes: Sequence[Node]
    ) -> list[Node | None]:
        name = self._function.__name__
        if self._backward is None:
            raise GradientError(f"the kernel {name} has no gradient; add one with @{name}.gradient")
        found = _call_with(functools.partial(self._backward, gradient), values, names)
        found = list(found) if isinstance(found, tuple | list) else [found]
        wanted = [list(node.shape) for node in nodes]
        shapes = [list(x.shape) if isinstance(x, Tensor) else x for x in found]
        if len(found) != len(nodes) or any(
            shape not in (None, expected) for shape, expected in zip(shapes, wanted, strict=True)
        ):
            raise GradientError(
                f"the gradient of {name} must return a tensor or None for each of the shapes "
                f"{wanted}, but returned {shapes}"
            )
        return [
            None if x is None else x._node.cast(node.dtype)
            for x, node in zip(found, nodes, strict=True)
        ]

    def _build(
        self, arguments: list[Any], names: list[str], backend: Backend, target: Target
    ) -> _Built:
        """The function first runs to show its loops, tiles and outputs, which set the launch."""
        tensors = [x for x in arguments if isinstance(x, _Signature)]
        try:
            loops, first, _ = self._trace(arguments, names, target, tensors, widest=1)
            outputs = [_Signature(ref.shape, ref.dtype) for ref in first._outputs]
            widest, on_threads = loops.widest, target.simt and loops.machine.shapes
            for setup in setups(loops.machine, target) if on_threads else [None]:
                loops, k, returned = self._trace(
                    arguments, names, target, tensors + outputs, widest, setup
                )
                if not setup or loops.k.kernel.shared_bytes <= target.shared_bytes:
                    break
            else:
                raise CompileError(
                    f"the tiles need {loops.k.kernel.shared_bytes:,} bytes of shared memory, but "
                    f"the device has {target.shared_bytes:,}; use smaller ones"
                )
            kernel = loops.k.kernel if loops.started else None
            if source := backend.print(kernel, target) if kernel else "":
                with building(backend, target) as (add, _):
                    add(source)
        except (EngineError, TypeError, AttributeError, ValueError, LookupError) as error:
            raise CompileError(f"{self._where(error)}: {error}") from error
        sizes = (kernel.blocks, kernel.threads, kernel.shared_bytes) if kernel else ()
        name, checks = self._function.__name__, k._fault_record is not None
        routine = Prebuilt(name, tuple(outputs), kernel, checks) if kernel else None
        return _Built(cache.digest(name, source, sizes), tuple(outputs), routine, returned)

    def _trace(
        self,
        arguments: list[Any],
        names: list[str],
        target: Target,
        tensors: Sequence[_Signature],
        widest: int,
        setup: Setup | None = None,
    ) -> tuple[Loops, Language, int | tuple[int, ...]]:
        index = index_type(target, max(math.prod(shape) for shape, _ in tensors))
        narrowest = min(dtype.itemsize for _, dtype in tensors)
        k = Language(loops := Loops(Builder(target, index), narrowest, widest, setup))
        given = [Ref(k, *x, is_output=False) if isinstance(x, _Signature) else x for x in arguments]
        try:
            result = _call_with(functools.partial(self._function, k), given, names)
        except NothingToDo:
            return loops, k, 0 if len(k._outputs) == 1 else tuple(range(len(k._outputs)))
        loops.finish()
        refs = list(result) if isinstance(result, tuple | list) else [result]
        if not refs or not all(isinstance(ref, Ref) and ref._is_output for ref in refs):
            raise CompileError("a kernel returns one or more of the tensors that k.output made")
        if not all(ref._written or 0 in ref.shape for ref in refs):
            raise CompileError("the kernel returns an output that it never writes")
        positions = tuple(k._outputs.index(ref) for ref in refs)
        return loops, k, positions if isinstance(result, tuple | list) else positions[0]

    def _where(self, error: Exception | None = None) -> str:
        """The user's innermost line, or else the function's first."""
        frames = traceback.extract_tb(error.__traceback__) if error else []
        for frame in reversed(frames):
            if (
                not Path(frame.filename).is_relative_to(_ENGINE)
                and "contextlib" not in frame.filename
            ):
                return f"{frame.filename}:{frame.lineno}, at `{frame.line}`"
        code = self._function.__code__
        return f"{code.co_filename}:{code.co_firstlineno}, in {code.co_name}"


def _call_with(function: Callable[..., Any], values: Sequence[Any], names: Sequence[str]) -> Any:
    """The last values go by name."""
    split = len(values) - len(names)
    return function(*values[:split], **dict(zip(names, values[split:], strict=True)))


def kernel(function: Callable[..., Any]) -> CustomKernel:
    """Turn `function(k, *arguments)` into a kernel for every back end. See docs/engine.md."""
    return CustomKernel(function)
