"""Tasks: what a kind of recipe gives the one trainer. The data set's name picks the task."""

from collections.abc import Callable
from pathlib import Path

from zoo.config.schema import Config
from zoo.data import DATA_SETS, TEXT_SETS
from zoo.tasks.classification import ImageClassification
from zoo.tasks.language import LanguageModelling
from zoo.tasks.task import Task

TASKS: dict[str, Callable[[Config, Path | None], Task]] = {
    **dict.fromkeys(DATA_SETS, ImageClassification),
    **dict.fromkeys(TEXT_SETS, LanguageModelling),
}


def make_task(config: Config, home: Path | None = None) -> Task:
    """`home` is the folder of a run that has begun."""
    return TASKS[config.data.name](config, home)
