"""Group relative policy optimization (Shao et al., 2024): the model samples several replies to a
prompt, and moves towards those that are rewarded above their group's mean."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Annotated, Any, Literal, cast

import numpy as np

import engine
from engine import Tensor, nn
from zoo.base.errors import RewardError, ZooError
from zoo.config.sections import Amount, Count, EvalConfig, Fraction, Positive
from zoo.config.values import Range
from zoo.data.order import epoch_order, filled
from zoo.data.sources import Row
from zoo.data.text.padding import Arrays, padded_length
from zoo.data.text.prompts import read_prompt
from zoo.data.text.rows import RowError
from zoo.data.text.sequences import IGNORED
from zoo.decoding.groups import GroupSampler
from zoo.decoding.sampling import Sampling
from zoo.devices import ranks
from zoo.devices.hardware import precision
from zoo.models.decoders.interface import LanguageModel
from zoo.report.samples import sample_section
from zoo.tasks.examples import seeded
from zoo.tasks.policy import PolicyData, PolicyTask, Reply, masked_mean, pad_replies, score_tokens
from zoo.tasks.reward_logs import caption, spreads, summary
from zoo.tasks.rewards import ARGUMENTS, Attempt, Question, Rewards, Scores, TrainerState, Verdict
from zoo.tasks.rows import RowRecipe
from zoo.tasks.task import Batch, DatasetInfo, Evaluation, NamedModel, scoring

LEAST_DEVIATION = 1e-4  # Added to that of the rewards.
IDLE_STEPS = 10  # If so many first steps have nothing to learn from, the user is told.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PromptData(PolicyData):
    WANTED = "rows that have a prompt"


@dataclass(frozen=True)
class RewardEval(EvalConfig):
    #: Samples in the report.
    samples: Annotated[int, Range(0, 50)] = 5

    RESUMABLE = ("samples",)


@dataclass(frozen=True)
class RewardRecipe(RowRecipe):
    data: PromptData
    eval: RewardEval


class GRPO(PolicyTask[Question]):
    """An example of a batch is a reply. A rollout is the replies of a step, which are sampled
    together and trained on for `num_iterations` steps."""

    @dataclass(frozen=True)
    class Settings:
        #: Reward functions, as `FILE.py:NAME`.
        reward: str | tuple[str, ...] = ()
        #: A weight for each reward. The default is 1.
        reward_weights: tuple[float, ...] = ()
        #: Replies in a group.
        num_generations: Annotated[int, Range(2)] = 8
        #: Tokens at which a reply is cut.
        max_completion_length: Positive = 512
        #: The temperature of sampling.
        temperature: Annotated[float, Range(0.01, 100)] = 1.0
        #: Sample from the likeliest tokens that make up this share.
        top_p: Annotated[float, Range(1e-6, 1)] = 1.0
        #: Sample from so many of the likeliest tokens. 0 is all.
        top_k: Count = 0
        #: Replies decoded at once. `--dry-run` does not count their cache.
        slots: Positive = 64
        #: Steps on the same replies.
        num_iterations: Positive = 1
        #: How far below 1 a token's ratio is clipped.
        epsilon: Fraction = 0.2
        #: How far above, if that differs.
        epsilon_high: Amount | None = None
        #: The weight of the KL divergence. With 0, no reference is loaded.
        beta: Amount = 0.0
        #: `dapo` averages a step's tokens and `grpo` each reply's; `dr_grpo` uses the limit.
        loss_type: Literal["dapo", "grpo", "dr_grpo"] = "dapo"
        #: The rewards whose standard deviation divides the advantages.
        scale_rewards: Literal["group", "batch", "none"] = "group"
        #: Leave cut replies out of the loss.
        mask_truncated_completions: bool = False

    Recipe = RewardRecipe
    config: RewardRecipe
    needs = ("prompt",)
    monitor = "val_reward"
    headline = "reward"

    def __init__(self) -> None:
        super().__init__()
        self._rollout: Arrays = {}  # Each has a row for each reply.
        self._columns: dict[str, str] = {}  # Of all rows: each one's spelling, by its name.
        self._has_learnt = False

    @classmethod
    def settle(cls, config: Any) -> Any:
        step, group = config.train.examples_per_step, config.task.arguments["num_generations"]
        if step % group:
            raise ZooError(
                f"a step of {step:,} replies is not whole groups of {group:,}. Make --batch-size "
                "times --accumulate a multiple of task.num_generations."
            )
        return super().settle(config)

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor | int]:
        settings, counted = self.settings, (batch["targets"] != IGNORED).float()
        advantage, tokens = batch["advantages"][:, None], counted.sum()
        scored = score_tokens(model, batch, settings.temperature)
        logps, penalty = scored.logps, scored.penalty
        ratios = (logps - batch.get("sampled_logps", logps.detach())).exp()
        above = settings.epsilon if settings.epsilon_high is None else settings.epsilon_high
        free, clipped = (
            ratios * advantage,
            ratios.clamp(1 - settings.epsilon, 1 + above) * advantage,
        )
        losses = -engine.minimum(free, clipped)
        self.log(entropy=masked_mean(scored.entropies(), counted))
        self.log(**_clip_logs(clipped < free, advantage, counted))
        if settings.beta:
            gap = self.reference_logps(model, batch, settings.temperature) - logps
            kl = (gap.exp() - gap - 1) * ratios
            losses = losses + settings.beta * kl
            self.log(kl=masked_mean(kl, counted))
        sums = (losses * counted).sum(1)
        if settings.loss_type == "grpo":
            sums = sums / counted.sum(1).clamp(min=1)
        elif settings.loss_type == "dr_grpo":
            sums = sums / settings.max_completion_length
        items = tokens if settings.loss_type == "dapo" else len(sums)
        if penalty is None:
            return sums.sum(), items
        self.log(router_loss=penalty)
        return sums.sum() + penalty * items, items

    def batch(self, epoch: int, index: int) -> Batch:
        train = self.config.train
        step, part = divmod(index, train.accumulate)
        number, iteration = divmod(step, self.settings.num_iterations)
        if not (iteration or part):
            self._roll_out(epoch, number)
        elif not self._rollout:  # The run was resumed between two iterations.
            self._rollout = {name: each.numpy() for name, each in self._kept.items()}
        self.log_totals(num_tokens=0 if iteration or part else int(self._rollout["real"].sum()))
        return self.placement.batch(self._part(self._rollout, part))

    def example_batch(self) -> Batch:
        """The longest, with nothing sampled."""
        size = self.config.train.batch_size
        arrays = pad_replies([Reply(np.zeros(self.context, np.int32), 1)] * size, self.context)
        return self.placement.batch({**arrays, "advantages": np.zeros(size, np.float32)})

    def evaluate(self, model: nn.Module, final: bool) -> Evaluation:
        """It samples as training does, with the same random numbers each time."""
        questions = [self.validation_data()[n] for n in self._validation_examples.indices]
        if not questions:
            return Evaluation({}, 0)
        size, group = self.settings.slots, self.settings.num_generations
        starts = scoring(range(0, len(questions), size))
        attempts = [x for n in starts for x in self._attempt(questions[n : n + size], [0, n])]
        verdict = self._score(attempts, [0])
        metrics = {f"val_{n}": x for n, x in summary(attempts, verdict, group).items()}
        shown = [
            (self.tokenizer.decode(asked.tokens), f"{reply.text}\n\n{caption(verdict, n * group)}")
            for n, (asked, reply) in enumerate(attempts[::group][: self.config.eval.samples])
        ]
        sections = {"Samples": sample_section(shown)} if shown else {}
        sample, details = "".join(shown[0] if shown else ()), {"reward": metrics["val_reward"]}
        return Evaluation(metrics, len(questions), sections, sample, details)

    def read(self, row: Row) -> Question | None:
        prompt = read_prompt(row.fields, self.ledger)
        if taken := [name for name in ARGUMENTS if name in row.fields]:
            raise RowError(
                f"a reward's own {taken[0]} would hide the column of that name. Give it another, "
                f"as with --column given={taken[0]}"
            )
        self._columns |= {name.lower(): name for name in row.spellings if name.lower() != "prompt"}
        tokens = self.encode(prompt)
        return Question(row, prompt, tokens) if len(tokens) < self.context else None

    def subject(self, example: Question) -> tuple[int, ...]:
        return tuple(example.tokens)

    def dataset_info(self, download: bool) -> DatasetInfo:
        names, settings = list(self._rewards.functions), self.settings
        info = super().dataset_info(download)
        self._rewards.check(list(self._columns.values()))
        longest = self.context - settings.max_completion_length
        if count := sum(len(each.tokens) > longest for side in self._sides for each in side):
            log.warning(
                f"Prompts whose replies the --context of {self.context:,} tokens cuts before "
                f"task.max_completion_length does: {count:,}."
            )
        replies = info.train_examples * settings.num_generations
        size = filled(replies, self.config.train.examples_per_step) * settings.num_iterations
        return replace(info, epoch_size=size, details={**info.details, "rewards": names})

    def frozen_models(self) -> Mapping[str, nn.Module | NamedModel]:
        return super().frozen_models() if self.settings.beta else {}

    def begin(self, model: nn.Module) -> None:
        super().begin(model)
        self._model, self._rollout = cast(LanguageModel, model), {}
        self._has_learnt = self.progress.step > 0
        vars(self).pop("_sampler", None)

    def state(self) -> dict[str, Tensor]:
        return self._kept if self.settings.num_iterations > 1 else {}

    def _roll_out(self, epoch: int, number: int) -> None:
        train, settings, known = self.config.train, self.settings, self._train_examples.indices
        count = train.examples_per_step // settings.num_generations
        chosen = known[epoch_order(len(known), count, train.seed, epoch)[number * count :][:count]]
        seed = [train.seed, epoch, number, 1]
        attempts = self._attempt([self.train_data()[each] for each in chosen], seed)
        verdict = self._score(attempts, seed)
        self.log(**summary(attempts, verdict, settings.num_generations))
        self.log(**spreads(attempts, verdict))
        replies = [
            Reply(np.array(x.tokens + y.tokens, np.int32), len(x.tokens)) for x, y in attempts
        ]
        rollout = pad_replies(replies, self.context)
        if settings.mask_truncated_completions:
            rollout["targets"][[reply.is_cut for _, reply in attempts]] = IGNORED
        groups = verdict.sums.reshape(count, -1)
        rollout["advantages"] = (
            advantages(groups, settings.scale_rewards).astype(np.float32).ravel()
        )
        self._warn_if_idle(rollout)
        if settings.num_iterations > 1:
            found = (
                self._infer(self._model, self._part(rollout, n)) for n in range(train.accumulate)
            )
            wide = [np.pad(each, [(0, 0), (0, self.context - each.shape[1])]) for each in found]
            rollout["sampled_logps"] = np.concatenate(wide)
            for name, kept in self._kept.items():
                kept.copy_(engine.tensor(rollout[name], device="cpu")).realize()
        self._rollout = rollout

    def _warn_if_idle(self, rollout: Arrays) -> None:
        is_counted = (rollout["targets"] != IGNORED).any(1)
        self._has_learnt |= bool(rollout["advantages"][is_counted].any())
        step, due = self.progress.step, min(IDLE_STEPS, self.progress.steps)
        if not self._has_learnt and step < due <= step + self.settings.num_iterations:
            cause = (
                "Each group's rewards have been equal. Check the reward, or give easier prompts."
                if is_counted.any()
                else "The replies are cut, and so left out. Raise task.max_completion_length."
            )
            log.warning(f"No step so far has had anything to learn from. {cause}")

    def _part(self, rollout: Arrays, number: int) -> Arrays:
        """One of a step's batches, with little padding."""
        size = self.config.train.batch_size
        rows = {name: each[number * size :][:size] for name, each in rollout.items()}
        length = padded_length(int(rows["real"].sum(1).max()), self.context)
        return {name: each[:, :length] if each.ndim > 1 else each for name, each in rows.items()}

    def _outputs(self, model: nn.Module, batch: Batch) -> Tensor:
        return score_tokens(model, batch, self.settings.temperature).logps

    def _attempt(self, questions: Sequence[Question], seed: list[int]) -> list[Attempt]:
        settings, train, stops = self.settings, self.config.train, self.tokenizer.stop_texts
        number = int(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])
        sampling = Sampling(settings.temperature, settings.top_k or None, settings.top_p, number)
        prompts = [(each.tokens, stops if each.is_chat else ()) for each in questions]
        group = settings.num_generations
        with precision(train.device, train.dtype):
            replies = self._sampler.sample(prompts, group, settings.max_completion_length, sampling)
        return [(questions[place // group], reply) for place, reply in enumerate(replies)]

    def _score(self, attempts: list[Attempt], seed: list[int]) -> Verdict:
        """Every rank has sampled the same replies, and the first scores them."""
        columns, group = list(self._columns.values()), self.settings.num_generations
        state = TrainerState(self.progress.step, self.progress.steps, self.progress.epoch)
        with seeded(seed):
            work = partial(self._rewards, attempts, group, columns, state)
            return ranks.by_first(work, RewardError)

    @cached_property
    def _rewards(self) -> Rewards:
        names = self.settings.reward
        listed = [names] if isinstance(names, str) else names
        return Rewards(listed, self.settings.reward_weights, self.config.code)

    @cached_property
    def _sampler(self) -> GroupSampler:
        longest = max(len(each.tokens) for side in self._sides for each in side)
        context = min(longest + self.settings.max_completion_length, self.context)
        slots = min(self.settings.slots, self.config.train.examples_per_step)
        return GroupSampler(self._model, self.tokenizer, context, slots)

    @cached_property
    def _kept(self) -> dict[str, Tensor]:
        """The rollout, for a checkpoint between two of its iterations."""
        shape = self.config.train.examples_per_step, self.context
        blank = {name: np.zeros(shape, np.int32) for name in ("tokens", "targets", "real")}
        sums: Arrays = {"sampled_logps": np.zeros(shape, np.float32)}
        sums["advantages"] = np.zeros(shape[0], np.float32)
        return {name: engine.tensor(x, device="cpu") for name, x in {**blank, **sums}.items()}


def advantages(rewards: Scores, scale: str) -> Scores:
    """Of rewards [prompt, reply]. A group whose rewards are equal has exactly none, since Adam
    would make a whole step of the mean's rounding."""
    centred = (rewards - rewards.mean(1, keepdims=True)) * (np.ptp(rewards, 1, keepdims=True) > 0)
    if scale == "none":
        return np.asarray(centred)
    deviation = rewards.std(1 if scale == "group" else None, ddof=1, keepdims=True)
    return np.asarray(centred / (deviation + LEAST_DEVIATION))


def _clip_logs(is_clipped: Tensor, advantage: Tensor, counted: Tensor) -> dict[str, Tensor]:
    """The shares of all tokens, and the extremes among the replies that have any."""
    low, high = (is_clipped & side for side in (advantage < 0, advantage > 0))
    lengths = counted.sum(1)
    lows, highs = ((each * counted).sum(1) / lengths.clamp(min=1) for each in (low, high))
    return {
        "clip_ratio/region_mean": masked_mean(is_clipped, counted),
        "clip_ratio/low_mean": masked_mean(low, counted),
        "clip_ratio/high_mean": masked_mean(high, counted),
        "clip_ratio/low_min": engine.where(lengths > 0, lows, lows.max()).min(),
        "clip_ratio/high_max": highs.max(),
    }
