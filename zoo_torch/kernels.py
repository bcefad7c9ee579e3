"""A trace's forward and backward pass, as one operation of PyTorch's autograd."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from engine.base.opcodes import Op
from engine.frontend.paused import PausedJob
from engine.frontend.tracer import Recording
from engine.graph.gradients import differentiate
from engine.graph.movement import permute
from engine.graph.node import Node, Shape, placeholder, tracking
from engine.runtime.device import Memory
from zoo_torch.memory import Shared
from zoo_torch.operations import torch_dtype

Seeded = tuple[int, ...]  # the outputs that get a gradient


class _Compiled:
    """From the tensors and the seeds, to the results and the gradients."""

    def __init__(self, kernels: Kernels, seeded: Seeded) -> None:
        roots = [kernels.outputs[n] for n in seeded]
        with tracking(False):
            results = [_own(node) for node in kernels.outputs]
            seeds = [placeholder(x.shape, x.dtype, x.device) for x in roots]
            found = differentiate(roots, seeds, [x for x in kernels.inputs if x.requires_grad])
            self.outputs = [*results, *map(_own, found.values())]
        self.job = PausedJob(kernels.memory.device, self.outputs, seeds)
        places = {node: n for n, node in enumerate([*kernels.inputs, *seeds])}
        self.sources = [places.get(node, node) for node in self.job.inputs]
        self.owners = [places[node] for node in found]
        self.dtypes = [torch_dtype(node.dtype) for node in self.outputs]


def _own(node: Node) -> Node:
    return node.derive(Op.RESHAPE, None, node.shape)


class Kernels:
    """From a trace's tensors to the new values of those that it writes, and its fresh results."""

    def __init__(
        self, recording: Recording, orders: Sequence[Shape | None], memory: Shared
    ) -> None:
        self.memory, self.draws = memory, [node.arg for _, node in recording.scalars]
        self.inputs = [read.placeholder for read in recording.reads]
        with tracking(True):
            pairs = zip(recording.fresh, orders, strict=True)
            self.outputs = [node for _, node in recording.writes]
            self.outputs += (permute(x.node, order) if order else x.node for x, order in pairs)
        tracked = [n for n, node in enumerate(self.outputs) if node.requires_grad]
        losses = [n for n in tracked if not self.outputs[n].shape]
        self.seeded: Seeded = tuple(losses or tracked)  # a guess, until a backward pass shows
        self._compiled: dict[Seeded, _Compiled] = {}

    def compiled(self, seeded: Seeded) -> _Compiled:
        if seeded not in self._compiled:
            self._compiled[seeded] = _Compiled(self, seeded)
        return self._compiled[seeded]

    def __call__(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        if not self.outputs:
            return ()
        # PyTorch's generator draws the keys, so that its seed and its saved states hold.
        keys = (
            torch.randint(2**63 - 1, [len(self.draws)], device="cpu").tolist() if self.draws else []
        )
        if not self.seeded:
            return _Pass(self, (), keys).forward(tensors)
        results: Sequence[torch.Tensor] = _Operation.apply(self, keys, *tensors)
        return results


class _Pass:
    """One call. Between its halves it holds the workspace, with what the gradient needs."""

    def __init__(self, kernels: Kernels, seeded: Seeded, keys: list[int]) -> None:
        self.seeded, self._memory, self._count = seeded, kernels.memory, len(kernels.outputs)
        self._compiled = kernels.compiled(seeded)
        for slot, key in zip(kernels.draws, keys, strict=True):
            slot.value = key
        self._call = self._compiled.job.call()
        self._workspace = self._memory.new(self._call.whole.workspace)
        self._outputs: dict[int, Memory] = {}

    @property
    def rereads(self) -> list[int]:
        """The results that the backward pass reads."""
        return [n for n in self._call.halves[1].outputs if n < self._count]

    def _run(self, half: int, tensors: Sequence[torch.Tensor], outputs: Sequence[int]) -> None:
        call, memory, compiled = self._call, self._memory, self._compiled
        for n in (*call.halves[half].outputs, *outputs):
            if n not in self._outputs:
                self._outputs[n] = memory.new(call.whole.outputs[n].nbytes, compiled.dtypes[n])
        sources = ((n, compiled.sources[n]) for n in call.halves[half].inputs)
        inputs = {
            n: memory.of(tensors[x]) if isinstance(x, int) else x.buffer.memory for n, x in sources
        }
        with memory.in_turn():
            call.run(half, inputs, self._outputs, self._workspace)
        call.device.raise_faults()

    def _tensors(self, outputs: Sequence[int]) -> list[torch.Tensor]:
        nodes, dtypes = self._compiled.outputs, self._compiled.dtypes
        return [self._memory.tensor(self._outputs[n], nodes[n].shape, dtypes[n]) for n in outputs]

    def forward(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        self._run(0, tensors, range(self._count))
        results, needed = self._tensors(range(self._count)), set(self.rereads)
        self._outputs = {n: x for n, x in self._outputs.items() if n in needed or n >= self._count}
        return results

    def backward(self, tensors_and_seeds: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
        """The gradients, by the place of their tensor."""
        self._run(1, tensors_and_seeds, outputs := range(self._count, len(self._compiled.outputs)))
        return dict(zip(self._compiled.owners, self._tensors(outputs), strict=True))


class _Operation(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, kernels: Kernels, keys: list[int], *tensors: torch.Tensor) -> Any:
        context.kernels, context.keys, context.count = kernels, keys, len(tensors)
        context.call = call = _Pass(kernels, kernels.seeded, keys)
        results = call.forward(tensors)
        context.set_materialize_grads(False)
        context.save_for_backward(*tensors, *(results[n] for n in call.rereads))
        pairs = zip(results, kernels.outputs, strict=True)
        context.mark_non_differentiable(*(x for x, node in pairs if not node.requires_grad))
        return tuple(results)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor | None) -> Any:
        if torch.is_grad_enabled():  # `once_differentiable` objects only if a seed requires grad
            raise RuntimeError(
                "the zoo back end has no second-order gradients; "
                "for create_graph=True, call the model uncompiled"
            )
        tensors, kernels = context.saved_tensors[: context.count], context.kernels
        seeds = {n: gradient for n, gradient in enumerate(gradients) if gradient is not None}
        call, context.call = context.call, None  # It overwrites what it reads, so it serves once.
        if not seeds:
            return (None,) * (2 + len(tensors))
        if call is None or call.seeded != tuple(seeds):
            kernels.seeded = tuple(seeds)
            (call := _Pass(kernels, kernels.seeded, context.keys)).forward(tensors)
        found = call.backward([*tensors, *seeds.values()])
        return None, None, *map(found.get, range(len(tensors)))
