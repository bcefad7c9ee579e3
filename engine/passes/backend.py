"""What each folder of `targets` exports: all that the engine asks of a kind of device."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from engine.base.dtypes import DType
from engine.graph.attention import Results, Saved
from engine.graph.node import Node
from engine.ir.program import Kernel
from engine.ir.target import Target
from engine.kernels.attention.paged import Paged
from engine.kernels.attention.problem import Problem
from engine.kernels.gemm.template import MOST_VARIANTS, Product, Template
from engine.kernels.routine import Launcher
from engine.runtime.device import Device
from engine.runtime.dry import Hardware
from engine.runtime.group.group import Connect

Keep = Callable[[str, bytes], None]  # takes a source's key and its binary, on any thread
# Gives the function that takes a key and a source. All are compiled by the end of the block.
Compiler = Callable[[Target, Keep], AbstractContextManager[Callable[[str, str], None]]]


@dataclass(frozen=True, eq=False, repr=False)
class Backend:
    name: str  # of its devices, as in cuda:0
    count: Callable[[], int]  # raises a DeviceError with the remedy if there can be none
    open_device: Callable[[str, int], Device]  # by name and index
    baselines: Mapping[str, Target]  # to compile for with no device, and for ENGINE_TARGET
    print: Callable[[Kernel, Target], str]
    products: Callable[[Product, Target], Sequence[Template]]  # the best first
    # Where they give None, attention is computed as products and a softmax.
    attention: Callable[[Problem, Launcher, Target], Results | None]
    attention_backward: Callable[[Problem, Saved, Launcher, Target], Sequence[Node] | None]
    paged_attention: Callable[[Paged, Launcher, Target], Node]
    # Whether `products` also takes those that widen their operands, or else gives none for them.
    narrow_operands: bool = False
    tails: bool = False  # whether it takes those that have a tail, or else gives none for them
    target: Callable[[int], Target] | None = None  # of a device that need not be opened for it
    compiler: Compiler | None = None  # without one, the source goes to the device as it is
    connect: Connect | None = None  # a group's links, if it has better ones than copies
    link_sums: frozenset[DType] = frozenset()  # the dtypes that those add up
    typical: Hardware | None = None  # what a dry device stands for, if the machine has none

    def __repr__(self) -> str:
        return self.name

    def templates(self, product: Product, target: Target) -> Sequence[Template]:
        """None leaves the product to the general kernels, as a multiplication and a sum."""
        takes = self.narrow_operands if product.widens_to else product.dtype.is_floating_point
        return self.products(product, target)[:MOST_VARIANTS] if takes else ()
