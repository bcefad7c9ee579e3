"""Loading an operand with Hopper's copy engine (TMA), which reads zeros out of range."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

from engine.base.expr import ceil_div, round_up
from engine.graph.contraction import Window
from engine.graph.node import Shape
from engine.ir.builder import Builder
from engine.ir.program import Array, TensorMap, Value
from engine.ir.tiles.memory import LINE_BYTES
from engine.kernels.gemm.problem import COLUMN, DEPTH, ROW, Axis, Operand, Problem
from engine.targets.nvidia import ptx
from engine.targets.nvidia.kernels.sizes import line_of

_MOST_DIMENSIONS, _LONGEST_BOX, _LONGEST_STEP = 5, 256, 8
_CORNER_BITS = {1: 16, 2: 8, 3: 5}  # of an im2col map's corners and shifts, by number of windows


def _tensor(array: Array, sizes: list[int]) -> tuple[int, int, str, Shape, Shape]:
    """The first fields of a tensor map."""
    strides = (array.dtype.itemsize * math.prod(sizes[:count]) for count in range(1, len(sizes)))
    return array.position, 0, array.dtype.name, tuple(sizes), tuple(strides)


def _dimensions(problem: Problem, operand: Operand) -> list[tuple[str, Axis]]:
    """A plain operand's dimensions, innermost first, each with its role. Neighbours merge."""
    run = problem.depth.labels if problem.left.transposed else (DEPTH,)
    roles = {ROW: "outer", COLUMN: "outer", **dict.fromkeys(run, "depth")}
    dimensions = []
    for role, group in itertools.groupby(map(str, operand.axes), lambda x: roles.get(x, "fixed")):
        labels = tuple(group)
        dimensions.append((role, Axis(labels, tuple(map(operand.size, labels)))))
    return dimensions[::-1]


class Box(NamedTuple):
    """The part of a tile that is loaded, in elements. It is no larger than the operand.

    The copy engine is slow to write zeros, and leaves the rest of a short line as it was.
    """

    outer: int
    depth: int


def box_of(problem: Problem, operand: Operand, extent: int) -> Box:
    line = line_of(operand.node.dtype)
    if problem.windows and operand is problem.left:
        width = min(operand.node.shape[-1], line)
        return (
            Box(ceil_div(extent, line) * width, line) if operand.transposed else Box(extent, width)
        )
    sizes = {role: axis.size for role, axis in _dimensions(problem, operand)}
    outer = min(extent, sizes["outer"])
    if operand.transposed and sizes["outer"] > line:
        outer = round_up(outer, line)
    elif operand.transposed:
        outer = sizes["outer"]
    elif outer > _LONGEST_BOX:
        outer = extent  # in two halves
    return Box(outer, min(sizes["depth"], line))


class BoxLoader:
    """An operand without windows."""

    def __init__(
        self, k: Builder, problem: Problem, operand: Operand, array: Array, extent: int
    ) -> None:
        self.k, self.dimensions = k, _dimensions(problem, operand)
        box = box_of(problem, operand, extent)
        # One instruction takes a panel, or as many lines as a box can have.
        side = min(box.outer, line_of(array.dtype)) if operand.transposed else box.outer
        side //= ceil_div(side, _LONGEST_BOX)
        self.parts = {move: move * LINE_BYTES for move in range(0, box.outer, side)}
        sides = {"outer": side, "depth": box.depth, "fixed": 1}
        sizes = [axis.size for _, axis in self.dimensions]
        tensor = _tensor(array, sizes)
        shape = tuple(sides[role] for role, _ in self.dimensions)
        self.map = k.tensor_map(TensorMap(*tensor, shape, (1,) * len(sizes), LINE_BYTES))

    def load(self, shared: Value, barrier: Value, indices: Mapping[str, Value]) -> None:
        """`indices` has each label's at the tile's first element."""
        for move, offset in self.parts.items():
            corner = [
                axis.join(indices) + move * (role == "outer") for role, axis in self.dimensions
            ]
            ptx.load_box(self.k, shared + offset, self.map, barrier, corner)


