"""Moves a model's weights from and to files that use the hub's names."""

import re
import reprlib
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, cast

import engine
from engine import Tensor
from zoo.base.errors import ZooError
from zoo.devices.placement import Placement
from zoo.files.json_file import read_object, write_object
from zoo.files.tensor_file import (
    DamagedFileError,
    Shapes,
    Stored,
    read_any_header,
    summarize,
)
from zoo.models import family_of
from zoo.models.base import Model
from zoo.models.decoders.interface import LanguageModel
from zoo.models.weight_names import GroupForm, WeightNames
from zoo.quantize import published
from zoo.quantize.layers import Matrix, dense
from zoo.quantize.models import discard, fill, own_tensors, stack

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
TORCH_FILE = "pytorch_model.bin"
# Of these, the first that a folder has is read.
WEIGHT_FILES = (
    *(SINGLE_FILE, INDEX_FILE, TORCH_FILE, f"{TORCH_FILE}.index.json"),
    *("model.pt", "model.pth", "model.bin"),
)
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
SHARD_BYTES = 2**31  # Writing a file takes this much memory beside the model.

_SHARD_NAME = re.compile(r"[^/\\:*?\[\0]+\.(safetensors|bin)")
_HEAD = "lm_head.weight"
_COUNTER = ".num_batches_tracked"  # It changes no result, and older files lack it.
_FLOATS = ("F16", "BF16", "F32", "F64")


def hub_tensors(
    model: Model, weights: Mapping[str, Tensor], forms: Mapping[str, GroupForm] = {}
) -> dict[str, Tensor]:
    """`weights`, which go by the model's own names, as the hub names them and lays them out.

    `forms` has those of grouped layers, by their names, that are not to take their usual one.
    """
    names, stored = _names(model), {}
    groups: dict[str, dict[str, Tensor]] = {}
    for name, weight in weights.items():
        if found := _group_of(names, name):
            groups.setdefault(found[0], {})[found[1]] = weight
        else:
            theirs = names.tensor(name)
            stored[theirs] = _turned(names, theirs, weight)
    for path, parts in groups.items():
        form = forms.get(path) or _forms_of(names, path)[0]
        made = form.store(model.get_submodule(path), parts)
        stored |= {f"{names.layer(path)}.{name}": each for name, each in made.items()}
    return stored


def _names(model: Model) -> WeightNames:
    return family_of(model.config).weight_names(model.config)


def _group_of(names: WeightNames, name: str) -> tuple[str, str] | None:
    """The grouped layer that a tensor of ours is in, and the rest of the tensor's name."""
    for layer in names.groups:
        before, found, part = name.partition(f".{layer}.")
        if found:
            return f"{before}.{layer}", part
    return None


def _forms_of(names: WeightNames, path: str) -> tuple[GroupForm, ...]:
    return names.groups[path.rpartition(".")[2]]


def _turned(names: WeightNames, name: str, weight: Tensor) -> Tensor:
    """Turns the model's layout into the file's, and the file's into the model's."""
    return weight.t() if name.endswith(names.transposed) else weight


def stored_shapes(folder: Path) -> Shapes:
    """By the names in the files."""
    return {entry.key: entry.shape for entry in stored_tensors(folder)}


def stored_tensors(folder: Path) -> list[Stored]:
    return [entry for path in weight_files(folder) for entry in _stored_in(path)]


def weight_files(folder: Path) -> list[Path]:
    """`folder` may itself be one."""
    if folder.is_file():
        return [folder]
    if not (listed := _listed(folder)):
        raise ZooError(f"{folder} has no {SINGLE_FILE} and no {TORCH_FILE}. Copy the weights in.")
    return [folder / name for name in shard_names(listed)] if is_index(listed.name) else [listed]


def _listed(folder: Path) -> Path | None:
    return next((folder / name for name in WEIGHT_FILES if (folder / name).exists()), None)


def is_index(name: str) -> bool:
    return name.endswith(".index.json")


def has_weights(folder: Path) -> bool:
    """Whether they are all there, which they are not before a download has ended."""
    return _listed(folder) is not None and all(path.exists() for path in weight_files(folder))


def is_only_described(folder: Path) -> bool:
    """Whether it has a published model's settings, without the weights."""
    is_published = (folder / "config.json").exists() and not (folder / "config.toml").exists()
    return is_published and not has_weights(folder)


def shard_names(index: Path) -> list[str]:
    files = read_object(index).get("weight_map")
    if not isinstance(files, dict) or not files:
        raise ZooError(f"{index} has no weight_map. Download it again.")
    for name in files.values():
        if not isinstance(name, str) or not _SHARD_NAME.fullmatch(name):
            raise ZooError(
                f"{index} lists {reprlib.repr(name)}, which is not the name of a file of weights "
                "beside it. Download it again."
            )
    return sorted(set(files.values()))


