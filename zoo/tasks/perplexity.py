"""A language model's loss on a batch, and its perplexity on a whole split."""

import math
import sys
from collections.abc import Sequence

import engine
import engine.nn.functional as F
from engine import Tensor, nn
from zoo.base.errors import NotFiniteError
from zoo.data.text.sequences import IGNORED, Sequences, make_batch
from zoo.data.text.splits import Split
from zoo.devices.hardware import precision
from zoo.devices.placement import Placement
from zoo.tasks.task import Batch, scoring


def read_batch(
    sequences: Sequences,
    indices: Sequence[int],
    shape: tuple[int, int],
    placement: Placement,
    shift: int = 0,
) -> Batch:
    """As `make_batch`, on the devices. A rank reads only its own rows."""
    own = placement.own_rows(shape[0])
    arrays = make_batch(sequences, indices[own.start : own.stop], (len(own), shape[1]), shift)
    return placement.batch(arrays, shape[0])


def token_loss(model: nn.Module, batch: Batch, smoothing: float = 0.0) -> tuple[Tensor, Tensor]:
    """The loss summed over the targets, and their number."""
    return penalized_loss(model, batch, smoothing)[:2]


def penalized_loss(
    model: nn.Module, batch: Batch, smoothing: float = 0.0
) -> tuple[Tensor, Tensor, Tensor | None]:
    """As `token_loss`, and what training adds to its mean, such as a router's loss."""
    segments, targets = batch.get("segments"), batch["targets"].flatten().long()
    hidden = model.hidden(batch["tokens"], batch.get("positions"), documents=segments)
    logits = model.logits(hidden.features).flatten(0, 1)
    total = F.cross_entropy(
        logits, targets, ignore_index=IGNORED, reduction="sum", label_smoothing=smoothing
    )
    real = batch["targets"] != IGNORED if segments is None else segments > 0
    return total, (targets != IGNORED).sum(), model.penalty(hidden, real)


class Scorer:
    """All batches have one shape, so one plan. The last is filled with empty sequences."""

    def __init__(self, model: nn.Module, placement: Placement, dtype: str) -> None:
        self.model, self._placement, self._dtype = model, placement, dtype
        self._loss = engine.jit(self._run_model, pure=True)
        self.tokens = 0  # How many the last score was over.

    def score(self, split: Split, batch_size: int, context: int) -> dict[str, float]:
        """The mean loss of a target, in nats, and its exponential."""
        count, total, self.tokens = len(split.sequences), 0.0, 0
        shape = min(batch_size, count), context
        for start in scoring(range(0, count, shape[0])):
            indices = range(start, count)[: shape[0]]
            loss, tokens = self._loss(read_batch(split.sequences, indices, shape, self._placement))
            total, self.tokens = total + loss.item(), self.tokens + int(tokens.item())
        mean = total / max(self.tokens, 1)
        if not mean < math.log(sys.float_info.max):
            raise NotFiniteError(f"the model's perplexity is NaN or infinite in {self._dtype}.")
        return {"val_loss": mean, "perplexity": math.exp(mean)}

    def _run_model(self, batch: Batch) -> tuple[Tensor, Tensor]:
        with engine.no_grad(), precision(self._placement.device, self._dtype):
            return token_loss(self.model, batch)