class Slide(NamedTuple):
    """A window as the copy engine sees it: pixels to run through, and taps that shift them."""

    pixel: str
    stride: int
    tap: str
    dilation: int  # negative in an input gradient
    taps: int
    offset: int
    size: int  # of the operand's dimension

    @property
    def reach(self) -> int:
        return abs(self.dilation) * (self.taps - 1)

    @property
    def lowest(self) -> int:
        """The least index that the first pixel reads."""
        return self.offset - (self.reach if self.dilation < 0 else 0)

    @property
    def first_shift(self) -> int:
        """Of tap 0 from `lowest`."""
        return self.offset - self.lowest

    def corners(self, pixels: int) -> tuple[int, int]:
        """How far the first and last pixels' lowest taps lie from the dimension's two ends."""
        return self.lowest, self.lowest + (pixels - 1) * self.stride - (self.size - 1)


def slides(problem: Problem) -> list[Slide]:
    def slide(window: Window) -> Slide:
        size = problem.left.size(window)
        pixel, stride, tap, dilation, offset = window.swapped() if swap else window
        return Slide(pixel, stride, tap, dilation, problem.product.sizes[tap], offset, size)

    swap = problem.left.transposed
    return [slide(window) for window in problem.windows]


class PixelLoader:
    """A left operand with windows, in im2col mode: a line of channels for each pixel of a run."""

    def __init__(self, k: Builder, problem: Problem, array: Array, extent: int) -> None:
        self.line = line = line_of(array.dtype)
        self.k, self.problem, self.panels = k, problem, ceil_div(extent, line)
        self.slides = slides(problem)[::-1]
        left, rank = problem.left, len(self.slides) + 2
        self.image, self.channel = str(left.axes[0]), str(left.axes[-1])
        self.channels = problem.axis(*problem.batch.labels, self.channel)
        sizes = [math.prod(left.node.shape[rank - 1 :]), *left.node.shape[rank - 2 :: -1]]
        tensor = _tensor(array, sizes)
        box = min(left.node.shape[-1], line), line if left.transposed else extent
        steps = 1, *(slide.stride for slide in self.slides), 1
        corners = zip(*(s.corners(problem.sizes[s.pixel]) for s in self.slides), strict=True)
        self.map = k.tensor_map(TensorMap(*tensor, box, steps, LINE_BYTES, tuple(corners)))

    def load(self, shared: Value, barrier: Value, indices: Mapping[str, Value]) -> None:
        if not self.problem.left.transposed:
            self._load_run(shared, barrier, indices)
            return
        rows, line = self.problem.rows, self.line
        for panel in range(self.panels):  # those past the end repeat the last, unused
            row = self.k.minimum(rows.join(indices) + panel * line, rows.size - line)
            self._load_run(
                shared + panel * line * LINE_BYTES, barrier, {**indices, **rows.split(row)}
            )

    def _load_run(self, shared: Value, barrier: Value, indices: Mapping[str, Value]) -> None:
        pixel = [indices[slide.pixel] * slide.stride + slide.lowest for slide in self.slides]
        corner = [self.channels.join(indices), *pixel, indices[self.image]]
        shifts = [
            indices[slide.tap] * slide.dilation
            + (slide.first_shift if self.problem.sizes[slide.tap] > 1 else 0)
            for slide in self.slides
        ]
        ptx.load_pixels(self.k, shared, self.map, barrier, corner, shifts)


def can_load(problem: Problem) -> bool:
    """Whether the copy engine can describe both operands."""
    plain = [problem.right] if problem.windows else [problem.left, problem.right]
    if any(len(_dimensions(problem, operand)) > _MOST_DIMENSIONS for operand in plain):
        return False
    if max(axis.size for axis in (problem.rows, problem.columns, problem.depth)) >= 1 << 30:
        return False
    if not problem.windows:
        return True
    if len(problem.windows) not in _CORNER_BITS:
        return False
    if problem.batch.size > 1 and problem.left.node.shape[-1] % line_of(problem.left.node.dtype):
        return False  # a line would run into the next group's channels
    limit = 1 << _CORNER_BITS[len(problem.windows)] - 1
    return all(
        1 <= slide.stride <= _LONGEST_STEP
        and max(slide.reach, *map(abs, slide.corners(problem.sizes[slide.pixel]))) < limit
        for slide in slides(problem)
    )
