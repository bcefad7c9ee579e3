"""Tasks: what a kind of recipe gives the one trainer. The data set's name picks the task."""

from collections.abc import Callable

from zoo.config.schema import Config
from zoo.data import DATA_SETS
from zoo.tasks.classification import ImageClassification
from zoo.tasks.task import Task

TASKS: dict[str, Callable[[Config], Task]] = dict.fromkeys(DATA_SETS, ImageClassification)


def make_task(config: Config) -> Task:
    return TASKS[config.data.name](config)
