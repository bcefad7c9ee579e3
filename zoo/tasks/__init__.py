"""Tasks: what a kind of recipe gives the one trainer. The data's name picks the task."""

from pathlib import Path
from pkgutil import resolve_name

from zoo.config.schema import Config
from zoo.data.images.standard import DATA_SETS
from zoo.devices.placement import Placement
from zoo.tasks.task import Task

# Imported when they are used, so that no command waits for another task's libraries.
TASKS = {
    **dict.fromkeys(DATA_SETS, "classification:ImageClassification"),
    **dict.fromkeys(("text", "stdlib"), "language:LanguageModelling"),
    "images": "photos:PhotoClassification",
    "masked_text": "masked_language:MaskedLanguageModelling",
    "labelled_text": "text_classification:TextClassification",
    "questions": "answering:QuestionAnswering",
    "volumes": "segmentation:Segmentation",
}


def make_task(config: Config, home: Path | None = None, placement: Placement | None = None) -> Task:
    """With no `placement`, it uses the config's one device, however many the run trained on."""
    placement = placement or Placement(config.train.device)
    task: Task = resolve_name(f"{__name__}.{TASKS[config.data.name]}")(config, home, placement)
    return task
