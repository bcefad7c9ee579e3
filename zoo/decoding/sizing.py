"""Chooses a server's slots and its cache from the memory that the model has left."""

import bisect
from dataclasses import dataclass

import engine
from zoo.base.errors import ZooError
from zoo.decoding.capacity import PAGE, Capacity, cache_bytes, chunking, pages_for
from zoo.decoding.drafts import Draft, capacity_for
from zoo.decoding.runner import MOST_SCORED
from zoo.decoding.speculation import drafted_rows
from zoo.devices.placement import Placement
from zoo.models.decoders.interface import LanguageModel

DEFAULT_CONTEXT = 8192  # tokens, unless the model has fewer
CACHE_DTYPES = {"auto": None, "fp8": engine.float8_e4m3fn}

_COPIES_OF_LOGITS = 6  # that a step and its sampling hold at once, in float32
_BYTES_FOR_A_FEATURE = 96  # of a chunk's token, for all that a block makes of it


@dataclass(frozen=True)
class _Policy:
    share: float  # of the free memory
    slots: tuple[int, ...]  # to choose among, the most first
    most_tokens: int | None  # that are cached for a slot


# A card with memory of its own is the server's. Other devices share theirs with everything else.
_POLICIES = {
    "cuda": _Policy(0.9, (512, 256, 128, 64, 32, 16, 8), None),
    "cpu": _Policy(0.5, (8,), 2048),
}
_OTHER_GPU = _Policy(0.5, (32,), 2048)
_LEAST_TOKENS = 1024  # for a slot, where there is a choice of slots


@dataclass(frozen=True)
class Wishes:
    """None is chosen here."""

    slots: int | None = None
    context: int | None = None
    cache_tokens: int | None = None
    cache_dtype: str = "auto"
    chunks: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        if self.cache_dtype not in CACHE_DTYPES:
            raise ZooError(
                f"--kv-cache-dtype is {self.cache_dtype!r}. Use {' or '.join(CACHE_DTYPES)}."
            )


def choose_capacity(model: LanguageModel, wishes: Wishes, draft: Draft | None = None) -> Capacity:
    device, longest = model.device, model.config.context
    if (wishes.context or 0) > longest:
        raise ZooError(f"--context is {wishes.context:,}, but the model's is only {longest:,}.")
    context, dtype = (
        wishes.context or min(longest, DEFAULT_CONTEXT),
        CACHE_DTYPES[wishes.cache_dtype],
    )
    chunks, piece = (wishes.chunks, None) if wishes.chunks else chunking(model, dtype)
    policy = _POLICIES.get(device.type, _OTHER_GPU)
    engine.empty_cache(device)
    placement = Placement(str(device), "tensor")
    free = placement.memory()[0]

    def sized(slots: int, pages: int) -> Capacity:
        drafted = drafted_rows(model, slots) if draft else 0
        return Capacity(min(context, pages * PAGE), pages, slots, chunks, piece, dtype, drafted)

    def most_pages(slots: int, room: float, limit: int) -> int:
        def size(pages: int) -> int:
            total = cache_bytes(model, capacity := sized(slots, pages), placement.width)
            if isinstance(draft, LanguageModel):
                total += cache_bytes(draft, capacity_for(draft, capacity), placement.width)
            return total

        return bisect.bisect(range(1, limit + 1), room, key=size)

    for slots in (wishes.slots,) if wishes.slots else policy.slots:
        room = max(free * policy.share - _working_bytes(model, sized(slots, 1)), free / 2)
        wanted = pages_for(max(context, slots * min(context, policy.most_tokens or context)))
        pages = most_pages(slots, room, pages_for(wishes.cache_tokens or 0) or wanted)
        if pages * PAGE >= max(slots * min(context, _LEAST_TOKENS), context):
            break
    pages = pages_for(wishes.cache_tokens or 0) or max(pages, pages_for(wishes.context or 1))
    if pages > (most := most_pages(slots, free, pages)):
        raise ZooError(
            f"{device} has room to cache {most * PAGE:,} tokens, not {pages * PAGE:,}. Lower "
            "--context, --cache-tokens or --slots, or pass --quantize int8."
        )
    if wishes.context and pages < pages_for(context):
        raise ZooError(f"--cache-tokens must be at least the --context of {context:,}.")
    return sized(slots, pages)


def _working_bytes(model: LanguageModel, capacity: Capacity) -> int:
    """An estimate of what the plans take beside the cache."""
    rows = max(capacity.slots, capacity.drafted) * _COPIES_OF_LOGITS + 2 * MOST_SCORED
    chunk = capacity.chunks[-1] * model.config.width * _BYTES_FOR_A_FEATURE
    return 4 * rows * model.config.vocabulary + chunk
