"""Write docs/settings.md from the code. Run it after adding or changing a setting.

A recipe's setting is a dataclass's field, described by the `#:` comment above it. An environment
variable is a function of engine/base/settings.py whose docstring begins with its name.
"""

import inspect
import json
import re
from collections import defaultdict
from dataclasses import MISSING, fields
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Literal, get_args, get_origin, get_type_hints

from engine.base import settings
from zoo.config.code import TASKS
from zoo.config.overrides import FLAGS
from zoo.config.schema import Choice, section_kinds
from zoo.config.sections import GroupConfig
from zoo.optim import OPTIMIZERS

OUTPUT = Path(__file__).parent.parent / "docs" / "settings.md"

PAGE = """\
# Settings

<!-- scripts/write_settings.py writes this page from the code. -->

Give a setting in [a recipe](training.md#recipes), or as `--set SECTION.KEY=VALUE`, where a list
needs no brackets. Each is shown with its default, which a recipe may change, and any flag.
`zoo train RECIPE --dry-run` prints the values in force, and `zoo COMMAND --help` lists the flags.

{sections}
## model

`model.name` is [a family](models.md), `CifarNet`, `MnistNet` or `FILE.py:CLASS`. `model.size`
chooses a family's preset. Any field of its settings class changes that, such as `model.layers`,
`model.width` or `model.context`. With `--from`, the shape is fixed, but `model.dropout` replaces
every dropout rate.

## optimizer

Each `[optimizer.LABEL]` table is a group of parameters. A parameter goes to the first group that
matches it, and must match one. With no group, all get AdamW. A group takes its optimizer's
arguments, such as `lr`, and these:

- `name`: {optimizers}.
{group}

## Environment variables

{variables}

See also [`ZOO_API_KEY`](serving.md), [`XDG_CACHE_HOME`](devices.md) and [the hub's own](models.md).
"""

_FLAG_OF = {key: f"--{name.replace('_', '-')}" for name, key in FLAGS.items()} | {
    "finetune.model": "--from",
    "data.columns": "--column",
}


def page() -> str:
    first_lines = (
        (inspect.getdoc(each) or "").partition("\n")[0] for each in vars(settings).values()
    )
    variables = filter(None, (re.fullmatch(r"(ENGINE_\w+): (.*)", line) for line in first_lines))
    return PAGE.format(
        sections="\n".join(map(_section, ("train", "eval", "data", "finetune", "loss", "task"))),
        optimizers=_names(list(OPTIMIZERS)),
        group="\n".join(_entries(GroupConfig, "")),
        variables="\n".join(f"- `{found[1]}`: {found[2]}" for found in variables),
    )


def _section(name: str) -> str:
    """The settings that the same tasks take stand together."""
    tasks = {key: resolve_name(place) for key, place in TASKS.items()}
    choosers = [key for key, task in tasks.items() if issubclass(task, Choice)]
    tasks = {key: task for key, task in tasks.items() if key not in choosers}
    takers: dict[str, list[str]] = defaultdict(list)
    for key, task in tasks.items():
        kind = task.Settings if name == "task" else section_kinds(task.Recipe)[name]
        for entry in _entries(kind, f"{name}."):
            takers[entry].append(key)
    groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for entry, keys in takers.items():
        groups[tuple(keys)].append(entry)
    parts = [f"## {name}"]
    if name == "task":
        parts.append(f"`task.name` is `FILE.py:CLASS`, {_names(list(tasks))}.")
        parts[-1] += f" {_names(choosers, 'and')} choose one by the model and the data."
    for group in sorted(groups, key=len, reverse=True):
        if others := [key for key in tasks if key not in group]:
            is_most = len(others) < len(group)
            listed = _names(others if is_most else list(group), "and")
            parts.append(f"For {'all tasks but ' if is_most else ''}{listed}:")
        parts.append("\n".join(groups[group]))
    return "\n\n".join(parts) + "\n"


def _entries(kind: type, prefix: str) -> list[str]:
    entries, hints = [], get_type_hints(kind)
    for field in fields(kind):
        key = prefix + field.name
        if not (meanings := [x for c in kind.__mro__ if (x := _comments(c).get(field.name))]):
            raise ValueError(f"{key} has no description; put a `#:` comment above its field")
        default = None if field.default is MISSING else field.default
        shown = "" if default in (None, "", ()) else f" = {json.dumps(default)}"
        flag = f", `{_FLAG_OF[key]}`" if key in _FLAG_OF else ""
        others = [x for x in _choices(hints[field.name]) if isinstance(x, str) and x != default]
        others = [x for x in others if f"`{x}`" not in meanings[0]]
        choices = f" It may {'also ' * bool(shown)}be {_names(others)}." if others else ""
        entries.append(f"- `{key}{shown}`{flag}: {meanings[0]}{choices}")
    return entries


@cache
def _comments(kind: type) -> dict[str, str]:
    if not vars(kind).get("__dataclass_fields__"):
        return {}
    found = re.findall(r"((?:^ +#: .*\n)+) +(\w+):", inspect.getsource(kind), re.MULTILINE)
    return {name: " ".join(text.replace("#:", "").split()) for text, name in found}


def _choices(hint: Any) -> list[Any]:
    if get_origin(hint) is Literal:
        return list(get_args(hint))
    return list(dict.fromkeys(choice for part in get_args(hint) for choice in _choices(part)))


def _names(names: list[str], word: str = "or") -> str:
    *first, last = (f"`{name}`" for name in names)
    return f"{', '.join(first)} {word} {last}" if first else last


if __name__ == "__main__":
    OUTPUT.write_text(page(), encoding="utf-8")
