"""Loads what `zoo serve` was given, and makes the server for its kind."""

from collections.abc import Sequence
from typing import cast

from zoo import hub
from zoo.base.errors import ZooError
from zoo.cli.loading import Loading
from zoo.cli.scoring import on_device, stored_config
from zoo.devices.hardware import choose_device, choose_dtype
from zoo.devices.placement import Placement
from zoo.loading import find_for_use, load, load_tokenizer
from zoo.loading.drafts import load_draft
from zoo.loading.switched import read_switched
from zoo.models import family_of
from zoo.runs.folder import RunFolder
from zoo.serve.pooling.server import PoolingServer
from zoo.serve.server import BaseServer, Server, Settings
from zoo.tasks import make_task
from zoo.tasks.task import Task
from zoo.tokenizer.pairs import PairTokenizer

_SMALL_IMAGES = "small_images"  # the task of MNIST and CIFAR, whose models have no family


def make_server(
    name: str, loading: Loading, named: Sequence[str], settings: Settings
) -> BaseServer:
    """`named` has each adapter as NAME=PATH."""
    sources = _adapter_sources(named, name)
    folder = find_for_use(loading.model, loading.placement, loading.dtype, loading.quantize)
    if (kind := _kind(folder)) != "decoder":
        return _pooling_server(name, folder, kind, loading, named, settings)
    adapters = [read_switched(*each, loading.model, loading.quantize) for each in sources.items()]
    loaded = loading.load()
    return Server(name, *loaded, settings, load_draft(loading.draft, *loaded), adapters)


def _adapter_sources(flags: Sequence[str], base: str) -> dict[str, str]:
    sources: dict[str, str] = {}
    for flag in flags:
        name, _, source = flag.partition("=")
        if not (name and source):
            raise ZooError(f"--adapter takes NAME=PATH, as in sql=runs/sql; not {flag!r}.")
        if name == base or name in sources:
            raise ZooError(f"two models would have the name {name}. Give the adapter another.")
        sources[name] = source
    return sources


def _kind(folder: RunFolder) -> str | None:
    if not folder.config.exists():
        return family_of(hub.read_config(folder.path)).kind
    config = folder.read_config()
    return "image" if config.task.name == _SMALL_IMAGES else config.model.kind


def _pooling_server(
    name: str,
    folder: RunFolder,
    kind: str | None,
    loading: Loading,
    named: Sequence[str],
    settings: Settings,
) -> PoolingServer:
    if kind not in ("encoder", "image"):
        raise ZooError(
            f"{loading.model} is no language model, encoder or image model, so it cannot be "
            "served. Use it with `zoo predict`."
        )
    wishes = settings.wishes
    of_language = {
        "--adapter": named,
        "--draft": loading.draft,
        "--quantize": loading.quantize,
        "--devices": (loading.devices or 1) > 1 or "," in (loading.device or ""),
        "--slots": wishes.slots,
        "--context": wishes.context,
        "--cache-tokens": wishes.cache_tokens,
        "--kv-cache-dtype": wishes.cache_dtype != "auto",
    }
    if flag := next(filter(of_language.get, of_language), None):
        raise ZooError(f"{flag} is for language models, and {loading.model} is not one. Drop it.")
    device = choose_device(loading.device or "auto")
    dtype = choose_dtype(loading.dtype, device)
    tokenizer = cast(PairTokenizer, load_tokenizer(folder.path)) if kind == "encoder" else None
    model = load(folder.chosen or folder.path, device)
    return PoolingServer(
        name, model, tokenizer, _task(folder, model, device, dtype), dtype, settings
    )


def _task(folder: RunFolder, model: object, device: str, dtype: str) -> Task | None:
    """That which reads the model's head, if it has one."""
    config = getattr(model, "config", None)
    if getattr(config, "head", "") == "none" or getattr(config, "classes", None) == 0:
        return None
    saved = stored_config(folder, str(folder.path))
    settings = on_device(saved, Placement(device), {"train.dtype": dtype})
    return make_task(settings, folder.path)
