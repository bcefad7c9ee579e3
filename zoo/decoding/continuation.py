"""The state of one sequence that is being continued."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass, field

from zoo.base.errors import ZooError
from zoo.decoding.pages import Lease
from zoo.decoding.sampling import Chooser, Score
from zoo.lora.switched import BASE


@dataclass(eq=False)
class Continuation:
    """A prompt and what has been generated after it."""

    tokens: list[int]
    max_tokens: int
    chooser: Chooser
    end_tokens: Collection[int] = ()
    alternatives: int | None = None  # that each score lists; None asks for no scores
    # A list asks for them, from the second token. Sequences of one prompt may share it.
    prompt_scores: list[Score] | None = None
    client: Hashable = None  # Slots are shared among clients, and then among a client's requests.
    request: Hashable = None
    salt: bytes = b""  # Only sequences with one salt share pages.
    adapter: int = BASE  # as `zoo.lora.switched` numbers them
    scores: list[Score] = field(default_factory=list)  # of the generated tokens
    finish_reason: str | None = None  # "stop" at an end token, "length", or "error"
    error: ZooError | None = None
    reused: int | None = None  # tokens of the prompt that were found in the cache
    cached: int = 0  # tokens whose keys and values the pages hold
    lease: Lease = field(default_factory=Lease)
    turn_end: int = 0  # the length from which it gives way to a client that has no slot
    is_late: bool = False  # whether a step has gone on without it, for want of its mask
    late: int = 0  # such steps in this turn

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.chooser.begin(self.tokens, self.end_tokens)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def unread(self) -> int:
        """The last token is left to a decoding step, so that prefill needs no logits."""
        return len(self.tokens) - 1 - self.cached

    @property
    def reusable(self) -> int:
        """The leading tokens that need not be read if the cache has them."""
        scores = self.prompt_scores
        if scores is not None and len(scores) < self.prompt_length - 1:
            return len(scores)
        return len(self.tokens) - 1
