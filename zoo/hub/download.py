"""Downloads a model. The hub's client knows what is new and what is whole, and works offline."""

import glob
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from zoo.base.errors import ZooError
from zoo.files.hub_client import explained, snapshot
from zoo.hub.architectures import (
    ADAPTER_FILE,
    ADAPTER_MODEL_FILE,
    ADAPTER_WEIGHT_FILES,
    ADAPTER_WEIGHTS,
    LOCAL_REMEDY,
    PACKING_FILE,
    PREPROCESSOR_FILES,
    read_config,
)
from zoo.hub.origins import DESCRIPTION, choose_side_files
from zoo.hub.weights import (
    SINGLE_FILE,
    TORCH_FILE,
    WEIGHT_FILES,
    is_index,
    read_packing,
    shard_names,
)
from zoo.models.base import Settings
from zoo.models.embedder import is_embedding_file

Vet = Callable[[Settings], None]

_leaves_weights = ContextVar("leaves_weights", default=False)

log = logging.getLogger(__name__)


@contextmanager
def leaving_weights() -> Iterator[None]:
    """For a dry run. Within it, a model comes with all its files but the weights."""
    before = _leaves_weights.set(True)
    try:
        yield
    finally:
        _leaves_weights.reset(before)


def leaves_weights() -> bool:
    return _leaves_weights.get()


def fetch(repository: str, revision: str | None, vet: Vet, with_weights: bool) -> Path:
    """The folder in the client's cache."""
    with explained(repository, revision, LOCAL_REMEDY):
        return _fetch(repository, revision, vet, with_weights)


def _fetch(repository: str, revision: str | None, vet: Vet, with_weights: bool) -> Path:
    """The weights come last, so that a model which cannot be used costs no large download."""
    from huggingface_hub import errors, get_cached_repo_tree

    of_adapters = ADAPTER_FILE, ADAPTER_MODEL_FILE, ADAPTER_WEIGHTS, PACKING_FILE
    wanted = [*DESCRIPTION, *PREPROCESSOR_FILES, *of_adapters]
    folder = snapshot(repository, revision, wanted)
    if not any((folder / name).exists() for name in ("config.json", ADAPTER_FILE)):
        raise ZooError(f"{repository} lacks config.json. Choose a model in transformers' format.")
    if not (is_adapter := (folder / ADAPTER_FILE).exists()):
        config = read_config(folder)
        if not read_packing(folder):  # Its settings do not tell how much room it takes.
            vet(config)
    if not with_weights:
        return folder
    try:
        sizes = {
            each.path: each.size for each in get_cached_repo_tree(repository, revision=folder.name)
        }
    except errors.CachedRepoTreeNotFoundError:  # Offline, with a copy that came file by file.
        return folder

    def add(names: Iterable[str]) -> Path:
        """The hub is asked again only for a file that the cache lacks."""
        wanted.extend(map(glob.escape, names))
        try:
            return snapshot(repository, folder.name, wanted, cached_only=True)
        except errors.IncompleteSnapshotError:
            return snapshot(repository, revision, wanted)

    if listed := next((name for name in WEIGHT_FILES if name in sizes), None):
        if not leaves_weights():
            folder = add([listed])
            folder = add(shard_names(folder / listed)) if is_index(listed) else folder
    elif is_adapter and (own := [name for name in ADAPTER_WEIGHT_FILES if name in sizes]):
        return add([*own[:1], *filter(is_embedding_file, choose_side_files(sizes)[0])])
    else:
        raise ZooError(
            f"{repository} has no {SINGLE_FILE} and no {TORCH_FILE}. Choose a model that has one."
        )
    side_files = [name for name in choose_side_files(sizes)[0] if not name.endswith(".py")]
    try:
        return add(side_files)
    except errors.LocalEntryNotFoundError:  # The model works without them.
        absent = ", ".join(name for name in side_files if not (folder / name).exists())
        log.warning(f"Offline, and the cached {repository} lacks {absent}. So will an export.")
        return folder
