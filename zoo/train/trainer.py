"""The trainer: takes a recipe's steps, and logs, evaluates and saves between them."""

import logging
import math
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

import engine
from engine import Tensor, distributed
from zoo.config.schema import Config
from zoo.devices import ranks
from zoo.devices.placement import Placement
from zoo.errors import NotFiniteError, ZooError
from zoo.runs import checkpoint, timing
from zoo.runs.folder import SHARE_THE_FOLDER, Record, RunFolder
from zoo.tasks.task import DatasetInfo, Evaluation, Task
from zoo.train import notes
from zoo.train.groups import OptimizerGroups
from zoo.train.pretrained import changing_weights, frozen_weights, load_pretrained
from zoo.train.progress import ProgressBar, Stopwatch
from zoo.train.signals import StopRequest
from zoo.train.step import TrainStep
from zoo.train.step_schedule import StepSchedule
from zoo.train.tracing import StepTrace

# Reading a loss waits for the device, so losses are read in bunches about this far apart.
READ_SECONDS = 0.25
MAX_UNREAD_STEPS = 100

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Launched:
    """A step that the device may not have finished."""

    step: int
    rate: float
    loss: Tensor


class Trainer:
    """Everything that a step depends on is in `tensors()` or follows from the step's number."""

    def __init__(
        self,
        config: Config,
        task: Task,
        schedule: StepSchedule,
        placement: Placement,
        dataset_info: DatasetInfo,
    ) -> None:
        self.config, self.task, self.schedule = config, task, schedule
        self.placement, self._dataset = placement, dataset_info
        self._initial: dict[str, float] = {}  # The loss of the model that fine-tuning began with.
        self._is_pretrained = False  # With no new head, whose loss would say nothing.
        engine.manual_seed(config.train.seed)
        self.model = placement.place(task.build_model())
        self.groups = OptimizerGroups(self.model, config, schedule)
        optimizers = list(self.groups.optimizers.values())
        self._train_step = TrainStep(
            self.model, task.loss, optimizers, config.train, config.loss.reduction
        )
        self.step = 0
        self.saved_step = 0
        self.evaluation: Evaluation | None = None
        self._unread: list[_Launched] = []
        self._loss = math.nan
        self._clock = Stopwatch()
        self._start = (0, 0.0)  # The step and the clock when this process began to train,
        self._warm = (0, 0.0)  # when its first step, which compiles, had ended,
        self._latest = (0, 0.0)  # and when the device was last waited for.
        self._saved_seconds = 0.0

    def tensors(self) -> checkpoint.Tensors:
        scaler = self._train_step.scaler
        return {
            **checkpoint.with_prefix("model", changing_weights(self.model, self.config)),
            **checkpoint.with_prefix("optimizer", self.groups.tensors()),
            **checkpoint.with_prefix("loss_scale", scaler.tensors() if scaler else {}),
        }

    def start(self, folder: RunFolder | None = None) -> None:
        """Continues from the folder's newest checkpoint if there is one, or else begins."""
        newest = folder and folder.load_checkpoint()
        frozen = frozen_weights(self.model, self.config)
        has_base = bool(frozen and folder and folder.base.exists())
        ranks.check_alike((newest and newest[2], has_base), "checkpoint", SHARE_THE_FOLDER)
        if folder and has_base:
            checkpoint.restore(frozen, folder.load_weights(folder.base), folder.base)
        elif frozen or (self.config.finetune.model and not newest):
            self._is_pretrained = load_pretrained(self.model, self.config, self.placement)
        if not (folder and newest):
            self.task.initialize(self.model)
        else:
            path, saved, note = newest
            if not (notes.is_ours(note) and "random" in saved):
                raise ZooError(f"{path} is not a checkpoint that `zoo train` wrote. Remove it.")
            if note["step"] > self.schedule.steps:
                raise ZooError(
                    f"the run is at step {note['step']} already, and cannot end at step "
                    f"{self.schedule.steps}. Raise --steps or --epochs."
                )
            notes.check_data(note, path, self._dataset, self.config.data)
            self._initial = note.get("initial", {})
            engine.set_rng_state(saved.pop("random").read("cpu"))
            checkpoint.restore(self.tensors(), saved, path)
            self.step = self.saved_step = note["step"]
            self._loss = note["train_loss"]
            noted: float = note.get("seconds", 0.0)  # Where zoo 0.1.0 kept them.
            self._saved_seconds = timing.read(folder.timing).get(self.step, noted)
            log.info("Resuming at step %d of %d.", self.step, self.schedule.steps)
        engine.realize(*self.tensors().values(), *frozen.values())

    def advance(self) -> Tensor:
        """Launches the next step, and returns its loss without waiting for it."""
        rate = self.groups.set_rates(self.step)
        positions = self.schedule.batches(self.step)
        with engine.tune(self.config.train.tune):
            loss = self._train_step(self._batch(*position) for position in positions)
        self.step += 1
        self._unread.append(_Launched(self.step, rate, loss))
        return loss

    def fit(self, folder: RunFolder, stop: StopRequest, profile: bool = False) -> None:
        """Trains until the last step or a request to stop, and saves a checkpoint either way."""
        if self._is_pretrained and self.step == 0:
            self._score_pretrained()
        self._clock = Stopwatch(self._saved_seconds)
        self._start = self._warm = self._latest = (self.step, self._saved_seconds)
        last = self.schedule.steps
        bar = ProgressBar(self.step, last, self.config.train.examples_per_step)
        traced = folder.trace if profile and ranks.is_first() else None
        with closing(bar), closing(StepTrace(traced)) as trace:
            while self.step < last:
                trace.before_step()
                try:
                    self.advance()
                except ZooError:  # Of reading a batch: the steps before it are sound.
                    self._keep_steps(folder)
                    raise
                trace.after_step()
                stopping, saving, reading = self._agree(stop)
                if (evaluating := self._is_evaluation_due()) or saving or reading:
                    records = self._read()
                    epoch = math.ceil(records[-1]["epoch"])
                    bar.show(self.step, epoch, self._loss, self._items_per_second())
                    with self._clock.paused():
                        try:
                            self._record(folder, records, evaluating)
                        except NotFiniteError:
                            raise
                        except Exception:  # Of the evaluation: the steps are sound.
                            self._keep_steps(folder)
                            raise
                        if saving:
                            self._save(folder)
                if stopping:
                    return
        if self.evaluation is None:  # The run had no steps left to take.
            self.evaluation = self.evaluate(final=True)

    def evaluate(self, final: bool) -> Evaluation:
        self.model.eval()
        try:
            return self.task.evaluate(self.model, final)
        finally:
            self.model.train()

    def results(self) -> dict[str, Any]:
        first_step = self._warm[1] - self._start[1]
        speed = self._items_per_second() or self._cold_speed(first_step)
        data = self.config.data  # Other sequences have lengths of their own.
        tokens = data.context if data.is_text or data.name == "masked_text" else 0
        results = {
            "steps": self.step,
            "train_loss": self._loss if math.isfinite(self._loss) else None,
            **(self.evaluation.metrics if self.evaluation else {}),
            **(self.evaluation.counts if self.evaluation else {}),
            **self._initial,
            "seconds": self._latest[1],
            "first_step_seconds": first_step or None,
            "items_per_second": speed,
            "tokens_per_second": (speed and speed * tokens) or None,
            "device": self.config.train.device,
            **self.config.train.spread,
            "dtype": self.config.train.dtype,
        }
        return {name: value for name, value in results.items() if value is not None}

    def _batch(self, epoch: int, index: int) -> Any:
        try:
            return self.task.batch(epoch, index)
        except OSError as error:  # Such as a cache that was cleared, or a disk that has gone.
            raise ZooError(f"cannot read the training data: {error}.") from error

    def _keep_steps(self, folder: RunFolder) -> None:
        """Before an error ends the run. Under MPI, the other ranks would not join in."""
        if distributed.get_world_size() == 1 and self.step > self.saved_step:
            if self._unread:
                self._record(folder, self._read(), evaluating=False)
            self._save(folder)
            log.info(f"Saved a checkpoint of step {self.step:,}, which --resume continues from.")

    def _score_pretrained(self) -> None:
        if metrics := self.evaluate(final=False).metrics:
            self._initial = {"initial_val_loss": metrics["val_loss"]}
            self._log_scores(metrics)

    def _log_scores(self, metrics: dict[str, float]) -> None:
        scores = ", ".join(f"{name} {value:.4f}" for name, value in metrics.items())
        log.info("step %d: %s", self.step, scores)

    def _items_per_second(self) -> float | None:
        steps, seconds = self._latest[0] - self._warm[0], self._latest[1] - self._warm[1]
        return steps * self.config.train.examples_per_step / seconds if steps else None

    def _cold_speed(self, seconds: float) -> float | None:
        """All that a run of one step can say."""
        return self.config.train.examples_per_step / seconds if seconds else None

    def _agree(self, stop: StopRequest) -> tuple[bool, bool, bool]:
        """Whether to stop, to save and to read losses. Ranks differ in their signals and clocks."""
        wishes = stop.signal, self._is_save_due(), self._is_read_due()
        signals, saves, reads = zip(*distributed.all_gather_object(wishes), strict=True)
        stop.agreed = next(filter(None, signals), None)
        return stop.agreed is not None, stop.agreed is not None or saves[0], reads[0]

    def _is_read_due(self) -> bool:
        speed = self._items_per_second() or 0
        steps = READ_SECONDS * speed / self.config.train.examples_per_step
        return len(self._unread) >= min(steps, MAX_UNREAD_STEPS)

    def _is_evaluation_due(self) -> bool:
        settings, schedule = self.config.eval, self.schedule
        spread = settings.times and math.ceil(schedule.steps / settings.times)
        return self._falls_on(spread) or self._falls_on(schedule.steps_in(settings.every_epochs))

    def _is_save_due(self) -> bool:
        train = self.config.train
        overdue = 0 < train.checkpoint_seconds <= self._clock.seconds - self._saved_seconds
        return overdue or self._falls_on(train.checkpoint_every)

    def _falls_on(self, interval: int) -> bool:
        return self.step == self.schedule.steps or (interval > 0 and self.step % interval == 0)

    def _read(self) -> list[Record]:
        """Waits for the launched steps, and returns a record of each."""
        records: list[Record] = [
            {
                "step": launched.step,
                "epoch": round(launched.step / self.schedule.steps_per_epoch, 6),
                "train_loss": launched.loss.item(),
                "lr": launched.rate,
            }
            for launched in self._unread
        ]
        self._unread.clear()
        self._latest = (self.step, self._clock.seconds)
        if self._warm == self._start:
            self._warm = self._latest
        self._loss = records[-1]["train_loss"]
        return records

    def _record(self, folder: RunFolder, records: list[Record], evaluating: bool) -> None:
        """Logs the steps up to the first whose loss is not finite, and raises for that one."""
        logged = []
        try:
            for record in records:
                step, loss = record["step"], record["train_loss"]
                if not math.isfinite(loss):
                    self.step, self._loss = step, loss
                    raise NotFiniteError(f"the loss is {'NaN' if math.isnan(loss) else loss}.")
                if evaluating and step == self.step:
                    logged.append(record)
                    record.update(self._validate())
                elif step % self.config.train.log_every == 0:
                    logged.append(record)
        finally:
            folder.append_metrics(logged)

    def _validate(self) -> dict[str, float]:
        final = self.step == self.schedule.steps
        evaluation = self.evaluate(final)
        if final:
            self.evaluation = evaluation
        elif evaluation.metrics:
            self._log_scores(evaluation.metrics)
        return evaluation.metrics

    def _save(self, folder: RunFolder) -> None:
        tensors = self.tensors()
        # This step's update may have spoilt what its loss, computed before, does not yet show.
        spoilt = [name for name, tensor in tensors.items() if not _is_finite(tensor)]
        if name := ranks.from_any(spoilt[0] if spoilt else None):
            raise NotFiniteError(f"{name} holds NaN or infinity.")
        tensors["random"] = engine.get_rng_state()
        seconds = self._latest[1]
        note = {
            "train_loss": self._loss,
            **notes.data_note(self._dataset, self.config.data),
            "initial": self._initial,
        }
        folder.save_checkpoint(self.step, tensors, seconds, **note)
        self.saved_step, self._saved_seconds = self.step, seconds


def _is_finite(tensor: Tensor) -> bool:
    """Of what this process holds."""
    return all(np.isfinite(np.array(part)).all() for part in tensor.detach().shards())
