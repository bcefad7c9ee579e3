"""Tasks: what a kind of training gives the one trainer. A recipe's task.name picks one."""

import inspect
from pathlib import Path

from zoo.base.errors import ZooError
from zoo.config.overrides import task_class
from zoo.config.schema import Config
from zoo.devices.placement import Placement
from zoo.tasks.task import Task


def make_task(config: Config, home: Path | None = None, placement: Placement | None = None) -> Task:
    """With no `placement`, it uses the config's one device, however many the run trained on."""
    kind = task_class(config)
    if not issubclass(kind, Task):
        raise ZooError(f"task.name is {config.task.name}, which no run has. Mend config.toml.")
    try:
        inspect.signature(kind).bind()
    except TypeError as error:
        raise ZooError(
            f"{kind.__name__} cannot be made from a recipe or a run ({error}). Move its arguments "
            "into its Settings, or give an instance to zoo.Trainer."
        ) from error
    task: Task = kind()
    return task.attach(config, home, placement or Placement(config.train.device))