def read_weights(
    model: Model,
    folder: Path,
    placement: Placement,
    dtype: engine.dtype,
    quantize: str | None,
    keep_narrow: bool = False,
    change: Callable[[str, Matrix], Matrix] | None = None,
) -> None:
    """Gives a new model the folder's weights, once all their names and shapes are found right.

    A language model's go through `change` first, with their names.
    """
    names, listed = _names(model), _list_tensors(_names(model), folder)
    stored = published.join_matrices(listed, _names(model).transposed, read_packing(folder))
    own = {name: each for name, each in own_tensors(model).items() if not name.endswith(_COUNTER)}
    forms = _find_forms(model, stored)
    wanted = hub_tensors(model, own, forms)
    ignored = (_COUNTER, *names.ignored)
    stored = {name: x for name, x in stored.items() if name in wanted or not name.endswith(ignored)}
    for name in [name for name in stored if name not in wanted and name.endswith(".bias")]:
        is_packed = isinstance(stored.get(f"{name[:-4]}weight"), published.StoredMatrix)
        if is_packed and not dense(stored[name].read("cpu")).any():  # AutoGPTQ always writes one.
            del stored[name]
    tied = getattr(model.config, "tied", False)
    embedding = names.tensor("embedding.weight") if tied else ""
    copy = stored.pop(_HEAD, None) if tied else None
    if copy and embedding not in stored:  # Some writers keep a tied pair's other name.
        stored[embedding], copy = copy, None
    _check(wanted, stored, folder)
    del wanted
    blanks = own_tensors(placement.place(model)) if placement.count > 1 else {}
    blanks = {name: engine.zeros_like(each) for name, each in blanks.items()}

    def read(parameter: str) -> Matrix:
        if found := _group_of(names, parameter):
            (path, part), prefix = found, names.layer(found[0])
            loaded = forms[path].load(
                model.get_submodule(path),
                part,
                lambda name: cast(Tensor, stored[f"{prefix}.{name}"].read(placement.staging)),
            )
            return stack(loaded) if isinstance(loaded, list) else loaded
        name = names.tensor(parameter)
        entry, is_needed_whole = stored[name], quantize or change or (copy and name == embedding)
        if blanks and isinstance(entry, Stored) and not is_needed_whole:
            return entry.read_like(blanks[parameter], name.endswith(names.transposed))
        weight = entry.read(placement.staging)
        if not isinstance(weight, Tensor):
            return weight
        if copy and name == embedding and not _is_copy(copy, weight):
            raise ZooError(
                f"{copy.path} has a {_HEAD} of its own, but config.json ties it to the embedding. "
                "Set tie_word_embeddings to false there."
            )
        return _turned(names, name, weight)

    if isinstance(model, LanguageModel):
        fill(
            model,
            (lambda name: change(name, read(name))) if change else read,
            dtype,
            quantize,
            keep_narrow,
            placement,
        )
        return
    discard(model)
    for name, tensor in own_tensors(model.to(None if blanks else placement.device, dtype)).items():
        if not name.endswith(_COUNTER):
            value = dense(read(name)).to(dtype)
            value = engine.zeros_like(blanks[name], dtype=dtype).copy_(value) if blanks else value
            tensor.data = value.contiguous().realize()


def read_packing(folder: Path) -> Mapping[str, Any] | None:
    """How the folder's config.json says that its matrices are quantized, if it does."""
    table = read_object(folder / "config.json", optional=True) if folder.is_dir() else {}
    tables = (each for each in (table, table.get("text_config")) if isinstance(each, dict))
    return next(filter(None, (each.get("quantization_config") for each in tables)), None)


def _find_forms(model: Model, stored: Collection[str]) -> dict[str, GroupForm]:
    """For each grouped layer, the form that the files have most names of."""
    names, found = _names(model), {}
    for path, layer in model.named_modules():
        if path.rpartition(".")[2] in names.groups:
            forms, parts = _forms_of(names, path), dict(layer.named_parameters())
            counts = [
                sum(f"{names.layer(path)}.{name}" in stored for name in form.store(layer, parts))
                for form in forms
            ]
            found[path] = forms[counts.index(max(counts))]
    return found


def _is_copy(entry: published.Entry, weight: Tensor) -> bool:
    device = str(weight.device)
    return entry.dtype in _FLOATS and engine.equal(
        dense(entry.read(device)).to(weight.dtype), weight
    )


def write_weights(model: Model, weights: Mapping[str, Tensor], folder: Path) -> None:
    """`weights` go by the model's own names."""
    shards: list[dict[str, Tensor]] = []
    total, room = 0, 0
    for name, parameter in hub_tensors(model, {n: w.detach() for n, w in weights.items()}).items():
        size = parameter.numel() * parameter.element_size()
        if size > room:
            shards.append({})
            room = SHARD_BYTES
        shards[-1][name] = parameter
        total, room = total + size, room - size
    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if shards[1:] else SINGLE_FILE
        engine.save(shard, folder / file, metadata={"format": "pt"})
        files |= dict.fromkeys(shard, file)
    if shards[1:]:
        write_object(folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": files})


def _list_tensors(names: WeightNames, folder: Path) -> dict[str, Stored]:
    """From the files' headers alone."""
    stored: dict[str, Stored] = {}
    for path in weight_files(folder):
        for entry in _stored_in(path):
            name = names.usual(entry.key)
            if name in stored:
                raise ZooError(f"{folder} holds {name} twice. Download the weights again.")
            if not (names.skipped and re.match(names.skipped, name)):
                stored[name] = entry
    return stored


def _stored_in(path: Path) -> list[Stored]:
    if not path.is_file():
        raise ZooError(f"{path} is missing. Copy it in, or download the model again.")
    try:
        return list(read_any_header(path).values())
    except DamagedFileError as error:
        raise ZooError(f"{error} Download it again.") from error


def _check(
    wanted: Mapping[str, Tensor], stored: Mapping[str, published.Entry], folder: Path
) -> None:
    problems = [f"{name} is missing" for name in wanted if name not in stored]
    for name, entry in stored.items():
        if name not in wanted:
            problems.append(f"{entry.key} is not expected")
        elif entry.shape != (shape := tuple(wanted[name].shape)):
            problems.append(f"{entry.key} has shape {list(entry.shape)}, not {list(shape)}")
        elif entry.dtype not in (
            kinds := ("U8",) if wanted[name].dtype == engine.uint8 else _FLOATS
        ):
            problems.append(f"{entry.key} is {entry.dtype}, not one of {', '.join(kinds)}")
    if problems:
        raise ZooError(
            f"the weights in {folder} do not fit its config.json: {summarize(problems)}. "
            "Use the files of one and the same model."
        )
