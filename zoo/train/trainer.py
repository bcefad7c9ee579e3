"""`zoo train`, for a program. See docs/own-models.md."""

import logging
import os
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from engine import nn
from zoo.base.errors import ZooError, suggest
from zoo.base.logs import show_logs
from zoo.config.code import Code, name_of
from zoo.config.overrides import FLAGS, Overrides
from zoo.devices import ranks
from zoo.runs.folder import RunFolder
from zoo.tasks.task import Task
from zoo.train.job import as_one_job
from zoo.train.launch import plan
from zoo.train.run import run

PathLike = str | os.PathLike[str]


class Trainer:
    """Trains a task, or a recipe's, into the run folder `out`, which by default is new in runs/.

    `flags` are those of `zoo train`, such as `batch_size=64`, with `from_model` for --from.
    `settings` are those of --set, such as `{"train.clip_norm": 1.0}`.
    """

    def __init__(
        self,
        task: Task | PathLike,
        out: PathLike | None = None,
        *,
        recipe: PathLike | None = None,
        settings: Mapping[str, Any] | None = None,
        lr: float | None = None,
        **flags: Any,
    ) -> None:
        if unknown := [name for name in flags if name not in FLAGS]:
            raise ZooError(f"Trainer takes no {unknown[0]}. {suggest(unknown[0], [*FLAGS, 'lr'])}")
        changes = {**(settings or {}), **{FLAGS[name]: value for name, value in flags.items()}}
        self._task: Task | None = None
        if isinstance(task, Task):
            self._task, changes["task.name"] = task, name_of(type(task))
        elif isinstance(task, str | os.PathLike) and recipe is None:
            recipe = task
        else:
            raise ZooError("give Trainer an instance of a zoo.Task, or else a recipe's name alone.")
        rewards = changes.get("task.reward")
        functions = tuple(
            filter(callable, rewards if isinstance(rewards, list | tuple) else [rewards])
        )
        code = Code(given=(type(task), *functions) if self._task else functions)
        plain = {key: _plain(value) for key, value in changes.items()}
        self._overrides = Overrides((), plain, lr, code)
        self._recipe = None if recipe is None else os.fspath(recipe)
        self._out = None if out is None else Path(out)
        self.model: nn.Module | None = None  # After `fit`, the run's model, in eval mode.

    def fit(self, resume: bool = False) -> dict[str, Any]:
        """Returns the results that `zoo train --json` prints.

        With `resume`, it continues the run in `out` if there is one, and otherwise begins it.
        """
        is_heard = logging.getLogger("zoo").hasHandlers()
        with as_one_job(), nullcontext() if is_heard else show_logs():
            if resume and self._out:
                resume = ranks.from_first(RunFolder(self._out.expanduser()).config.exists())
            launch = plan(self._recipe, self._out, self._overrides, resume)
            self.model, results = run(launch.config, launch.folder, resume, task=self._task)
        return results


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if callable(value):
        if not getattr(value, "__name__", "").isidentifier():
            raise ZooError(f"a run stores a function by its name, and {value} has none. Use def.")
        return name_of(value)
    return os.fspath(value) if isinstance(value, os.PathLike) else value
