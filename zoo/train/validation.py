"""Validates a model between steps, keeps the weights that scored best, and counts the patience."""

import logging
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, NamedTuple

import engine
from engine import nn
from zoo.base.errors import NotFiniteError, ZooError, suggest
from zoo.config.schema import Config
from zoo.config.step_schedule import StepSchedule
from zoo.devices import ranks
from zoo.devices.placement import is_sharded
from zoo.files.tensor_file import DamagedFileError
from zoo.report.summary import number
from zoo.runs import checkpoint
from zoo.runs.folder import Record, RunFolder
from zoo.tasks.task import DatasetInfo, Evaluation, Task
from zoo.train import notes
from zoo.train.pretrained import changing_weights

CLEARLY_WORSE = 0.02  # of the best score
# The words by which a score's name tells its goal.
_MINIMIZED = "loss|errors?|perplexity|ppl|r?mse|mae|mape|kl|nll|wer|cer"
_MAXIMIZED = (
    "acc|accuracy|f1|precision|recall|match|auc|dice|iou|mrr|rewards?|pearson|spearman|r2|bleu"
)

log = logging.getLogger(__name__)


class _Best(NamedTuple):
    step: int
    score: float


class Validation:
    """The patience follows the checkpoints, so a resumed run stops where an unbroken one does.

    The best weights follow their own file, which may be newer than the last checkpoint.
    """

    def __init__(
        self,
        config: Config,
        task: Task,
        model: nn.Module,
        schedule: StepSchedule,
        dataset: DatasetInfo,
    ) -> None:
        self._config, self._task, self._model, self._schedule = config, task, model, schedule
        self._data = notes.data_note(dataset, config.data)["validation"]
        self._monitor = config.eval.monitor or task.monitor
        self._aim = {"monitor": self._monitor, "goal": config.eval.goal}
        self.latest: Evaluation | None = None  # Once the run is over, that of its model.
        self.best: _Best | None = None  # Of the weights in the folder's `best`.
        self._is_final = False
        self._initial: dict[str, float] = {}  # The scores of the model that fine-tuning began with.
        self._to_beat: float | None = None
        self._misses = 0  # Validations in a row that have not beaten it.

    @property
    def is_out_of_patience(self) -> bool:
        return 0 < self._config.train.patience <= self._misses

    @cached_property
    def _sign(self) -> int:
        """1 if lower is better. A name's last telling word decides, as in `reward_loss`."""
        goal, words = self._config.eval.goal, self._monitor.partition("/")[0].lower()
        told = re.findall(f"(?<![a-z])(?:({_MINIMIZED})|{_MAXIMIZED})(?![a-z])", words)
        if goal == "auto" and not told:
            raise ZooError(
                f"is a lower or a higher {self._monitor} better? Say so with "
                "--set eval.goal=min or --set eval.goal=max."
            )
        is_lower = bool(told[-1]) if goal == "auto" else goal == "min"
        return 1 if is_lower else -1

    def is_due(self, step: int) -> bool:
        settings, schedule = self._config.eval, self._schedule
        spread = settings.times and math.ceil(schedule.steps / settings.times)
        usual = spread, schedule.steps_in(settings.every_epochs)
        intervals = (settings.every_steps,) if settings.every_steps else usual
        return any(schedule.falls_on(step, interval) for interval in intervals)

    def evaluate(self, final: bool) -> Evaluation:
        """It draws the same random numbers each time, and none of those that the steps draw."""
        modes = [(module, module.training) for module in self._model.modules()]
        random = engine.get_rng_state()
        self._model.eval()
        engine.manual_seed(0)
        try:
            evaluation = ranks.from_first(self._task.evaluate(self._model, final))
        finally:
            engine.set_rng_state(random)
            for module, training in modes:
                module.training = training
        if spoilt := [name for name, each in evaluation.metrics.items() if not math.isfinite(each)]:
            raise NotFiniteError(f"the validation's {spoilt[0]} is NaN or infinite.")
        return evaluation

    def check_monitor(self) -> None:
        """Only an evaluation tells a task's scores, and the first may be hours away."""
        if self._monitor != self._task.monitor:
            is_final = not any(map(self.is_due, range(1, self._schedule.steps)))
            with suppress(NotFiniteError):  # New weights may well score so.
                if self._score(self.evaluate(is_final).metrics) is not None:
                    best = "lowest" if self._sign > 0 else "highest"
                    log.info(f"The best weights are those with the {best} {self._monitor}.")

    def validate(self, step: int, folder: RunFolder) -> dict[str, float]:
        """Scores the weights after `step`, and stores them if none have scored better."""
        self._is_final = step == self._schedule.steps
        self.latest = self.evaluate(self._is_final)
        metrics = self.latest.metrics
        if metrics and not self._is_final:
            scores = ", ".join(f"{name} {number(value)}" for name, value in metrics.items())
            log.info("step %d: %s", step, scores)
        if step == 0:
            names = dict.fromkeys(("val_loss", self._monitor, self._task.headline))
            found = {**self.latest.details, **metrics}
            self._initial = {f"initial_{name}": found[name] for name in names if name in found}
        if (score := self._score(metrics)) is not None:
            if self._beats(score, self._to_beat):
                self._to_beat, self._misses = score, 0
            else:
                self._misses += 1
            if self._beats(score, self.best and self.best.score):
                self._store(_Best(step, score), folder)
        return metrics

    def finish(self, step: int, folder: RunFolder) -> int:
        """Gives the model the weights that the run ends with, and returns their step."""
        if step < self._schedule.steps:
            log.info(f"Stopping at step {step:,}: {self._misses:,} validations were no better.")
        if self.best and self.best.step != step and self._config.train.keeps_best:
            checkpoint.restore(self._weights(), folder.load_weights(folder.best), folder.best)
            step, self._is_final = self.best.step, False
            whose = f"of step {step:,}" if step else "that it began with"
            log.info(f"The run's model is the one {whose}, which had the best {self._monitor}.")
        if not (self.latest and self._is_final):
            self.latest = self.evaluate(final=True)
        score = self._score(self.latest.metrics)
        if self.best and score is not None and not self._config.train.keeps_best:
            self._warn_if_worse(score, self.best, folder)
        return step

    def results(self, step: int) -> dict[str, Any]:
        latest, best = self.latest, self.best
        is_early = self.is_out_of_patience and step < self._schedule.steps
        return {
            **({**latest.metrics, **latest.details} if latest else {}),
            **self._initial,
            **({"best_step": best.step, f"best_{self._monitor}": best.score} if best else {}),
            **({"stopped_early": True} if is_early else {}),
        }

    def note(self) -> Record:
        """For a checkpoint."""
        patience = [self._to_beat, self._misses]
        return {"initial": self._initial, "patience": patience, **self._aim}

    def resume(self, note: Record) -> None:
        """New validation data, or another monitor, starts a new count."""
        self._initial = note.get("initial", {})
        if self._compares(note):
            self._to_beat, self._misses = note.get("patience", (None, 0))

    def find_best(self, folder: RunFolder) -> None:
        """Takes up the best weights of a run that is resumed, and scores them anew if need be."""
        if not ranks.from_first(folder.best.exists()):
            return
        try:
            weights, note = checkpoint.load(folder.best)
        except DamagedFileError as error:
            log.warning("%s The next validation replaces it.", error)
            return
        if not (type(note.get("step")) is int and type(note.get("score")) is float):
            raise notes.not_ours(folder.best)
        if self._compares(note):
            self.best = _Best(note["step"], note["score"])
            return
        with self._weights_put_back():
            checkpoint.restore(self._weights(), weights, folder.best)
            if (score := self._score(self.evaluate(final=False).metrics)) is not None:
                self._store(_Best(note["step"], score), folder)

    def _compares(self, note: Record) -> bool:
        """Whether the note's score is the same one, on the same data."""
        is_same_score = all(note.get(key, each) == each for key, each in self._aim.items())
        return bool(is_same_score and note.get("validation") == self._data)

    def _score(self, metrics: Mapping[str, float]) -> float | None:
        is_needed = self._config.eval.monitor or self._config.train.keeps_best
        if is_needed and metrics and self._monitor not in metrics:
            raise ZooError(
                f"this task has no score named {self._monitor!r} to choose weights by. Name one "
                f"with --monitor. {suggest(self._monitor, metrics)}"
            )
        return float(metrics[self._monitor]) if self._monitor in metrics else None

    def _beats(self, score: float, other: float | None) -> bool:
        return self._sign * score < (math.inf if other is None else self._sign * other)

    def _store(self, best: _Best, folder: RunFolder) -> None:
        note = {"step": best.step, "score": best.score, "validation": self._data}
        checkpoint.save(folder.best, self._weights(), **self._aim, **note)
        self.best = best

    def _warn_if_worse(self, score: float, best: _Best, folder: RunFolder) -> None:
        if self._sign * (score - best.score) > CLEARLY_WORSE * abs(best.score):
            log.warning(
                f"The last weights have a {self._monitor} of {number(score)}, and those of step "
                f"{best.step:,} had {number(best.score)}. They are in {folder.best}, which every "
                "command takes as a model. `--resume --keep-best` makes them the run's."
            )

    def _weights(self) -> checkpoint.Tensors:
        return changing_weights(self._model, self._config)

    @contextmanager
    def _weights_put_back(self) -> Iterator[None]:
        weights = {name: each.detach() for name, each in self._weights().items()}
        copies = {n: (x if is_sharded(x) else x.cpu()).clone() for n, x in weights.items()}
        engine.realize(*copies.values())
        yield
        checkpoint.restore(self._weights(), copies, "the model")
