"""The files of a run, and the lock that keeps two writers apart. See docs/training.md."""

import json
import logging
import os
import re
import secrets
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import IO, Any

from engine import Tensor, distributed
from zoo.base.errors import ZooError
from zoo.config.code import Code
from zoo.config.overrides import read_config
from zoo.config.schema import Config
from zoo.config.sections import OwnData
from zoo.config.toml import format_toml, read_toml
from zoo.data.former import FORMER
from zoo.devices import ranks
from zoo.files.atomic import PARTIAL, remove_leftovers, write_atomically, write_error
from zoo.files.tensor_file import DamagedFileError, Stored, read_header
from zoo.report.account import NOTE_FILE, PAGE_FILE
from zoo.runs import checkpoint, parts, timing
from zoo.tokenizer import files as tokenizer_files

SHARE_THE_FOLDER = (
    "To resume, every rank reads the run folder: put it on a shared file system, or copy it from "
    "the first host to the same path on the others."
)
# What describes a language model, as in a folder of the hub.
_DESCRIPTION = (
    *("config.json", "generation_config.json", "side_files", "template_date.json"),
    *("preprocessor_config.json", "frozen_models.json"),
    *(*tokenizer_files.FILES, tokenizer_files.TEMPLATE_FOLDER),
)

Record = dict[str, Any]

log = logging.getLogger(__name__)


