"""A run of nodes as a function of PyTorch's tensors, with a trace for each kind of arguments."""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

import engine
from engine.frontend import tree, views
from engine.frontend.cell import Cell
from engine.frontend.ops import indexing, shape
from engine.frontend.tracer import Alias, Tracer
from engine.graph.movement import inverse
from engine.graph.node import Node, placeholder
from engine.passes.plans import uncollected
from engine.targets import registry
from zoo_torch.interpreter import Interpreter
from zoo_torch.kernels import Kernels
from zoo_torch.memory import Order, in_order, memory_for, order_of
from zoo_torch.operations import Unsupported, dtype_of, has_dtype, torch_dtype

_MAX_TRACES = 512
_STEPS: dict[type, Any] = {
    views.Step: lambda x, step: x.view_as(x),
    views.Detach: lambda x, step: x.detach(),
    views.Reshape: lambda x, step: x.reshape(step.shape),
    shape.Regroup: lambda x, step: x.reshape(step.shape),
    views.Permute: lambda x, step: x.permute(step.order),
    views.Slice: lambda x, step: x[
        (slice(None),) * step.dim
        + (slice(step.start, step.start + step.length * step.step, step.step),)
    ],
    views.Expand: lambda x, step: x.expand(step.shape),
    views.Unfold: lambda x, step: x.unfold(step.dim, step.size, step.step).movedim(
        -1, step.dim + 1
    ),
    indexing.Pick: lambda x, step: x.select(step.dim, int(step.index)),
    shape.Reinterpret: lambda x, step: x.view(torch_dtype(step.dtype)),
    shape.Diagonal: lambda x, step: x.diagonal(step.offset, -2, -1),
}


class Segment:
    def __init__(self, function: Interpreter, steady: Collection[Any]) -> None:
        """The `steady` inputs are tensors whose sizes and strides Dynamo's guards hold fixed."""
        self._function = function
        self._steady = [n for n, node in enumerate(function.inputs) if node in steady]
        self._varying = [n for n, node in enumerate(function.inputs) if node not in steady]
        self._traces: OrderedDict[object, _Trace] = OrderedDict()  # latest use last

    def __call__(self, arguments: list[Any]) -> list[Any]:
        given = [arguments[n] for n in self._steady]
        places: dict[int, int] = {}
        key = tuple(_described(arguments[n], given, places) for n in self._varying)
        trace = self._traces.pop(key, None) or _Trace(self._function, arguments, given)
        self._traces[key] = trace
        if len(self._traces) > _MAX_TRACES:
            self._traces.popitem(last=False)
        return trace(given)


def _described(x: Any, tensors: list[torch.Tensor], places: dict[int, int]) -> object:
    """A tensor that is new to `places` joins the `tensors`."""
    if isinstance(x, torch.Tensor):
        if (place := places.setdefault(id(x), len(tensors))) == len(tensors):
            tensors.append(x)
        return place, x.shape, x.stride(), x.dtype, x.requires_grad
    if isinstance(x, tuple | list):
        return type(x), *(_described(part, tensors, places) for part in x)
    return type(x), repr(x)


class _Trace:
    """The engine sees each tensor with its dimensions in the order of its strides."""

    def __init__(
        self, function: Interpreter, arguments: list[Any], tensors: Sequence[torch.Tensor]
    ) -> None:
        self._first = function.nodes[0]
        if not all(map(_is_plain, tensors)):
            raise Unsupported(self._first, "the engine has no such tensors")
        orders = [None if x.is_contiguous() else order_of(x.stride()) for x in tensors]

        def call(stand_ins: list[Any]) -> list[Any]:
            own = {
                id(tensor): x if order is None else x.permute(inverse(order))
                for tensor, x, order in zip(tensors, stand_ins, orders, strict=True)
            }
            results = function(*pytree.tree_map(lambda x: own.get(id(x), x), arguments))
            return pytree.tree_map(_plain, results, is_leaf=lambda x: isinstance(x, engine.Size))

        with engine.enable_grad(), uncollected():
            given = [
                _stand_in(*pair, function.device) for pair in zip(tensors, orders, strict=True)
            ]
            self._recording = recording = Tracer(draws=False).record(call, given)
        memory = memory_for(registry.get(function.device), function.home)
        self._kernels = Kernels(recording, tensors, orders, memory)
        self._orders = [*orders, *[None] * len(recording.fresh)]

    def __call__(self, tensors: list[torch.Tensor]) -> list[Any]:
        recording, written, count = self._recording, self._kernels.written, len(tensors)
        if written:
            blocks = [x.untyped_storage().data_ptr() for x in tensors]
            users = Counter(blocks)
            if any(users[blocks[place]] > 1 and blocks[place] for place in written):
                raise Unsupported(self._first, "it writes a tensor that shares memory with another")
        with torch.enable_grad():  # The trace has each node's own mode.
            outputs = self._kernels(tensors)
            _write([tensors[place] for place in written], outputs)
            tensors = [*tensors, *outputs[len(written) :]]
            indices = {node: tensors[count + n] for node, n in recording.indices.items()}
            leaves = [
                self._found(x, tensors, indices) if isinstance(x, Alias) else x
                for x in recording.results
            ]
        results: list[Any] = tree.unflatten(recording.structure, iter(leaves))
        return results

    def _found(
        self, alias: Alias, tensors: Sequence[torch.Tensor], indices: dict[Node, torch.Tensor]
    ) -> torch.Tensor:
        place = alias.place.base
        assert isinstance(place, int)
        tensor = in_order(tensors[place], self._orders[place])
        for step in alias.path or ():
            tensor = _STEPS[type(step)](tensor, step.with_index(indices.__getitem__))
        return tensor


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether its values lie at its address, in a dtype of the engine's."""
    is_wrapper = torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
    is_odd = tensor.is_nested or tensor.is_meta or tensor.is_neg() or is_wrapper
    return tensor.layout is torch.strided and has_dtype(tensor.dtype) and not is_odd


def _stand_in(tensor: torch.Tensor, order: Order, device: str) -> Cell:
    ordered = in_order(tensor.detach(), order)
    node = placeholder(tuple(ordered.shape), dtype_of(tensor.dtype), device, tensor.requires_grad)
    cell = engine.Tensor._of(node)
    cell._strides = None if ordered.is_contiguous() else ordered.stride()  # it has gaps
    return cell


def _write(targets: Sequence[torch.Tensor], values: Sequence[torch.Tensor]) -> None:
    """Untracked writes of one dtype share a launch."""
    untracked: defaultdict[torch.dtype, list[Any]] = defaultdict(list)
    for target, value in zip(targets, values, strict=False):
        if value.requires_grad and not _is_of_leaf(target):
            target.copy_(value)
        else:
            untracked[target.dtype].append((target, value))
    with torch.no_grad():
        for pairs in untracked.values():
            torch._foreach_copy_(*zip(*pairs, strict=True))


def _is_of_leaf(tensor: torch.Tensor) -> bool:
    """PyTorch has then made sure that every write to it is an untracked one."""
    whole = tensor if tensor._base is None else tensor._base
    return any(x.is_leaf and x.requires_grad for x in (tensor, whole))


def _plain(x: Any) -> Any:
    return torch.Size(x) if isinstance(x, engine.Size) else x
