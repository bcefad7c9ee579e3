"""Running nodes of PyTorch's graph on the engine, each checked against what PyTorch gave."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

import engine
from engine import Tensor
from engine.frontend.modes import modes
from engine.utils.checkpoint import checkpoint
from zoo_torch.operations import MODES, Unsupported, dtype_of, function_of, translated

_CHECKPOINT = torch.ops.higher_order.tag_activation_checkpoint
_AUTOCAST = {x: dtype_of(x) for x in (torch.float32, torch.bfloat16, torch.float16)}


class Modes(NamedTuple):
    gradients: bool
    autocast: torch.dtype | None
    tf32: bool = False


class Interpreter(NamedTuple):
    """A function from the values of `inputs` to those of `outputs`."""

    nodes: Sequence[Node]
    inputs: Sequence[Node]
    outputs: Sequence[Node]
    modes: Mapping[Node, Modes]
    home: torch.device  # of PyTorch's tensors
    device: str  # the engine's

    def __call__(self, *arguments: Any) -> list[Any]:
        values = dict(zip(self.inputs, arguments, strict=True))
        with engine.device(self.device):
            for node in self.nodes:
                gradients, narrow, tf32 = self.modes[node]
                autocast = engine.autocast(self.device, narrow and dtype_of(narrow), bool(narrow))
                with engine.set_grad_enabled(gradients), autocast, _precision(tf32):
                    values[node] = self._value(node, values)
        return [values[node] for node in self.outputs]

    def _value(self, node: Node, values: dict[Node, Any]) -> Any:
        try:
            args, kwargs = translated(node, values, self.home, self.device)
            if node.target is _CHECKPOINT:
                return checkpoint(self._whole_graph, *args)
            result = function_of(node)(*args, **kwargs)
            wanted: Any = node.meta.get("example_value")
            if dtype := _other_precision(result, wanted):
                args, kwargs = map_aggregate((args, kwargs), lambda x: _cast(x, dtype))
                with engine.autocast(self.device, enabled=False):
                    result = function_of(node)(*args, **kwargs)
            same = (x for x in node.all_input_nodes if values[x] is result)
            if isinstance(result, Tensor) and any(device_of(x) != device_of(node) for x in same):
                result = result.clone()  # as a move makes a copy
            self._check(node, result, wanted)
        except Unsupported as error:
            raise Unsupported(node, str(error)) from None
        except (engine.EngineError, TypeError, AttributeError, ValueError) as error:
            raise Unsupported(node, str(error)) from None  # If it is the model's, PyTorch says so.
        return result

    def _whole_graph(self, module: GraphModule, *arguments: Any) -> Any:
        *nodes, output = module.graph.nodes
        values = dict(zip((x for x in nodes if x.op == "placeholder"), arguments, strict=True))
        for node in nodes[len(values) :]:
            if not node.op.startswith("call") or node.target in MODES:
                raise Unsupported(node, f"it holds {node.name}")
            values[node] = self._value(node, values)
        return map_arg(output.args[0], values.__getitem__)

    def _is_made_on_the_side(self, node: Node) -> bool:
        """Models work out masks and positions on the CPU. What lives there is not fetched."""
        given = (x.meta.get("example_value") for x in node.all_input_nodes if x in self.inputs)
        fetches = any(isinstance(x, torch.Tensor) and x.ndim and x.is_cpu for x in given)
        if (place := device_of(node)) is None:  # it has several results
            return not fetches and node not in self.outputs
        return place.type == "cpu" and not fetches

    def _check(self, node: Node, result: Any, wanted: Any) -> None:
        if isinstance(wanted, tuple | list) and isinstance(result, tuple | list):
            for pair in zip(result, wanted, strict=True):
                self._check(node, *pair)
        elif isinstance(wanted, torch.Tensor):
            if wanted.device != self.home and not self._is_made_on_the_side(node):
                raise Unsupported(node, f"it is on {wanted.device}, and the graph on {self.home}")
            if not isinstance(result, Tensor) or result.dtype is not dtype_of(wanted.dtype):
                raise Unsupported(node, f"the engine's result is not {wanted.dtype}")
            sizes = zip(result.shape, wanted.shape, strict=True)
            if any(type(theirs) is int and ours != theirs for ours, theirs in sizes):
                raise Unsupported(node, f"the engine's result has the shape {list(result.shape)}")


@contextlib.contextmanager
def _precision(tf32: bool) -> Iterator[None]:
    modes.matmul_precision = "high" if tf32 else "highest"  # for this thread alone
    try:
        yield
    finally:
        del modes.matmul_precision


def device_of(node: Node) -> torch.device | None:
    value = node.meta.get("example_value")
    return value.device if isinstance(value, torch.Tensor) else None


def _other_precision(result: Any, wanted: Any) -> engine.dtype | None:
    """PyTorch's dtype, where its autocast, which differs between devices, is not the engine's."""
    if not (modes.autocast and isinstance(result, Tensor) and isinstance(wanted, torch.Tensor)):
        return None
    theirs = _AUTOCAST.get(wanted.dtype)
    return theirs if theirs is not result.dtype and result.dtype in _AUTOCAST.values() else None


def _cast(x: Any, dtype: engine.dtype) -> Any:
    return x.to(dtype) if isinstance(x, Tensor) and x.dtype in _AUTOCAST.values() else x
