"""A run of nodes as a function of PyTorch's tensors, with a trace for each kind of arguments."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch.utils import _pytree as pytree

import engine
from engine.frontend import tree, views
from engine.frontend.cell import Cell
from engine.frontend.ops import indexing, shape
from engine.frontend.tracer import Alias, Tracer
from engine.graph.movement import inverse
from engine.graph.node import Node, placeholder
from engine.targets import registry
from zoo_torch.interpreter import Interpreter
from zoo_torch.kernels import Kernels
from zoo_torch.memory import Copied, Shared, order_of
from zoo_torch.operations import Unsupported, dtype_of, torch_dtype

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
    def __init__(self, function: Interpreter) -> None:
        self._function = function
        self._traces: OrderedDict[object, _Trace] = OrderedDict()  # latest use last

    def __call__(self, arguments: list[Any]) -> list[Any]:
        tensors: dict[int, tuple[int, torch.Tensor]] = {}

        def described(x: Any) -> object:
            if isinstance(x, torch.Tensor):
                place, _ = tensors.setdefault(id(x), (len(tensors), x))
                return place, x.shape, x.stride(), x.dtype, x.requires_grad
            return type(x), *(map(described, x) if isinstance(x, tuple | list) else [repr(x)])

        key = tuple(map(described, arguments))
        given = [tensor for _, tensor in tensors.values()]
        trace = self._traces.pop(key, None) or _Trace(self._function, arguments, given)
        self._traces[key] = trace
        if len(self._traces) > _MAX_TRACES:
            self._traces.popitem(last=False)
        return trace(given)


class _Trace:
    """The engine sees each tensor with its dimensions in the order of its strides."""

    def __init__(
        self, function: Interpreter, arguments: list[Any], tensors: Sequence[torch.Tensor]
    ) -> None:
        self._first = function.nodes[0]
        self._orders = [None if x.is_contiguous() else order_of(x.stride()) for x in tensors]

        def call(stand_ins: list[Any]) -> list[Any]:
            own = {
                id(tensor): x if order is None else x.permute(inverse(order))
                for tensor, x, order in zip(tensors, stand_ins, self._orders, strict=True)
            }
            results = function(*pytree.tree_map(lambda x: own.get(id(x), x), arguments))
            return pytree.tree_map(_plain, results, is_leaf=lambda x: isinstance(x, engine.Size))

        with engine.enable_grad():
            given = [self._described(x, function.device) for x in self._in_order(tensors)]
            self._recording = recording = Tracer(draws=False).record(call, given)
        self._written = [cast(int, place.base) for place, _ in recording.writes]
        self._fresh_orders = [strides and order_of(strides) for _, strides in recording.fresh]
        device = registry.get(function.device)
        kind = Shared if function.device == str(function.home) else Copied
        self._kernels = Kernels(recording, self._fresh_orders, kind(device, function.home))

    def _described(self, tensor: torch.Tensor, device: str) -> Cell:
        if tensor.layout is not torch.strided or tensor.is_complex() or tensor.is_quantized:
            raise Unsupported(self._first, "the engine has no such tensors")
        node = placeholder(
            tuple(tensor.shape), dtype_of(tensor.dtype), device, tensor.requires_grad
        )
        described = engine.Tensor._of(node)
        described._strides = None if tensor.is_contiguous() else tensor.stride()  # it has gaps
        return described

    def _in_order(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        pairs = zip(tensors, self._orders, strict=True)
        return [x if order is None else x.permute(order) for x, order in pairs]

    def __call__(self, given: Sequence[torch.Tensor]) -> list[Any]:
        recording = self._recording
        with torch.enable_grad():  # The trace has each node's own mode.
            tensors = self._in_order(given)
            inputs = self._spared(tensors) if self._written else tensors
            outputs = self._kernels(inputs)
            for place, new in zip(self._written, outputs, strict=False):
                if new.requires_grad and not _is_of_leaf(tensors[place]):
                    tensors[place].copy_(new)
                else:
                    tensors[place].detach().copy_(new.detach())
            fresh = zip(outputs[len(self._written) :], self._fresh_orders, strict=True)
            tensors += (x.permute(inverse(order)) if order else x for x, order in fresh)
            indices = {node: tensors[len(given) + n] for node, n in recording.indices.items()}
            leaves = [
                _found(x, tensors, indices) if isinstance(x, Alias) else x
                for x in recording.results
            ]
        results: list[Any] = tree.unflatten(recording.structure, iter(leaves))
        return results

    def _spared(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """With copies of those that are written, as the backward pass may read their old values."""
        blocks = [x.untyped_storage().data_ptr() for x in tensors]
        if any(blocks.count(blocks[place]) > 1 for place in self._written):
            raise Unsupported(self._first, "it writes a tensor that shares memory with another")
        return [x.clone() if n in self._written else x for n, x in enumerate(tensors)]


def _is_of_leaf(tensor: torch.Tensor) -> bool:
    """PyTorch has then made sure that every write to it is an untracked one."""
    whole = tensor if tensor._base is None else tensor._base
    return any(x.is_leaf and x.requires_grad for x in (tensor, whole))


def _plain(x: Any) -> Any:
    return torch.Size(x) if isinstance(x, engine.Size) else x


def _found(
    alias: Alias, tensors: Sequence[torch.Tensor], indices: dict[Node, torch.Tensor]
) -> torch.Tensor:
    assert isinstance(alias.place.base, int)
    tensor = tensors[alias.place.base]
    for step in alias.path or ():
        tensor = _STEPS[type(step)](tensor, step.with_index(indices.__getitem__))
    return tensor
