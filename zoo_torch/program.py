"""A graph of PyTorch's as runs of nodes for the engine, with any that it lacks between them."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

import engine
from zoo_torch.interpreter import Interpreter, Modes, device_of
from zoo_torch.operations import MODES, Unsupported, name_of
from zoo_torch.segment import Segment

log = logging.getLogger("zoo_torch")
_reported: set[str] = set()


def left_to_pytorch() -> list[str]:
    """The names of the operations that this process has run in PyTorch."""
    return sorted(_reported)


def _report(name: str, why: str) -> None:
    if name not in _reported:
        _reported.add(name)
        log.warning("%s runs in PyTorch: %s", name, why)


def _is_number(node: Node) -> bool:
    """Dynamo gives a float that varies as a tensor, which the graph only reads."""
    if node.target != "item" or (source := node.all_input_nodes[0]).op != "placeholder":
        return False
    return all(user.target == "item" for user in source.users)


def _is_static(placeholder: Node) -> bool:
    x = placeholder.meta.get("example_value")
    is_dense = isinstance(x, torch.Tensor) and x.layout is torch.strided
    return is_dense and all(type(n) is int for n in (*x.shape, *x.stride()))


class _Run(NamedTuple):
    segment: Segment
    inputs: list[Node]
    outputs: list[Node]


class Program:
    def __init__(self, module: GraphModule, examples: Sequence[Any], device: str | None) -> None:
        self._module, nodes = module, list(module.graph.nodes)
        self._placeholders = [node for node in nodes if node.op == "placeholder"]
        self._constants = {
            node: torch.fx.graph_module._get_attr(module, node.target)
            for node in nodes
            if node.op == "get_attr"
        }
        calls = [node for node in nodes if node.op.startswith("call")]
        self._switches = [node for node in calls if node.target in MODES]
        self._numbers = list(filter(_is_number, calls))
        self._calls = [x for x in calls if x.target not in MODES and not _is_number(x)]
        self._output = nodes[-1]
        places = filter(None, map(device_of, nodes))
        self._home = max(places, key=lambda x: x.type != "cpu", default=torch.device("cpu"))
        self._device = str(engine.empty(0, device=device or str(self._home)).device)
        self._modes: dict[Node, Modes] = {}
        self._lacking: set[Node] = set()
        # A run ends at each, so that its whole gradient passes through PyTorch's autograd.
        self._hooked = {x.args[0] for x in calls if name_of(x).endswith("register_hook")}
        self._runs: dict[int, tuple[_Run, int]] = {}  # by their first call, with the next one

    def run(self, arguments: Sequence[Any]) -> Any:
        values = dict(zip(self._placeholders, arguments, strict=True)) | self._constants
        values |= {node: values[node.args[0]].item() for node in self._numbers}
        if not self._modes:
            self._find_modes()
        position = 0
        while position < len(self._calls):
            node = self._calls[position]
            if is_transformed := torch._C._are_functorch_transforms_active():
                _report("torch.func", "the engine has no vmap, grad or their like")
            if is_transformed or node in self._lacking:
                with self._in_modes(self._modes[node]):
                    values[node] = self._in_pytorch(node, values)
                position += 1
                continue
            (segment, inputs, outputs), end = self._run_from(position)
            try:
                results = segment([values[node] for node in inputs])
            except Unsupported as error:
                _report(name_of(error.node), str(error))
                self._lacking.add(error.node)
                del self._runs[position]
                continue
            for node, result in zip(outputs, results, strict=True):
                place = device_of(node)  # A GPU's graph may give a tensor on the CPU.
                values[node] = result.to(place) if place and place != self._home else result
            position = end
        for node in self._switches:  # Any that the graph does not undo must outlast it.
            values[node] = self._in_pytorch(node, values)
        return map_arg(self._output.args[0], values.__getitem__)

    def _run_from(self, start: int) -> tuple[_Run, int]:
        if start not in self._runs:
            calls = self._calls
            later = range(start + 1, len(calls))
            ends = (n for n in later if calls[n] in self._lacking or calls[n - 1] in self._hooked)
            end = next(ends, None)
            inside = set(nodes := calls[start:end])
            needed = (source for node in nodes for source in node.all_input_nodes)
            inputs = [node for node in dict.fromkeys(needed) if node not in inside]
            outputs = [node for node in nodes if not inside.issuperset(node.users)]
            function = Interpreter(nodes, inputs, outputs, self._modes, self._home, self._device)
            steady = set() if start else set(filter(_is_static, self._placeholders))
            self._runs[start] = _Run(Segment(function, steady), inputs, outputs), start + len(nodes)
        return self._runs[start]

    def _in_pytorch(self, node: Node, values: dict[Node, Any]) -> Any:
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        return getattr(torch.fx.Interpreter(self._module), node.op)(node.target, args, kwargs)

    def _present_modes(self) -> Modes:
        kind = self._home.type
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        return Modes(torch.is_grad_enabled(), autocast)

    def _allows_tf32(self, node: Node) -> bool:
        is_convolution = name_of(node).startswith("conv")
        switch = torch.backends.cudnn.conv if is_convolution else torch.backends.cuda.matmul
        return self._home.type == "cuda" and switch.fp32_precision == "tf32"

    def _find_modes(self) -> None:
        """PyTorch compiles a graph again if the modes around it change."""
        values: dict[Node, Any] = {}
        with self._in_modes(self._present_modes()):
            for node in self._module.graph.nodes:
                self._modes[node] = self._present_modes()._replace(tf32=self._allows_tf32(node))
                if node.op == "call_function" and node.target in MODES:
                    values[node] = self._in_pytorch(node, values)

    @contextlib.contextmanager
    def _in_modes(self, modes: Modes) -> Iterator[None]:
        autocast = torch.autocast(self._home.type, modes.autocast, modes.autocast is not None)
        with torch.set_grad_enabled(modes.gradients), autocast:
            yield
