"""Keys and values in pages, so that sequences can grow, end and share a prefix with no copy."""

from __future__ import annotations

from engine.base.dtypes import DType, float64, int32
from engine.base.errors import ShapeError
from engine.base.opcodes import Op
from engine.frontend.attributes import DeviceLike
from engine.frontend.ops.creation import zeros
from engine.frontend.ops.operands import wrap
from engine.frontend.tensor import Tensor
from engine.graph.attention import attend_pages
from engine.graph.movement import concatenate, permute, reshape
from engine.graph.node import Node, apply, same_device, where
from engine.graph.primitives import checked, gather, scatter
from engine.kernels.attention.problem import HEADS_SECOND, MAX_FEATURES
from engine.nn.functional.dense import integer_indices
from engine.nn.functional.operands import floating, spread
from engine.nn.module import Module
from engine.nn.strategies import Cut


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
        self, queries: Tensor, keys: Tensor, values: Tensor, table: Tensor, positions: Tensor
    ) -> Tensor:
        """Store new keys and values, and let each query attend to its row up to its own position.

        The first three are [batch, heads, time, head size], where the queries may have a multiple
        of the heads. Position p of row b is in the page `table[b, p // PAGE]`. In `positions`
        [batch, time], a negative one is padding, which stores nothing and gives zeros.
        """
        query, key, value = (floating(x, "attend").detach() for x in (queries, keys, values))
        pages, places = (integer_indices(x, "attend") for x in (table, positions))
        self._check(query, key, value, pages, places)
        pages, is_padding = checked(pages, self.pages), places < 0
        places = checked(apply(Op.MAX, places, 0), pages.shape[1] * self.PAGE)
        page = gather(pages, [0, apply(Op.DIV, places, self.PAGE)])
        page, slot = where(is_padding, self.pages, page), apply(Op.REM, places, self.PAGE)

        one = (*places.shape, self.heads, 1, self.head_size)
        new = concatenate([reshape(permute(x, HEADS_SECOND), one) for x in (key, value)], 3)
        indices: list[Node | int] = [
            spread(page, 0, new.shape),
            2,
            3,
            spread(slot, 0, new.shape),
            4,
        ]
        old = self.memory._node
        self.memory._write(memory := scatter(old, indices, new.cast(old.dtype), Op.ANY))
        counts = where(is_padding, 0, places + 1).cast(int32)
        return wrap(attend_pages(query, memory, pages, counts))

    def _check(self, query: Node, key: Node, value: Node, table: Node, positions: Node) -> None:
        nodes = query, key, value, table, positions
        same_device(self.memory._node, *nodes)
        fits = query.ndim == 4 and table.ndim == 2 and table.shape[1] > 0
        if fits:
            batch, heads, time, _ = query.shape
            shared = batch, self.heads, time, self.head_size
            fits = key.shape == value.shape == shared and query.shape[3] == self.head_size
            fits &= heads % self.heads == 0 and (table.shape[0], time) == positions.shape
            fits &= table.shape[0] == batch
        if not fits:
            raise ShapeError(
                f"expected queries [batch, a multiple of {self.heads}, time, {self.head_size}], "
                f"keys and values [batch, {self.heads}, time, {self.head_size}], a table [batch, "
                f"width] and positions [batch, time], but got {[list(x.shape) for x in nodes]}"
            )
        dtypes = query.dtype, key.dtype, value.dtype, self.memory.dtype
        if key.dtype is not value.dtype or any(x is float64 or x.kind != "float" for x in dtypes):
            raise ShapeError(
                "a paged cache takes float32, float16 or bfloat16, with keys and values alike, "
                f"but the queries, keys, values and cache are {list(dtypes)}"
            )
