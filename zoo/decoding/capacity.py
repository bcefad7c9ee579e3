"""How large a model's cache is, and which of its pages a sequence needs.

A block that sees the whole sequence needs a page for every 16 tokens. One that has a window or a
recurrent state needs only its recent pages, which are numbered apart from the others.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import engine
from engine import nn
from zoo.models.decoders.caches import CacheShape, Keys, State
from zoo.models.decoders.interface import LanguageModel

PAGE = nn.PagedCache.PAGE
CHUNKS = (16, 64, 256)
PACKED_CHUNKS = (64, 256, 512, 1024, 1536, 2048)  # where one chunk holds several prompts
PIECE = 32  # tokens of one prompt, of which those are made


@dataclass(frozen=True)
class Capacity:
    context: int  # the tokens of the longest sequence
    pages: int  # of the whole cache
    slots: int = 1  # sequences decoded at once
    chunks: tuple[int, ...] = CHUNKS  # the sizes in which prompts are read, in rising order
    piece: int | None = None  # With one, a chunk is rows of so many tokens, of any sequences.
    dtype: engine.dtype | None = None  # of the keys and values, if not the model's
    drafted: int = 0  # rows of a step, up to which it may check drafts

    def __post_init__(self) -> None:
        if self.pages < pages_for(self.context):
            raise ValueError(f"{self.pages} pages cannot hold a context of {self.context} tokens")


@dataclass(frozen=True)
class RecentKeys:
    """Pages go by their number in the sequence, here and in `RecentStates`."""

    window: int
    width: int  # the most pages that a sequence holds
    count: int  # of all sequences' pages

    def needed(self, start: int, end: int) -> Collection[int]:
        """To read the tokens from `start` up to `end`."""
        return range(max(start - self.window + 1, 0) // PAGE, pages_for(end))

    def is_final(self, number: int, cached: int) -> bool:
        """Whether the page now holds what any sequence with these tokens would put there."""
        return (number + 1) * PAGE <= cached

    def table(self, held: Mapping[int, int], start: int, end: int) -> list[int]:
        """A ring."""
        table = [0] * self.width
        for number, page in held.items():
            table[number % self.width] = page
        return table


@dataclass(frozen=True)
class RecentStates:
    """Page n is the state after the latest token that was read of the sequence's nth 16."""

    count: int  # which is also the number of a spare page
    width: int = 2

    def needed(self, start: int, end: int) -> Collection[int]:
        return {(each - 1) // PAGE for each in (start, end) if each}

    def is_final(self, number: int, cached: int) -> bool:
        return (number + 1) * PAGE == cached

    def table(self, held: Mapping[int, int], start: int, end: int) -> list[int]:
        return [held.get((each - 1) // PAGE, 0) for each in (start, end)]


Recent = RecentKeys | RecentStates


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def recent_pages(model: LanguageModel, capacity: Capacity) -> Recent | None:
    """There are enough of them for every slot. A window that is nearly the context saves none."""
    shapes = model.config.caches()
    if any(isinstance(each, State) for each in shapes):
        return RecentStates(2 * capacity.slots + 2)
    window = max((each.window or 0 for each in shapes if each), default=0)
    width = pages_for(window + capacity.chunks[-1] - 1) + 1
    if not window or width >= pages_for(capacity.context):
        return None
    return RecentKeys(window, width, min(capacity.slots * width, capacity.pages))


def is_recent(shape: CacheShape, recent: Recent | None) -> bool:
    """Whether a block keeps only recent pages."""
    return (
        isinstance(recent, RecentKeys) and bool(shape.window) if isinstance(shape, Keys) else True
    )


def page_count(shape: CacheShape, capacity: Capacity, recent: Recent | None) -> int:
    return recent.count if recent and is_recent(shape, recent) else capacity.pages


def cache_bytes(model: LanguageModel, capacity: Capacity, devices: int = 1) -> int:
    """On the fullest device."""
    recent, shapes = recent_pages(model, capacity), filter(None, model.config.caches())
    dtype = capacity.dtype or model.dtype
    return sum(page_count(x, capacity, recent) * x.page_bytes(dtype, devices) for x in shapes)


def computed_dtype(model: LanguageModel) -> engine.dtype:
    kind = model.device.type
    return engine.get_autocast_dtype(kind) if engine.is_autocast_enabled(kind) else model.dtype


def chunking(
    model: LanguageModel, dtype: engine.dtype | None = None
) -> tuple[tuple[int, ...], int | None]:
    """The best `chunks` and `piece`. The pieces of one prompt are read side by side, which a state
    does not allow, and which is fast only where attention makes no copy of each row's pages."""

    computed = computed_dtype(model)

    def can_pack(shape: CacheShape) -> bool:
        if not isinstance(shape, Keys):
            return False
        page = shape.allocate(1, dtype or computed, model.device)
        return page.reads_in_place(computed, PIECE)

    packs = all(map(can_pack, set(filter(None, model.config.caches()))))
    return (PACKED_CHUNKS, PIECE) if packs else (CHUNKS, None)
