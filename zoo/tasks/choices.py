"""Finds the task for a model and its data: for recipes that take several, and `zoo eval`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zoo import hub
from zoo.base.errors import ZooError
from zoo.config.overrides import Overrides, override, resolve
from zoo.config.recipes import find_recipe
from zoo.config.schema import Choice, Config
from zoo.data.text.detection import detect_kind, label_kind
from zoo.hub.inputs import INPUTS_KEY
from zoo.models import family_of
from zoo.tasks.labelled import SeveralLabelsData

# The recipe and the task that score a published model, by its kind and its head.
_SCORERS = {
    ("decoder", ""): ("sft", "language"),
    ("encoder", "tokens"): ("bert", "masked_text"),
    ("encoder", "classes"): ("classify", "labelled_text"),
    ("encoder", "multilabel"): ("classify", "multilabel_text"),
    ("encoder", "scores"): ("classify", "scored_text"),
    ("encoder", "tags"): ("classify", "tagged_text"),
    ("encoder", "spans"): ("bert", "questions"),
    ("image", ""): ("classify", "images"),
    ("volume", ""): ("unet3d", "volumes"),
}


@dataclass(frozen=True)
class _Recipe(Config):
    data: SeveralLabelsData


class AnyEncoderTask(Choice):
    Recipe = _Recipe
    kinds = ("encoder",)

    @staticmethod
    def choose(config: _Recipe) -> str:
        data = config.data
        files = data.find(quiet=True).train if data.paths else []
        return detect_kind(files, data.named_columns, data.label_columns)


class AnyClassifier(Choice):
    Recipe = _Recipe
    kinds = ("encoder", "image")

    @staticmethod
    def choose(config: _Recipe) -> str:
        name, kind = config.finetune.model, config.model.kind
        if not (name or kind):
            raise ZooError("pass --from with the model to start from, such as distilbert or vit.")
        if name:
            kind = family_of(
                hub.read_config(hub.resolve(config.finetune.source, weights=False))
            ).kind
        if kind not in AnyClassifier.kinds:
            raise ZooError(
                f"{name} is neither an encoder nor a model of pictures. Choose one from `zoo list`"
                + ("; `zoo train sft` takes language models." if kind == "decoder" else ".")
            )
        if kind == "image" or not (data := config.data).paths:
            return "images" if kind == "image" else "labelled_text"
        return label_kind(data.find(quiet=True).train[0], data.named_columns, data.label_columns)


def is_embedder(folder: Path) -> bool:
    """An encoder with no head, or a language model with sentence-transformers' files."""
    architecture = hub.read_config(folder)
    if (kind := family_of(architecture).kind) == "decoder":
        return "modules.json" in hub.read_origin(folder).files
    return kind == "encoder" and getattr(architecture, "head", "") == "none"


def published_config(folder: Path, name: str, embeds: bool = False) -> Config:
    """The settings by which a run that fine-tuned this model would score it.

    With `embeds`, a model of text is scored by its vectors, whatever head it has.
    """
    architecture = hub.read_config(folder)
    kind, head = family_of(architecture).kind, getattr(architecture, "head", "")
    if embeds and kind in ("encoder", "decoder"):
        recipe = task = "embed"
    elif (kind, head) in _SCORERS and getattr(architecture, "classes", None) != 0:
        recipe, task = _SCORERS[kind, head]
    else:
        raise ZooError(
            f"{name} has no head. Get its vectors with `zoo embed`, or train a head: "
            f"`zoo train classify --from {name} --data PATH`."
        )
    flags: dict[str, Any] = {"finetune.model": str(folder), "task.name": task}
    if kind == "encoder" and recipe == "classify":  # Unless it records the length of its run.
        flags["data.context"] = architecture.context  # type: ignore[attr-defined]
    config = resolve(find_recipe(recipe), Overrides(flags=flags))
    try:
        return config if embeds else override(config, Overrides(flags=hub.read_inputs(folder)))
    except ZooError as error:
        raise ZooError(f"in the {INPUTS_KEY} of {name}: {error}") from error
