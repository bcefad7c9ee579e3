"""Finds the folder or the file that a model's name stands for."""

import os
import re
from pathlib import Path

from zoo.base.aliases import ALIASES
from zoo.base.errors import ZooError, suggest
from zoo.gguf.file import is_gguf
from zoo.hub import download
from zoo.hub.architectures import ADAPTER_FILE, ADAPTER_WEIGHT_FILES, LOCAL_REMEDY
from zoo.hub.weights import INDEX_FILE, PICKLE_SUFFIXES, SINGLE_FILE, WEIGHT_FILES, weight_files

_ID = re.compile(r"(?!runs/)\w[\w.-]*/\w[\w.-]*", re.ASCII)  # A mistyped run stays private.
_REVISION = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*")  # such as main, v1.0, refs/pr/3 or a commit


def resolve(
    name: str | os.PathLike[str], vet: download.Vet = lambda config: None, weights: bool = True
) -> Path:
    """The model's folder or GGUF file. A local one comes first; a hub model is brought up to date.

    `vet` sees the settings before any weights are downloaded, and may raise an error. Without
    `weights`, only the settings and the tokenizer are.
    """
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        return path
    if os.path.isfile(path):
        return path if is_gguf(path) else _model_of(path)
    if is_gguf(path):
        raise ZooError(f"there is no file {name}. Give the path of a GGUF file on this machine.")
    model, at, revision = str(name).partition("@")
    repository = ALIASES.get(model.lower(), model)
    if isinstance(name, str) and _ID.fullmatch(repository):
        if at and not _REVISION.fullmatch(revision):
            raise ZooError(f"{name} needs a branch, a tag or a commit after the @, such as main.")
        return download.fetch(repository, revision or None, vet, weights)
    if at and os.path.exists(os.path.expanduser(model)):
        raise ZooError(f"{model} is on this machine, and has no revisions. Leave out @{revision}.")
    offer = "" if re.search(r"[/\\]", model) else f" {suggest(model, ALIASES)}"
    raise ZooError(f"{name} is not a run folder, a model's folder, a hub id or an alias.{offer}")


def run_around(file: Path) -> Path | None:
    """The run folder, if the file is one of its checkpoints or its best weights."""
    if file.suffix != ".safetensors" or file.name in (SINGLE_FILE, "base.safetensors"):
        return None
    folder = file.absolute().parent
    folder = folder.parent if folder.name == "checkpoints" else folder
    return folder if (folder / "config.toml").exists() else None


def _model_of(file: Path) -> Path:
    if run := run_around(file):
        return run
    folder, is_weights = file.parent, file.suffix in (".safetensors", *PICKLE_SUFFIXES)
    if file.name in ("config.json", ADAPTER_FILE, *ADAPTER_WEIGHT_FILES, SINGLE_FILE, INDEX_FILE):
        return folder
    if file.name in WEIGHT_FILES or (is_weights and "-of-" in file.name):
        if not (folder / "config.json").exists():
            return file
        if is_weights and file not in (chosen := weight_files(folder)):
            raise ZooError(
                f"{folder} also has {chosen[0].name}, which is what would be read. To use "
                f"{file.name}, put it in a folder of its own with config.json and the tokenizer."
            )
        return folder
    if not is_weights:
        raise ZooError(f"{file} is a file. Instead, {LOCAL_REMEDY}.")
    return file
