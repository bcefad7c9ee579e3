"""Direct preference optimization (Rafailov et al., 2023), and its IPO loss (Azar et al., 2023)."""

import logging
from dataclasses import dataclass, replace
from itertools import islice
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np

import engine.nn.functional as F
from engine import Tensor, nn
from zoo.base.errors import ZooError
from zoo.config.sections import Amount
from zoo.config.values import Range
from zoo.data.sources import Row
from zoo.data.text.padding import Arrays, padded_length
from zoo.data.text.prompts import SIDES, read_preference, shared_length
from zoo.data.text.sequences import IGNORED
from zoo.tasks.policy import (
    PolicyData,
    PolicyTask,
    Reply,
    Scored,
    masked_mean,
    pad_replies,
    score_tokens,
)
from zoo.tasks.rows import RowRecipe
from zoo.tasks.samples import marked_text
from zoo.tasks.task import Batch, DatasetInfo, Evaluation

LossType = Literal["sigmoid", "ipo", "sft"]

log = logging.getLogger(__name__)


class Pair(NamedTuple):
    chosen: Reply
    rejected: Reply

    @property
    def is_alike(self) -> bool:
        return np.array_equal(self.chosen.tokens, self.rejected.tokens)


@dataclass(frozen=True)
class PreferenceData(PolicyData):
    WANTED = "rows of prompt, chosen and rejected"


@dataclass(frozen=True)
class PreferenceRecipe(RowRecipe):
    data: PreferenceData


class DPO(PolicyTask[Pair]):
    @dataclass(frozen=True)
    class Settings:
        #: The higher, the nearer the model stays to the reference.
        beta: Annotated[float, Range(1e-6, 1e6)] = 0.1
        #: The loss, or a list to add up. `sft` is the chosen replies' cross-entropy.
        loss_type: LossType | tuple[LossType, ...] = "sigmoid"
        #: A weight for each loss. The default is 1.
        loss_weights: tuple[Amount, ...] = ()

        def terms(self) -> list[tuple[str, float]]:
            kinds = (self.loss_type,) if isinstance(self.loss_type, str) else self.loss_type
            weights = self.loss_weights or (1.0,) * len(kinds)
            if not kinds or len(weights) != len(kinds):
                raise ZooError("give task.loss_weights one weight for each of task.loss_type.")
            return list(zip(kinds, weights, strict=True))

    Recipe = PreferenceRecipe
    needs = SIDES
    headline = "reward_accuracy"

    @classmethod
    def settle(cls, config: Any) -> Any:
        cls.Settings(**config.task.arguments).terms()  # Said before any download.
        return super().settle(config)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """The batch is [pair, 2, time], so that a pair stays on one device."""
        beta, rows = self.settings.beta, {name: each.flatten(0, 1) for name, each in batch.items()}
        lengths = (batch["targets"] != IGNORED).sum(2).clamp(min=1)
        scored = score_tokens(model, rows)
        logps, penalty = scored.logps.sum(1).reshape(-1, 2), scored.penalty
        ratios = logps - self.reference_logps(model, rows).sum(1).reshape(-1, 2)
        margins, per_token = beta * (ratios[:, 0] - ratios[:, 1]), ratios / lengths
        losses = {
            "sigmoid": -F.logsigmoid(margins).mean(),
            "ipo": ((per_token[:, 0] - per_token[:, 1] - 1 / (2 * beta)) ** 2).mean(),
            "sft": -logps[:, 0].sum() / lengths[:, 0].sum(),
        }
        self.log(**{"rewards/accuracies": margins > 0, "rewards/margins": margins})
        for side, name in enumerate(SIDES):
            self.log(**{f"rewards/{name}": beta * ratios[:, side], f"logps/{name}": logps[:, side]})
        self.log(**_of_logits(scored, batch["targets"]))
        first, *others = (weight * losses[kind] for kind, weight in self.settings.terms())
        if penalty is not None:
            self.log(router_loss=penalty)
            others.append(penalty)
        total: Tensor = sum(others, first)
        return total

    def dataset_info(self, download: bool) -> DatasetInfo:
        info, pairs = super().dataset_info(download), self.train_data()
        alike = f"the same chosen and rejected within the context of {self.context:,} tokens"
        if all(pair.is_alike for pair in pairs):
            raise ZooError(f"every pair has {alike}. Check the rows, or raise --context.")
        if count := sum(pair.is_alike for pair in (*pairs, *self.validation_data())):
            log.warning(f"Pairs that teach no preference, as they have {alike}: {count:,}.")
        return replace(info, details=info.details | {"example": self._shown(pairs)})

    def _shown(self, pairs: list[Pair]) -> str:
        """The shortest of the first few that teach a preference."""
        first = islice((pair for pair in pairs if not pair.is_alike), 50)
        shortest, texts = min(first, key=lambda pair: sum(len(x.tokens) for x in pair)), []
        for name, (tokens, start) in zip(SIDES, shortest, strict=True):
            trained = [index >= start for index in range(len(tokens))]
            texts.append(f"{name}:\n{marked_text(tokens.tolist(), trained, self.tokenizer)}")
        return "\n\n".join(texts)

    def evaluate(self, model: nn.Module, final: bool) -> Evaluation:
        scores = super().evaluate(model, final)
        if not scores.examples:
            return scores
        return replace(scores, details={self.headline: scores.metrics["val_rewards/accuracies"]})

    def read(self, row: Row) -> Pair | None:
        """A token that joins the prompt's end to a reply's start counts as the reply's."""
        prompt, sides = read_preference(row.fields, self.ledger)
        asked, wholes = self.encode(prompt), [self.encode(prompt, side) for side in sides]
        start = max(min(shared_length(asked, whole) for whole in wholes), 1)
        if start >= self.context:
            return None
        self.truncated += max(map(len, wholes)) > self.context
        return Pair(*(Reply(np.array(x[: self.context], np.int32), start) for x in wholes))

    def subject(self, example: Pair) -> bytes:
        return example.chosen.tokens[: example.chosen.start].tobytes()

    def example_batch(self) -> Batch:
        longest = Reply(np.zeros(self.context, np.int32), 1)
        pairs = [Pair(longest, longest)] * self.config.train.batch_size
        return self.placement.batch(self.collate(pairs))

    def collate(self, rows: list[Pair]) -> Arrays:
        replies = [reply for pair in rows for reply in pair]
        self.log_totals(num_tokens=sum(len(reply.tokens) for reply in replies))
        length = padded_length(max(len(reply.tokens) for reply in replies), self.context)
        return {name: x.reshape(-1, 2, length) for name, x in pad_replies(replies, length).items()}


def _of_logits(scored: Scored, targets: Tensor) -> dict[str, Tensor]:
    """Means over the replies' tokens. The targets are [pair, 2, time]."""
    counted, means = (targets != IGNORED).float(), scored.logits.mean(1).reshape(targets.shape)
    is_right = scored.logits.argmax(1).reshape(targets.shape) == targets
    return {
        "entropy": masked_mean(scored.entropies().reshape(targets.shape), counted),
        "mean_token_accuracy": masked_mean(is_right[:, 0], counted[:, 0]),
        **{f"logits/{x}": masked_mean(means[:, n], counted[:, n]) for n, x in enumerate(SIDES)},
    }
