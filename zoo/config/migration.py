"""Brings a recipe or a run's config.toml of format 1 up to date. There data.name chose the task."""

from zoo.config.toml import Table

# The task, and the standard data set, that each data.name stood for.
FORMER_NAMES = {
    "mnist": ("small_images", "mnist"),
    "cifar10": ("small_images", "cifar10"),
    "text": ("language", ""),
    "stdlib": ("language", "stdlib"),
    **{
        name: (name, "")
        for name in ("images", "detect", "masked_text", "labelled_text", "questions", "volumes")
    },
}
# A whole config listed these for tasks that have no such setting, at the value that did nothing.
_IDLE: dict[str, dict[str, Table]] = {
    "masked_text": {"data": {"text_column": "", "label_column": ""}},
    "questions": {"data": {"label_column": ""}, "loss": {"label_smoothing": 0}},
    "volumes": {"loss": {"label_smoothing": 0}},
}


def migrate(table: Table) -> None:
    """In place. A recipe with no `format` may be of either, and one that names a task is new."""
    if table.get("format", 1) != 1 or isinstance(table.get("format"), bool):
        return
    finetune, is_stated = table.get("finetune"), table.pop("format", None)
    if is_stated and isinstance(finetune, dict) and finetune.get("quantize") == "int4":
        finetune["quantize_format"] = 1
    cases = table.get("when")
    if isinstance(cases, dict) and "text" in cases:
        cases.setdefault("language", cases.pop("text"))
    data = table.get("data")
    if "task" in table or not isinstance(data, dict):
        return
    if (name := str(data.get("name")).strip().lower()) not in FORMER_NAMES:
        return
    task, data["name"] = FORMER_NAMES[name]
    table["task"] = {"name": task}
    for section, idle in _IDLE.get(task, {}).items():
        if isinstance(values := table.get(section), dict):
            table[section] = {k: v for k, v in values.items() if k not in idle or v != idle[k]}