class RunFolder:
    """Only a job's first rank changes it, but for the others' parts of a checkpoint."""

    def __init__(self, path: Path, code: Code | None = None, chosen: Path | None = None) -> None:
        """`code` is all that its config may run. `chosen` has weights to take for the model's."""
        self.path, self._code, self.chosen = path, code, chosen
        self.config = path / "config.toml"
        self.metrics = path / "metrics.jsonl"
        self.model = path / "model.safetensors"
        self.speed = path / "speed.jsonl"
        self.best = path / "best.safetensors"
        self.base = path / "base.safetensors"
        self.base_files = path / "base"  # in place of `base`, if they are the source's own
        self.report = path / PAGE_FILE
        self.timing = path / "timing.json"
        self.trace = path / "trace.json"
        self.checkpoints = path / "checkpoints"
        self.files = (
            *(self.config, self.metrics, self.model, self.base, self.report, self.timing),
            *(self.speed, self.best, self.base_files, path / NOTE_FILE),
            *(path / name for name in _DESCRIPTION),
        )

    @classmethod
    def unused(cls, name: str) -> "RunFolder":
        """runs/NAME, or the first of runs/NAME-2, runs/NAME-3 and so on that does not exist."""
        paths = (Path("runs", name if number == 1 else f"{name}-{number}") for number in count(1))
        return cls(next(path for path in paths if not os.path.lexists(path)))

    @classmethod
    def create(cls, name: str) -> "RunFolder":
        """Makes an `unused` folder. Processes that do so at once each get their own."""
        path = Path()  # The other ranks do not look: NFS would remember that it was absent.
        while ranks.is_first():
            path = cls.unused(name).path
            try:
                path.parent.mkdir(exist_ok=True)
                with suppress(FileExistsError):
                    path.mkdir()
                    break
            except OSError as error:
                raise write_error(path, error) from error
        return cls(ranks.from_first(path))

    @ranks.on_first
    def check_free(self) -> None:
        if os.path.exists(self.path) and not self.path.is_dir():
            raise ZooError(f"{self.path} is a file. Pass --out with a folder.")
        own = (*self.files, self.checkpoints)
        if taken := [path.name for path in own if os.path.lexists(path)]:
            raise ZooError(
                f"{self.path} already holds a run ({taken[0]}). "
                "Add --resume to continue it, or choose another --out."
            )

    @ranks.on_first
    def check_replaceable(self) -> None:
        """Damaged weights may be written over, but not those of a newer format."""
        with suppress(DamagedFileError):
            checkpoint.read_note(self.model, read_header(self.model)[1])

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Makes this process the only writer. The system drops the lock however it ends."""
        if not ranks.is_first():
            yield
            return
        with ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                _lock(stack.enter_context((self.path / ".lock").open("ab")), self.path)
            except OSError as error:
                raise write_error(self.path, error) from error
            for file in (*self.files, self._checkpoint("*")):
                remove_leftovers(file.parent, file.name)
                for inner, _, _ in os.walk(file):  # the side files, and the chat templates
                    remove_leftovers(Path(inner))
            self._remove_stray_parts()
            yield

    def is_busy(self) -> bool:
        """Whether a process is writing to it."""
        try:
            with (self.path / ".lock").open("rb") as file:
                _lock(file, self.path)
        except OSError:  # No run has begun here, or the file system has no locks.
            return False
        except ZooError:
            return True
        return False

    def resuming_command(self, processes: int = 1, code: Sequence[Path] = ()) -> str:
        join = subprocess.list2cmdline if os.name == "nt" else shlex.join
        files = [word for file in dict.fromkeys(code) for word in ("--code", str(file))]
        command = join(["zoo", "train", "--resume", "--out", str(self.path), *files])
        if processes == 1:
            return command
        if "MASTER_PORT" in os.environ or "SLURM_STEP_ID" in os.environ:
            return f"{command}  # under the same launcher"
        return f"mpirun -n {processes} {command}"

    def read_config(self) -> Config:
        if not os.path.isfile(self.config):
            raise ZooError(
                f"{self.path} is not a run folder: it has no config.toml. "
                "Give the folder that `zoo train` wrote."
            )
        config = read_config(self.config, code=self._code)
        if not isinstance(config.data, OwnData) or "rules" in read_toml(self.config).get(
            "data", {}
        ):
            return config
        return replace(config, data=replace(config.data, rules=FORMER))  # zoo 0.1.0 wrote it.

    @ranks.on_first
    def write_config(self, config: Config) -> None:
        write_atomically(self.config, format_toml(config.to_table()).encode())

    def read_metrics(self) -> list[Record]:
        return [record for record in _read_records(self.metrics) if "train_loss" in record]

    def read_history(self) -> list[Record]:
        """The metrics, with the speed and memory at the steps that have them."""
        speeds = {record["step"]: record for record in _read_records(self.speed)}
        return [record | speeds.get(record["step"], {}) for record in self.read_metrics()]

    @ranks.on_first
    def append_metrics(self, records: Sequence[Record]) -> None:
        _append(self.metrics, records)

    @ranks.on_first
    def append_speed(self, record: Record) -> None:
        _append(self.speed, [record])

    @ranks.on_first
    def rewind(self, step: int) -> None:
        """Forgets the records after `step`, since those steps are about to be taken again."""
        logs = {self.metrics: self.read_metrics(), self.speed: _read_records(self.speed)}
        for path, records in logs.items():
            write_atomically(path, _json_lines([each for each in records if each["step"] <= step]))

    def save_checkpoint(
        self, step: int, tensors: Mapping[str, Tensor], seconds: float, kept: int, **note: Any
    ) -> None:
        """All but the `kept` newest are removed once this one is on the disk. 0 keeps all."""
        path = self._checkpoint(f"{step:08d}")
        timing.record(self.timing, step, seconds, kept)
        save = checkpoint.save_in_parts if self.is_shared else checkpoint.save
        save(path, tensors, step=step, **note)
        self._remove_others(path, kept)

    @ranks.on_first
    def remove_files(self) -> None:
        for file in self.files:
            if file.is_dir():
                shutil.rmtree(file)
            file.unlink(missing_ok=True)

    @ranks.on_first
    def _remove_others(self, path: Path, kept: int) -> None:
        """Any of a later step is damaged, or the run would have resumed from it."""
        saved = self.list_checkpoints()
        for other in set(saved) - set(saved[saved.index(path) :][: kept or None]):
            other.unlink()
        self._remove_stray_parts()

    def _remove_stray_parts(self) -> None:
        """Those of a checkpoint that has been removed, or that some rank did not finish."""
        for folder in self.checkpoints.glob(f"step-*{parts.SUFFIX}"):
            if not folder.with_suffix(".safetensors").exists():
                shutil.rmtree(folder, ignore_errors=True)

    @cached_property
    def is_shared(self) -> bool:
        """Whether it is one and the same folder to several ranks. All must ask."""
        if distributed.get_world_size() == 1:
            return False
        with ExitStack() as stack:
            probe = self.path / f".{self.config.name}.{secrets.token_hex(8)}{PARTIAL}"
            if ranks.is_first():
                probe.mkdir()
                stack.callback(probe.rmdir)
            is_seen = (self.path / ranks.from_first(probe.name)).exists()
            if not (is_shared := all(distributed.all_gather_object(is_seen))):
                log.warning(
                    f"Not every rank sees {self.path}, so the first writes whole checkpoints."
                )
        return is_shared

    def list_checkpoints(self) -> list[Path]:
        """The newest first."""
        pattern = re.compile(r"step-(\d+)\.safetensors")
        steps = {
            int(match[1]): path
            for path in self.checkpoints.glob("step-*")
            if (match := pattern.fullmatch(path.name))
        }
        return [steps[step] for step in sorted(steps, reverse=True)]

    def load_checkpoint(
        self, together: bool = False
    ) -> tuple[Path, dict[str, Stored], Record] | None:
        """The newest checkpoint that can be read, or None if the run has not saved one.

        If all ranks ask `together`, each checks only some of its parts.
        """
        paths = self.list_checkpoints()
        if together := together and self.is_shared:
            paths = [self.checkpoints / path.name for path in ranks.from_first(paths)]
        for path in paths:
            try:
                return path, *(_load_together if together else checkpoint.load)(path)
            except DamagedFileError as error:
                if path == paths[-1]:
                    raise ZooError(
                        f"{error} No other checkpoint can be read. Restore one from a copy, or "
                        f"remove {self.checkpoints}, and --resume begins the run again."
                    ) from error
                log.warning("%s Trying the checkpoint before it.", error)
        return None

    def has_base(self) -> bool:
        return self.base.exists() or self.base_files.exists()

    def model_step(self) -> int | None:
        """The step of the weights that are taken for the model's."""
        newest = [self.model] if self.is_finished() else self.list_checkpoints()
        if not (path := self.chosen or next(iter(newest), None)):
            return None
        note = checkpoint.read_note(path, read_header(path)[1])
        return note.get("chosen_step", note.get("step"))

    def is_finished(self) -> bool:
        """Whether `model` has the newest weights. A run may have been lengthened, and stopped."""
        if not (self.model.exists() and (saved := self.list_checkpoints())):
            return self.model.exists()
        try:
            step = checkpoint.read_note(self.model, read_header(self.model)[1]).get("step")
        except DamagedFileError:  # Reading the weights will say so.
            return True
        return not isinstance(step, int) or step >= int(saved[0].stem.removeprefix("step-"))

    def load_weights(self, path: Path) -> dict[str, Stored]:
        """Those of `model` or of `base`."""
        try:
            return checkpoint.load(path)[0]
        except DamagedFileError as error:
            source = "the model that the run began with" if path == self.base else "a checkpoint"
            raise ZooError(
                f"{error} Restore it from a copy; or remove it, and `zoo train --resume --out "
                f"{self.path}` writes it again from {source}."
            ) from error

    def _checkpoint(self, number: str) -> Path:
        return self.checkpoints / f"step-{number}.safetensors"


def _load_together(path: Path) -> tuple[dict[str, Stored], Record]:
    own, fault = slice(distributed.get_rank(), None, distributed.get_world_size()), None
    try:
        found = checkpoint.load(path, own)
    except DamagedFileError as error:
        fault = str(error)
    if fault := ranks.from_any(fault):
        raise DamagedFileError(fault)
    return found


def _read_records(path: Path) -> list[Record]:
    """The whole ones. A kill may have cut the last line short."""
    records = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            continue
        numeric = isinstance(record, dict) and all(
            isinstance(value, int | float) and abs(value) <= sys.float_info.max
            for value in record.values()
        )
        if numeric and "step" in record:
            records.append(record)
    return records


def _append(path: Path, records: Sequence[Record]) -> None:
    try:
        with path.open("ab") as file:
            file.write(_json_lines(records))
    except OSError as error:
        raise write_error(path, error) from error


def _json_lines(records: Sequence[Record]) -> bytes:
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def _lock(file: IO[bytes], folder: Path) -> None:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError) as error:
        raise ZooError(
            f"another process is writing to {folder}. Wait for it to end, or choose another --out."
        ) from error
