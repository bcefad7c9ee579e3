"""Passes a run's records on to TensorBoard and to Weights & Biases, under the same names."""

import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from zoo.base.errors import ZooError
from zoo.base.extras import require
from zoo.config.toml import format_toml
from zoo.files.atomic import write_error
from zoo.report.account import Record
from zoo.report.status import Status, Watcher

PROJECT = "zoo"  # on W&B, unless its own settings name another


class TensorBoard:
    """Writes events into the run's folder tensorboard/, a file for each start of the run."""

    def __init__(self) -> None:
        self._events = require("tensorboard.compat.proto.event_pb2", "--log tensorboard")
        self._file: Any = None

    def update(self, status: Status, records: Sequence[Record]) -> None:
        try:
            if self._file is None:
                records = self._open(status)
            for record in records:
                values = [
                    {"tag": name, "simple_value": value}
                    for name, value in record.items()
                    if name != "step"
                ]
                self._add(step=record["step"], summary={"value": values})
            self._file.flush()  # Before the checkpoint, so that a kill leaves no gap.
        except OSError as error:
            raise write_error(status.folder / "tensorboard", error) from error

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _open(self, status: Status) -> Sequence[Record]:
        """Returns the records of a run that had begun without this logger."""
        from tensorboard.summary.writer.record_writer import RecordWriter

        (folder := status.folder / "tensorboard").mkdir(exist_ok=True)
        earlier = list(folder.glob("events.out.tfevents.*"))
        name = f"events.out.tfevents.{int(time.time()):010d}.{len(earlier):04d}"
        self._file = RecordWriter((folder / name).open("xb"))
        self._add(file_version="brain.Event:2")
        # TensorBoard forgets what it has from this step on, which a killed run may have logged.
        self._add(step=status.step + 1 if earlier else 0, session_log={"status": "START"})
        if earlier:
            return ()
        settings = textwrap.indent(format_toml(status.config.to_table()), " " * 4)  # Markdown
        text = {
            "tag": "config",
            "metadata": {"plugin_data": {"plugin_name": "text"}},
            "tensor": {"dtype": "DT_STRING", "string_val": [settings.encode()]},
        }
        self._add(step=0, summary={"value": [text]})
        return status.history()

    def _add(self, **fields: Any) -> None:
        self._file.write(self._events.Event(wall_time=time.time(), **fields).SerializeToString())


class WeightsAndBiases:
    """W&B's own settings hold, such as WANDB_MODE and WANDB_PROJECT. Its files go into wandb/."""

    def __init__(self) -> None:
        self._wandb = require("wandb", "--log wandb")
        self._run: Any = None
        self._next_step, self._exit_code = 0, 1
        with self._explained():
            self._settings = self._wandb.setup().settings
            if self._settings.mode in ("online", "shared"):
                self._wandb.login()

    def update(self, status: Status, records: Sequence[Record]) -> None:
        with self._explained():
            if self._run is None:
                records = self._open(status)
            for record in records:
                if record["step"] >= self._next_step:  # W&B keeps what a killed run had sent.
                    values = {name: value for name, value in record.items() if name != "step"}
                    self._run.log(values, step=record["step"], commit=True)
            if status.state != "running":
                self._run.summary.update({**status.results, "state": status.state})
                self._exit_code = int(status.state != "finished")

    def close(self) -> None:
        if self._run:
            with self._explained():
                self._run.finish(self._exit_code)

    def _open(self, status: Status) -> Sequence[Record]:
        """A run that is resumed keeps its id, which ends the names of W&B's folders."""
        settings, earlier = self._settings, sorted(status.folder.glob("wandb/*run-*-*"))
        known = earlier[-1].name.partition("run-")[2].partition("-")[2] if earlier else None
        self._run = self._wandb.init(
            dir=status.folder,
            project=settings.project or PROJECT,
            name=settings.run_name or status.folder.resolve().name,
            id=known,
            resume="allow" if known and settings.mode == "online" else None,
            config=status.config.to_table(),
            allow_val_change=True,
            reinit="create_new",
            settings={"console": "off"},  # It would take over the standard streams.
        )
        self._next_step = self._run.step if self._run.resumed else 0
        return () if known and not self._run.resumed else status.history()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except self._wandb.Error as error:
            raise ZooError(
                f"Weights & Biases says: {str(error).strip().rstrip('.')}. Run `wandb login` and "
                "check the network; or set WANDB_MODE=offline, and upload later with `wandb sync`."
            ) from error


LOGGERS: dict[str, Callable[[], Watcher]] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases}
