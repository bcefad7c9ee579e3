"""Keys and values in pages, so that sequences can grow, end and share a prefix with no copy."""

from __future__ import annotations

from collections.abc import Sequence

from engine.base.dtypes import DType, float8_e4m3fn, float32, float64, int32, int64, uint8
from engine.base.errors import ShapeError
from engine.base.expr import ceil_div
from engine.base.opcodes import Op
from engine.base.requirements import Requirement
from engine.frontend.attributes import DeviceLike
from engine.frontend.checks import required
from engine.frontend.ops.creation import zeros
from engine.frontend.ops.operands import wrap
from engine.frontend.ops.precision import lower_precision
from engine.frontend.tensor import Tensor
from engine.graph.attention import attend_pages
from engine.graph.movement import concatenate, expand, permute, reshape
from engine.graph.node import Node, apply, iota, same_device, where
from engine.graph.primitives import checked, gather, reduce, scatter
from engine.kernels.attention.paged_products import MOST_QUERIES, instruction_for
from engine.kernels.attention.problem import HEADS_SECOND
from engine.nn.functional.attention import described, sink_scores
from engine.nn.functional.dense import integer_indices
from engine.nn.functional.operands import floating, spread
from engine.nn.module import Module
from engine.nn.strategies import Cut
from engine.targets import registry

MAX_FEATURES = 512


class PagedCache(Module):
    """One attention layer's cache, for inference. Under `jit` it is updated in place."""

    PAGE = 16  # tokens
    _shown = ("pages", "heads", "head_size")

    def __init__(
        self,
        pages: int,
        heads: int,
        head_size: int,
        dtype: DType | None = None,
        device: DeviceLike = None,
    ) -> None:
        super().__init__()
        if min(pages, heads, head_size) < 1 or head_size > MAX_FEATURES:
            raise ShapeError(
                f"a paged cache cannot have {pages} pages of {heads} heads of size {head_size}; "
                f"give at least 1 of each, and a size of at most {MAX_FEATURES}"
            )
        self.pages, self.heads, self.head_size = pages, heads, head_size
        shape = pages + 1, heads, 2, self.PAGE, head_size  # padding is written to the last page
        self.register_buffer("memory", zeros(shape, dtype=dtype, device=device), persistent=False)

    def tensor_cuts(self) -> list[tuple[Tensor, Cut]]:
        return [(self.memory, Cut(1))]

    def attend(
        self,
        queries: Tensor,
        keys: Tensor | None,
        values: Tensor | None,
        table: Tensor,
        positions: Tensor,
        *,
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Store new keys and values, and let each query attend to its row up to its own position.

        The first three are [batch, heads, time, head size], where the queries may have a multiple
        of the heads. Position p of row b is in the page `table[b, p // PAGE]`. In `positions`
        [batch, time], a negative one is padding, which stores nothing and gives zeros. The options
        are those of `scaled_dot_product_attention`. With None for the keys and the values, it reads
        what an earlier call stored.

        With a `window` the table is a ring, with p in `table[b, p // PAGE % width]`. A row's
        positions must be consecutive, and the ring must hold them and the first one's window.
        """
        (query,) = lower_precision(floating(queries, "attend").detach())
        new = [floating(x, "attend").detach() for x in (keys, values) if x is not None]
        pages, places = (integer_indices(x, "attend") for x in (table, positions))
        self._check(query, new, pages, places)
        scores = described(self.head_size, scale, window, softcap)
        extra = None if sinks is None else sink_scores(sinks, query.shape[1], float32)
        same_device(query, extra or query)
        pages, is_padding = checked(pages, self.pages), places < 0
        if scores.window:
            pages, places = self._unrolled(pages, places.cast(int64), scores.window)
        places = checked(apply(Op.MAX, places, 0), pages.shape[1] * self.PAGE)
        if new:
            page = gather(pages, [0, apply(Op.DIV, places, self.PAGE)])
            self._store(new, where(is_padding, self.pages, page), apply(Op.REM, places, self.PAGE))
        counts = where(is_padding, 0, places + 1).cast(int32)
        return wrap(attend_pages(scores, query, self._as_stored(), pages, counts, extra))

    def reads_in_place(self, dtype: DType, time: int) -> bool:
        """Whether a GPU attends from rows of so many queries without a copy of their pages."""
        memory = self._as_stored()
        target = registry.own(memory.device)[0].target
        found = instruction_for(target, dtype, memory.dtype, self.head_size)
        return found is not None and time <= MOST_QUERIES

    def _as_stored(self) -> Node:
        """Kernels take 8-bit floats as bytes."""
        memory = self.memory._node
        return memory.bitcast(uint8) if memory.dtype.is_float8 else memory

    def _store(self, keys_and_values: Sequence[Node], page: Node, slot: Node) -> None:
        one = (*page.shape, self.heads, 1, self.head_size)
        new = concatenate([reshape(permute(x, HEADS_SECOND), one) for x in keys_and_values], 3)
        page, slot = (spread(x, 0, new.shape) for x in (page, slot))
        old = self.memory._node
        self.memory._write(scatter(old, [page, 2, 3, slot, 4], new.cast(old.dtype), Op.ANY))

    def _unrolled(self, ring: Node, places: Node, window: int) -> tuple[Node, Node]:
        """A plain table of just the pages that these positions see, and the positions within it."""
        (batch, width), time = ring.shape, places.shape[1]
        last = reduce(places, Op.MAX, [1])
        lowest = reduce(where(places < 0, expand(last, places.shape), places), Op.MIN, [1])
        first = apply(Op.MAX, lowest - (window - 1), 0)
        room = min(width * self.PAGE, window + time - 1)
        start = apply(Op.DIV, first, self.PAGE)
        shape = batch, ceil_div(room + self.PAGE - 1, self.PAGE)
        columns = apply(Op.REM, expand(start, shape) + iota(shape, 1, ring.device), width)
        within = places - expand(start * self.PAGE, places.shape)
        within = apply(Op.MIN, within, shape[1] * self.PAGE - 1)
        fits = expand(last - first < room, shape)
        return required(gather(ring, [0, columns]), fits, Requirement.RING), within

    def _check(self, query: Node, new: Sequence[Node], table: Node, positions: Node) -> None:
        nodes = query, *new, table, positions
        same_device(self.memory._node, *nodes)
        fits = query.ndim == 4 and table.ndim == 2 and table.shape[1] > 0
        if fits:
            batch, heads, time, _ = query.shape
            shared = batch, self.heads, time, self.head_size
            fits = [x.shape for x in new] in ([], [shared] * 2) and query.shape[3] == self.head_size
            fits &= heads % self.heads == 0 and (table.shape[0], time) == positions.shape
            fits &= table.shape[0] == batch
        if not fits:
            raise ShapeError(
                f"expected queries [batch, a multiple of {self.heads}, time, {self.head_size}], "
                f"keys and values [batch, {self.heads}, time, {self.head_size}], a table [batch, "
                f"width] and positions [batch, time], but got {[list(x.shape) for x in nodes]}"
            )
        dtypes = query.dtype, *(x.dtype for x in new), self.memory.dtype
        computed = dtypes[:-1] if dtypes[-1] is float8_e4m3fn else dtypes
        if len({x.dtype for x in new}) > 1 or any(
            x is float64 or x.kind != "float" for x in computed
        ):
            raise ShapeError(
                "a paged cache takes float32, float16 or bfloat16, with keys and values alike, "
                "and may hold them as float8_e4m3fn; "
                f"but the queries, keys, values and cache are {list(dtypes)}"
            )
