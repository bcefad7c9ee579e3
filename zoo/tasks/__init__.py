"""Tasks: what a kind of training gives the one trainer. A recipe's task.name picks one."""

from pathlib import Path

from zoo.config.overrides import task_class
from zoo.config.schema import Config
from zoo.devices.placement import Placement
from zoo.tasks.task import Task


def make_task(config: Config, home: Path | None = None, placement: Placement | None = None) -> Task:
    """With no `placement`, it uses the config's one device, however many the run trained on."""
    task: Task = task_class(config)()
    return task.attach(config, home, placement or Placement(config.train.device))
