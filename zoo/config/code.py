"""Finds the code that a recipe names: built-in tasks, and the user's classes and functions.

A config names a user's class as FILE.py:CLASS, with no folder. The file is looked for only among
those that the user has named, so a run folder from elsewhere cannot make any code run.
"""

import hashlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from zoo.base.errors import ZooError, suggest

# Imported when they are used, so that no command waits for another task's libraries.
TASKS = {
    "language": "zoo.tasks.language:LanguageModelling",
    "small_images": "zoo.tasks.classification:ImageClassification",
    "images": "zoo.tasks.photos:PhotoClassification",
    "masked_text": "zoo.tasks.masked_language:MaskedLanguageModelling",
    "labelled_text": "zoo.tasks.text_classification:TextClassification",
    "multilabel_text": "zoo.tasks.text_classification:MultilabelClassification",
    "scored_text": "zoo.tasks.text_classification:Regression",
    "tagged_text": "zoo.tasks.tagging:Tagging",
    "questions": "zoo.tasks.answering:QuestionAnswering",
    "volumes": "zoo.tasks.segmentation:Segmentation",
    "dpo": "zoo.tasks.dpo:DPO",
    "distill": "zoo.tasks.distill:Distillation",
    "grpo": "zoo.tasks.grpo:GRPO",
    "embed": "zoo.tasks.embedding:Embedding",
    # Each of these becomes one of the others, by the model and the data.
    "detect": "zoo.tasks.choices:AnyEncoderTask",
    "classify": "zoo.tasks.choices:AnyClassifier",
}

CODE_KEYS = ("task.name", "model.name", "task.reward")  # The settings that may name code.

_NAME = re.compile(r"(.+\.py):(\w+)", re.DOTALL)


def is_code(name: object) -> bool:
    return isinstance(name, str) and bool(_NAME.fullmatch(name))


def file_of(name: str) -> str:
    return name.rpartition(":")[0]


def short_name(name: str) -> str:
    """As a config stores it."""
    return f"{os.path.basename(file_of(name))}:{name.rpartition(':')[2]}"


def code_in(value: object) -> list[str]:
    """The names of code in a setting, which may be a list."""
    return [str(x) for x in (value if isinstance(value, list | tuple) else [value]) if is_code(x)]


def name_of(definition: Callable[..., Any]) -> str:
    """One that was typed into a notebook or a prompt has no file."""
    file = getattr(inspect.getmodule(definition), "__file__", None) or ""
    return short_name(f"{file if file.endswith('.py') else 'main.py'}:{definition.__name__}")


@dataclass(frozen=True)
class Code:
    """What the user has named to be run."""

    files: tuple[Path, ...] = ()
    given: tuple[Callable[..., Any], ...] = ()  # The classes and functions of a program.

    def with_files(self, files: Iterable[str | os.PathLike[str]]) -> Self:
        paths = (Path(os.path.abspath(os.path.expanduser(file))) for file in files)
        return type(self)((*self.files, *paths), self.given)

    def find(self, name: str, base: type) -> type | None:
        """None if the user has not named its file."""

        def fits(value: Any) -> bool:
            return isinstance(value, type) and issubclass(value, base) and value is not base

        found: type | None = self._find(name, fits, f"subclass of {base.__name__}")
        return found

    def function(self, name: str) -> Callable[..., Any]:
        found: Callable[..., Any] | None = self._find(name, callable, "function")
        if found is None:
            raise not_named(name, "function")
        return found

    def _find(self, name: str, fits: Callable[[Any], bool], kind: str) -> Any:
        if given := [each for each in self.given if name_of(each) == name]:
            return given[0]
        if not (files := [each for each in self.files if each.name == file_of(name)]):
            return None
        files = [each for each in files if each.is_file()] or files
        found = {
            key: value
            for file in reversed(files)
            for key, value in vars(_import(file)).items()
            if fits(value)
        }
        if (wanted := name.rpartition(":")[2]) not in found:
            offer = f" {suggest(wanted, found)}" if found else ""
            raise ZooError(f"{files[0]} has no {kind} named {wanted}.{offer}")
        return found[wanted]


def not_named(name: str, kind: str = "class") -> ZooError:
    return ZooError(
        f"this needs the {kind} {name.rpartition(':')[2]} of {file_of(name)!r}, and no code is run "
        "because a run folder names it. If you trust that file, give its path with --code."
    )


def _import(file: Path) -> ModuleType:
    """Once. As a script can, it may import the modules beside it."""
    if not file.is_file():
        raise ZooError(f"there is no file {file}. Mend the path, or give it with --code.")
    name = f"{file.stem}_{hashlib.sha256(os.fsencode(file)).hexdigest()[:8]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec and spec.loader
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        sys.path.append(str(file.parent))
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
