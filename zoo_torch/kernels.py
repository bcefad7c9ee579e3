"""A trace's forward and backward pass, as one operation of PyTorch's autograd."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch

from engine.base.opcodes import Op
from engine.frontend.paused import PausedJob
from engine.frontend.tracer import Recording, Tracer
from engine.graph.gradients import differentiate
from engine.graph.movement import permute
from engine.graph.node import Node, ancestors, placeholder, tracking
from engine.passes.plans import uncollected
from zoo_torch.memory import Block, Layout, Order, Shared, in_order, order_of, without_gaps

Seeded = tuple[int, ...]  # the outputs that get a gradient
Tensors = Sequence[torch.Tensor] | Mapping[int, torch.Tensor]  # by place, each with no gaps


class _Compiled:
    """From the tensors and the seeds, to the results and the gradients."""

    def __init__(self, kernels: Kernels, seeded: Seeded) -> None:
        roots = [kernels.outputs[n] for n in seeded]
        with tracking(False), uncollected():
            results = [_own(node) for node in kernels.outputs]
            seeds = [placeholder(x.shape, x.dtype, x.device) for x in roots]
            found, weights = dict[Node, Node](), [x for x in kernels.inputs if x.requires_grad]
            # A rule may call a jitted function, which must be traced too, and not run.
            Tracer(draws=False).record(
                lambda _: found.update(differentiate(roots, seeds, weights)), []
            )
            outputs = [*results, *map(_own, found.values())]
        self.job = PausedJob(kernels.memory.device, outputs, seeds)
        places = {node: n for n, node in enumerate([*kernels.inputs, *seeds])}
        self.sources = [places.get(node, node) for node in self.job.inputs]
        self.owners = [places[node] for node in found]
        orders = [*kernels.output_orders, *(kernels.orders[n] for n in self.owners)]
        self.layouts = list(map(Layout.of, outputs, orders))


def _own(node: Node) -> Node:
    return node.derive(Op.RESHAPE, None, node.shape)


class Kernels:
    """From a trace's tensors to the new values of those that it writes, and its fresh results."""

    def __init__(
        self,
        recording: Recording,
        tensors: Sequence[torch.Tensor],
        orders: Sequence[Order],
        memory: Shared,
    ) -> None:
        self.memory, self.draws = memory, [node.arg for _, node in recording.scalars]
        self.inputs, self.orders = [read.placeholder for read in recording.reads], orders
        self.written = [cast(int, place.base) for place, _ in recording.writes]
        fresh_orders = [x.strides and order_of(x.strides) for x in recording.fresh]
        self.output_orders = [*(orders[n] for n in self.written), *fresh_orders]
        with tracking(True):
            pairs = zip(recording.fresh, fresh_orders, strict=True)
            self.outputs = [node for _, node in recording.writes]
            self.outputs += (permute(x.node, order) if order else x.node for x, order in pairs)
        tracked = [n for n, node in enumerate(self.outputs) if node.requires_grad]
        losses = [n for n in tracked if not self.outputs[n].shape]
        self.seeded: Seeded = tuple(losses or tracked)  # a guess, until a backward pass shows
        self._compiled: dict[Seeded, _Compiled] = {}
        self._scattered = [
            n
            for n, x in enumerate(tensors)
            if x.device != memory.home or not in_order(x, orders[n]).is_contiguous()
        ]
        needed = set(ancestors(self.outputs[n] for n in tracked))
        # No gradient depends on the other tensors, such as running statistics.
        self.needed = [n for n, node in enumerate(self.inputs) if node in needed]
        self._spared = sorted({*self.written} & {*self.needed})

    def compiled(self, seeded: Seeded) -> _Compiled:
        if seeded not in self._compiled:
            self._compiled[seeded] = _Compiled(self, seeded)
        return self._compiled[seeded]

    def dense(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        tensors = list(tensors)
        for n in self._scattered:
            tensors[n] = without_gaps(tensors[n].to(self.memory.home), self.orders[n])
        return tensors

    def __call__(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        if not self.outputs:
            return ()
        # PyTorch's generator draws the keys, so that its seed and its saved states hold.
        keys = (
            torch.randint(2**63 - 1, [len(self.draws)], device="cpu").tolist() if self.draws else []
        )
        if not self.seeded:
            results = _Pass(self, (), keys).forward(self.dense(tensors))
            self.memory.device.raise_faults()
            return results
        tensors = list(tensors)
        for n in self._spared:  # The backward pass may read the old value.
            tensors[n] = tensors[n].clone()
        return cast(Sequence[torch.Tensor], _Operation.apply(self, keys, *tensors))


class _Pass:
    """One call. Between its halves it holds the workspace, with what the gradient needs."""

    def __init__(self, kernels: Kernels, seeded: Seeded, keys: list[int]) -> None:
        self.seeded, self._memory, self._count = seeded, kernels.memory, len(kernels.outputs)
        self._compiled, self._given = kernels.compiled(seeded), len(kernels.inputs)
        for slot, key in zip(kernels.draws, keys, strict=True):
            slot.value = key
        self._call = self._compiled.job.call()
        self._workspace = self._memory.workspace(self._call.whole.workspace)
        self._outputs: dict[int, Block] = {}

    @property
    def rereads(self) -> list[int]:
        """The results that the backward pass reads."""
        return [n for n in self._call.halves[1].outputs if n < self._count]

    @property
    def reads(self) -> list[int]:
        """And the tensors."""
        sources = (self._compiled.sources[n] for n in self._call.halves[1].inputs)
        return [n for n in sources if isinstance(n, int) and n < self._given]

    def _run(self, half: int, tensors: Tensors, outputs: range) -> list[Any]:
        call, memory, blocks = self._call, self._memory, self._outputs
        sources, layouts = self._compiled.sources, self._compiled.layouts
        for n in (*call.halves[half].outputs, *outputs):
            if n not in blocks:
                blocks[n] = memory.new(layouts[n], call.whole.outputs[n].nbytes)
        inputs, held = {}, []
        for n in call.halves[half].inputs:
            if isinstance(source := sources[n], int):
                held.append(block := memory.block(tensors[source]))
                inputs[n] = memory.memory(block)
            else:
                inputs[n] = source.buffer.memory
        written = {n: memory.memory(block) for n, block in blocks.items()}
        with memory.in_turn():
            call.run(half, inputs, written, self._workspace)
        if not memory.is_queued:
            call.device.raise_faults()
        return [memory.tensor(blocks[n], layouts[n]) for n in outputs]

    def forward(self, tensors: Tensors) -> list[torch.Tensor]:
        results, needed = self._run(0, tensors, range(self._count)), set(self.rereads)
        # A result itself would close a cycle, through its place in PyTorch's autograd.
        self._outputs = {
            n: x.detach() if torch.is_tensor(x) else x
            for n, x in self._outputs.items()
            if n in needed or n >= self._count
        }
        return results

    def backward(self, tensors_and_seeds: Tensors) -> dict[int, torch.Tensor]:
        """The gradients, by the place of their tensor."""
        gradients = self._run(1, tensors_and_seeds, range(self._count, len(self._compiled.layouts)))
        self._call.device.raise_faults()  # those of the first half, while a GPU runs the second
        return dict(zip(self._compiled.owners, gradients, strict=True))


class _Held(NamedTuple):
    call: _Pass | None
    kernels: Kernels
    keys: list[int]
    saved: list[int]  # the tensors that PyTorch keeps
    others: dict[int, torch.Tensor]  # which only a repeat of the forward pass reads
    versions: dict[int, int]  # of those among them that must not change


class _Operation(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, kernels: Kernels, keys: list[int], *tensors: torch.Tensor) -> Any:
        call = _Pass(kernels, kernels.seeded, keys)
        results = call.forward(dense := kernels.dense(tensors))
        # Hooks, as of a checkpoint around the call, mean to free what it saves. So it runs again.
        is_hooked = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
        saved, rereads = (kernels.needed, []) if is_hooked else (call.reads, call.rereads)
        context.save_for_backward(*(dense[n] for n in saved), *(results[n] for n in rereads))
        others = {n: dense[n].detach() for n in {*range(len(dense))}.difference(saved)}
        versions = {n: others[n]._version for n in kernels.needed if n in others}
        context.held = _Held(None if is_hooked else call, kernels, keys, saved, others, versions)
        context.set_materialize_grads(False)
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
        kept = context.saved_tensors
        call, kernels, keys, saved, others, versions = held = context.held
        # A call overwrites what it reads, so it serves once.
        is_retained = torch._C._autograd._get_current_graph_task_keep_graph()
        context.held = held._replace(call=None) if is_retained else None
        tensors, count = others | dict(zip(saved, kept, strict=False)), len(kernels.inputs)
        seeds = {
            n: without_gaps(gradient, kernels.output_orders[n])
            for n, gradient in enumerate(gradients)
            if gradient is not None
        }
        if not seeds:
            return (None,) * (2 + count)
        if call is None or call.seeded != tuple(seeds):
            del call, held
            kernels.seeded = tuple(seeds)
            if any(others[n]._version != version for n, version in versions.items()):
                raise RuntimeError(
                    "the zoo back end has to repeat a forward pass, but one of its inputs has been "
                    "modified by an inplace operation; write to a clone() of it"
                )
            tensors = {n: without_gaps(x, kernels.orders[n]) for n, x in tensors.items()}
            (call := _Pass(kernels, kernels.seeded, keys)).forward(tensors)
        found = call.backward(tensors | dict(enumerate(seeds.values(), count)))
        return None, None, *map(found.get, range(count))
