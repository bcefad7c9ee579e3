"""The training loop: takes a recipe's steps, and logs, evaluates and saves between them."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

import engine
from engine import Tensor, distributed, nn
from zoo.base.errors import NotFiniteError, RewardError, SharedError, ZooError
from zoo.config.schema import Config
from zoo.config.step_schedule import StepSchedule
from zoo.devices import ranks
from zoo.devices.placement import Placement
from zoo.loading.frozen import place_frozen
from zoo.loading.runs import restore_base
from zoo.models.decoders.experts import keep_experts_whole, sort_in_parts
from zoo.runs import checkpoint, timing
from zoo.runs.folder import SHARE_THE_FOLDER, Record, RunFolder
from zoo.tasks.task import DatasetInfo, Progress, Task
from zoo.train import notes
from zoo.train.diagnosis import diagnose, diagnose_update
from zoo.train.groups import OptimizerGroups
from zoo.train.memory import blank_batch, summed_outputs
from zoo.train.meter import Meter
from zoo.train.pretrained import changing_weights, frozen_weights, load_pretrained
from zoo.train.progress import ProgressBar
from zoo.train.signals import StopRequest
from zoo.train.step import StepBytes, TrainStep
from zoo.train.tracing import StepTrace
from zoo.train.validation import Validation

# Reading a loss waits for the device, so losses are read in bunches about this far apart.
READ_SECONDS = 0.25
MAX_UNREAD_STEPS = 100

Listener = Callable[[Sequence[Record]], None]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Launched:
    """A step that the device may not have finished."""

    step: int
    random: Tensor  # The generator's state before it, with which it can be taken again.
    loss: Tensor
    logs: dict[str, Tensor | float]


class Loop:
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
        is_linked = placement.count > 1 and not placement.is_dry
        self.link = {"link": distributed.link_name(placement.device)} if is_linked else {}
        engine.manual_seed(config.train.seed)
        self.model = placed_model(task)
        if not task.kinds:  # It may be, or hold, a model that was loaded in eval mode.
            self.model.train()
        self.frozen_checksums = place_frozen(task)
        self.groups = OptimizerGroups(self.model, config, schedule)
        optimizers = list(self.groups.optimizers.values())
        self._train_step = TrainStep(
            self.model,
            task.summed_loss,
            optimizers,
            config.train,
            config.loss.reduction,
            task.is_pure,
            placement,
        )
        self.validation = Validation(config, task, self.model, schedule, dataset_info)
        self.meter = Meter(config.train, placement, dataset_info.example_tokens)
        self.step = 0
        self.saved_step = 0
        self._is_pretrained = task.is_pretrained  # With no new head, whose loss would say nothing.
        self._unread: list[_Launched] = []
        self._is_reading = False  # A batch.
        self._loss = math.nan
        self._totals = Counter[str]()
        self._saved_seconds = 0.0
        self._listener: Listener = lambda records: None

    @property
    def is_over(self) -> bool:
        return self.step == self.schedule.steps or self.validation.is_out_of_patience

    def tensors(self) -> checkpoint.Tensors:
        scaler = self._train_step.scaler
        return {
            **checkpoint.with_prefix("model", changing_weights(self.model, self.config)),
            **checkpoint.with_prefix("optimizer", self.groups.tensors()),
            **checkpoint.with_prefix("loss_scale", scaler.tensors() if scaler else {}),
            **checkpoint.with_prefix("task", self.task.state()),
        }

    def needs(self) -> StepBytes:
        """For a dry run, in place of `start`."""
        self.task.begin(self.model)
        if (batch := self.task.example_batch()) is not None:
            is_host = self.placement.title == "cpu:0"  # Which stands for the default device.
            with engine.device(self.placement.device) if is_host else nullcontext():
                return self._train_step.needs(batch)
        blank = blank_batch(self.model, self.config, self.placement)
        return self._train_step.needs(blank, summed_outputs)

    def start(self, folder: RunFolder | None = None) -> None:
        """Continues from the folder's newest checkpoint if there is one, or else begins."""
        newest = folder and folder.load_checkpoint(together=True)
        frozen = frozen_weights(self.model, self.config)
        has_base = bool(frozen and folder and folder.has_base())
        ranks.check_alike((newest and newest[2], has_base), "checkpoint", SHARE_THE_FOLDER)
        if newest and newest[2].get("step") == 0:  # A new start gives the same, and its scores.
            newest = None
        if (frozen and not has_base) or (self.config.finetune.model and not newest):
            self._is_pretrained = load_pretrained(self.model, self.config, self.placement)
        if folder and has_base:
            restore_base(self.model, folder, self.placement)
        if not (folder and newest):
            self.task.initialize(self.model)
        else:
            path, saved, note = newest
            notes.check(note, path, self._dataset, self.task, self.schedule.steps)
            if "random" not in saved:
                raise notes.not_ours(path)
            engine.set_rng_state(saved.pop("random").read("cpu"))
            checkpoint.restore(self.tensors(), saved, path)
            self.step = self.saved_step = note["step"]
            self._loss, self._totals = note["train_loss"], Counter(note.get("totals", {}))
            self.validation.resume(note)
            noted: float = note.get("seconds", 0.0)  # Where zoo 0.1.0 kept them.
            self._saved_seconds = timing.read(folder.timing).get(self.step, noted)
            log.info("Resuming at step %d of %d.", self.step, self.schedule.steps)
        self.meter.begin(self.step, self._saved_seconds)
        engine.realize(*self.tensors().values(), *frozen.values())
        self._tell_progress()
        self.task.begin(self.model)

    def advance(self) -> Tensor:
        """Launches the next step, and returns its loss without waiting for it."""
        rate, random = self.groups.set_rates(self.step), engine.get_rng_state()
        positions = self.schedule.batches(self.step)
        self.task.take_logs()  # Any of an evaluation are not this step's.
        self.task.take_counts()
        with engine.tune(self.config.train.tune):
            loss = self._train_step(self._batch(*position) for position in positions)
        self.step += 1
        self._totals.update(self.task.take_counts())
        self._tell_progress()
        logs: dict[str, Tensor | float] = {
            **self.task.take_logs(),
            **self._totals,
            **self._train_step.logs,
            "lr": rate,
        }
        self._unread.append(_Launched(self.step, random, loss, logs))
        return loss

    def fit(
        self, folder: RunFolder, stop: StopRequest, listener: Listener, profile: bool = False
    ) -> None:
        """Trains until the run is over or asked to stop, and saves a checkpoint either way."""
        self._listener = listener
        self.validation.find_best(folder)
        if self._is_pretrained and self.step == 0:
            try:
                self.validation.validate(0, folder)
            except RewardError as error:
                self._keep_steps(folder, error)
                raise
        elif self.step == 0:
            self.validation.check_monitor()
        bar = ProgressBar(self.step, self.schedule.steps, self.config.train.examples_per_step)
        traced = folder.trace if profile and ranks.is_first() else None
        with self.meter.running(), closing(bar), closing(StepTrace(traced)) as trace:
            while not (self.is_over or stop.agreed):
                trace.before_step()
                try:
                    self.advance()
                except Exception as error:  # If it is a batch's, the steps before it are sound.
                    if self._is_reading or isinstance(error, ZooError):
                        self._keep_steps(folder, error)
                    raise
                trace.after_step()
                self._between_steps(folder, stop, bar)

    def results(self) -> dict[str, Any]:
        results = {
            "steps": self.step,
            "train_loss": self._loss if math.isfinite(self._loss) else None,
            **self.validation.results(self.step),
            **self.meter.results(),
            "device": self.config.train.device,
            **self.config.train.spread,
            **self.link,
            "dtype": self.config.train.dtype,
        }
        return {name: value for name, value in results.items() if value is not None}

    def _tell_progress(self) -> None:
        epoch = self.step / self.schedule.steps_per_epoch
        self.task.progress = Progress(self.step, self.schedule.steps, epoch)

    def _between_steps(self, folder: RunFolder, stop: StopRequest, bar: ProgressBar) -> None:
        saving, reading = self._agree(stop)
        if not ((validating := self.validation.is_due(self.step)) or saving or reading):
            return
        self._unread[-1].loss.item()  # Waits for the device.
        self.meter.mark(self.step)
        with self.meter.paused():
            try:
                self._record(folder, validating, bar)
            except NotFiniteError:
                raise
            except Exception as error:  # Of the evaluation or a logger: the steps are sound.
                self._keep_steps(folder, error)
                raise
            if saving or self.is_over:
                self._save(folder)

    def _batch(self, epoch: int, index: int) -> Any:
        self._is_reading = True
        try:
            batch = self.task.batch(epoch, index)
        except OSError as error:  # Such as a cache that was cleared, or a disk that has gone.
            raise ZooError(f"cannot read the training data: {error}.") from error
        self._is_reading = False
        return batch

    def _keep_steps(self, folder: RunFolder, error: Exception) -> None:
        """Before an error ends the run. Under MPI, only ranks that have met it would join in."""
        all_join = distributed.get_world_size() == 1 or isinstance(error, SharedError)
        is_due = self.step > self.saved_step or (not self.step and isinstance(error, RewardError))
        if all_join and is_due:
            if self._unread:
                self.meter.mark(self.step)
                self._record(folder, validating=False)
            self._save(folder)
            log.info(f"Saved a checkpoint of step {self.step:,}, which --resume continues from.")

    def _agree(self, stop: StopRequest) -> tuple[bool, bool]:
        """Whether to save and to read losses. Ranks differ in their signals and clocks."""
        wishes = stop.signal, self._is_save_due(), self._is_read_due()
        signals, saves, reads = zip(*distributed.all_gather_object(wishes), strict=True)
        stop.agreed = next(filter(None, signals), None)
        return stop.agreed is not None or saves[0], reads[0]

    def _is_read_due(self) -> bool:
        speed = self.meter.items_per_second or 0
        steps = READ_SECONDS * speed / self.config.train.examples_per_step
        return len(self._unread) >= min(steps, MAX_UNREAD_STEPS)

    def _is_save_due(self) -> bool:
        train = self.config.train
        overdue = 0 < train.checkpoint_seconds <= self.meter.seconds - self._saved_seconds
        return overdue or self.schedule.falls_on(self.step, train.checkpoint_every)

    def _record(self, folder: RunFolder, validating: bool, bar: ProgressBar | None = None) -> None:
        """Logs the launched steps up to the first that was not finite, and raises for that one."""
        unread, self._unread, records = self._unread, [], []
        try:
            for launched in unread:
                record = self._read(launched)
                is_last = launched is unread[-1]
                if is_last and bar:
                    epoch = math.ceil(record["epoch"])
                    bar.show(self.step, epoch, self._loss, self.meter.items_per_second)
                if is_last and validating:
                    records.append(record)
                    record.update(self.validation.validate(self.step, folder))
                elif launched.step % self.config.train.log_every == 0:
                    records.append(record)
        finally:
            folder.append_metrics(records)
        if records and (speed := self.meter.lap(force=validating)):
            folder.append_speed({"step": records[-1]["step"], **speed})
            records[-1] = records[-1] | speed
        self._listener(records)

    def _read(self, launched: _Launched) -> Record:
        self._loss = launched.loss.item()
        logs = {name: float(value) for name, value in launched.logs.items()}
        # Under a loss scale, a gradient that overflows only lowers the scale.
        is_sound = math.isfinite(logs["grad_norm"]) or self._train_step.scaler is not None
        if not (math.isfinite(self._loss) and is_sound):
            self.step = launched.step
            raise NotFiniteError(self._explain(launched))
        return {
            "step": launched.step,
            "epoch": round(launched.step / self.schedule.steps_per_epoch, 6),
            "train_loss": self._loss,
            **{name: value for name, value in logs.items() if math.isfinite(value)},
        }

    def _explain(self, launched: _Launched) -> str:
        positions, train = self.schedule.batches(launched.step - 1), self.config.train
        if not math.isfinite(self._loss):
            fault = f"the loss is {'NaN' if math.isnan(self._loss) else self._loss}."
        else:
            fault = "the gradients are not finite."
            if not train.clip_norm:
                return f"{fault} {diagnose_update(self.model, self.task, positions)}"
        engine.set_rng_state(launched.random)  # No weight has changed since that step began.
        return f"{fault} {diagnose(self.model, self.task, train, positions)}"

    def _save(self, folder: RunFolder) -> None:
        tensors = self.tensors()
        # This step's update may have spoilt what its loss, computed before, does not yet show.
        spoilt = [name for name, tensor in tensors.items() if not _is_finite(tensor)]
        if name := ranks.from_any(spoilt[0] if spoilt else None):
            raise NotFiniteError(f"{name} holds NaN or infinity.")
        tensors["random"] = engine.get_rng_state()
        seconds, kept = self.meter.marked_seconds, self.config.train.keep_checkpoints
        note = {
            **({"train_loss": self._loss} if self.step else {}),
            **({"totals": dict(self._totals)} if self._totals else {}),
            **notes.data_note(self._dataset, self.config.data),
            **self.validation.note(),
        }
        folder.save_checkpoint(self.step, tensors, seconds, kept, **note)
        self.saved_step, self._saved_seconds = self.step, seconds


def placed_model(task: Task) -> nn.Module:
    """With new weights, which are not computed yet."""
    model, placement = task.build_model(), task.placement
    if task.config.train.expert_parallel:
        keep_experts_whole(model, placement.width)
    sort_in_parts(model, placement.batch_parts)
    return placement.place(model)


def _is_finite(tensor: Tensor) -> bool:
    """Of what this process holds."""
    return all(np.isfinite(np.array(part)).all() for part in tensor.detach().shards())
