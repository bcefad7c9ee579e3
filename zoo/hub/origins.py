"""Reads what a checkpoint holds beside its weights and its tokenizer, for a model to carry."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from zoo.base.errors import ZooError
from zoo.files.json_file import read_object
from zoo.gguf.file import GGUFFile, is_gguf
from zoo.gguf.sampling import read_sampling
from zoo.hub.architectures import ADAPTER_FILE, lacks_head, text_model
from zoo.hub.inputs import INPUTS_KEY, read_inputs
from zoo.hub.weights import PICKLE_SUFFIXES
from zoo.models import family_of
from zoo.models.base import Settings
from zoo.models.decoders.generation import generation_in
from zoo.models.decoders.interface import LanguageSettings
from zoo.models.origin import Origin
from zoo.models.settings import TIED
from zoo.tokenizer.files import FILES, TEMPLATE_FOLDER

MAX_SIDE_BYTES = 2**26  # of a model's side files together, which it holds in memory
RUN_SIDE_FILES = "side_files"  # In a run folder they lie apart, where they overwrite nothing.
PART_KEY = "zoo_began_as_text_model"  # in a run's config.json
# The files that are written from the model's settings and by its tokenizer.
DESCRIPTION = ("config.json", "generation_config.json", *FILES, f"{TEMPLATE_FOLDER}/*.jinja")
# Of weights in any format. Beside newer weights, other programs would load these.
WEIGHT_SUFFIXES = (
    *PICKLE_SUFFIXES,
    *(".safetensors", ".gguf", ".ggml", ".onnx", ".onnx_data", ".h5", ".keras", ".pb", ".tflite"),
    *(".msgpack", ".ot", ".npz", ".mlmodel", ".mlpackage", ".pte", ".engine", ".llamafile"),
    *(".hdf5", ".npy", ".ort", ".trt", ".plan", ".ptl", ".pt2", ".torchscript", ".nemo"),
)
# The top, sentence-transformers' modules, such as 1_Pooling, and a model card's pictures.
_PLACES = ("*", "[0-9]*_*/*", "assets/*", "figures/*", "images/*")


def read_origin(folder: Path, architecture: Settings) -> Origin:
    """Of a model's folder, a run folder or a file of weights."""
    if is_gguf(folder):
        return Origin(str(folder), generation=read_sampling(GGUFFile(folder)))
    if not (folder / "config.json").exists():
        return Origin(str(folder))
    whole = read_object(folder / "config.json")
    settings = text_model(whole, family_of(architecture), folder / "config.json")
    is_part, began_as_part = settings is not whole, bool(settings.pop(PART_KEY, False))
    settings.pop(INPUTS_KEY, None)  # A run that starts from this model has its own.
    if isinstance(architecture, LanguageSettings) and architecture.tied and lacks_head(folder):
        settings[TIED] = True
    path = folder / "generation_config.json"
    older = generation_in(settings) if isinstance(architecture, LanguageSettings) else {}
    generation = read_object(path) if path.exists() else older
    files, left_out = read_side_files(folder)
    facts = is_part, is_part or began_as_part, read_inputs(folder)
    return Origin(str(folder), architecture, settings, generation, files, left_out, *facts)


def read_side_files(folder: Path) -> tuple[dict[str, bytes], tuple[str, ...]]:
    """With the names of those that are left out."""
    home = folder / RUN_SIDE_FILES if (folder / "config.toml").exists() else folder
    try:
        found = (each for pattern in _PLACES for each in home.glob(pattern) if each.is_file())
        paths = {each.relative_to(home).as_posix(): each for each in found}
        foreign = [
            name for name in paths if _is_side_file(name) and _is_foreign(paths[name], folder)
        ]
        sizes = {name: each.stat().st_size for name, each in paths.items() if name not in foreign}
        names, too_large = choose_side_files(sizes)
        files = {name: (home / name).read_bytes() for name in names}
    except OSError as error:
        raise ZooError(
            f"cannot read {error.filename}: {error.strerror}. Make it readable, or move it out of "
            "the model's folder."
        ) from error
    return files, (*too_large, *foreign)


def choose_side_files(sizes: Mapping[str, int]) -> tuple[list[str], list[str]]:
    """Of a folder's files, the side files that fit the limit, smallest first, and the others."""
    names = sorted(filter(_is_side_file, sizes), key=lambda name: (sizes[name], name))
    room = MAX_SIDE_BYTES
    for count, name in enumerate(names):
        if (room := room - sizes[name]) < 0:
            return names[:count], names[count:]
    return names, []


def _is_foreign(file: Path, folder: Path) -> bool:
    """A cloned repository may link to any file of this machine, and an export gets published. The
    hub's cache has only links that its client made."""
    home = folder.resolve()
    return home.parent.name != "snapshots" and not file.resolve().is_relative_to(home)


def _is_side_file(name: str) -> bool:
    """Other subfolders hold checkpoints and conversions, and hidden files are their tools' own."""
    if "/" in name:
        is_placed = name.count("/") == 1 and any(fnmatchcase(name, each) for each in _PLACES[1:])
        return is_placed and "/." not in name
    is_weights = name.lower().removesuffix(".index.json").endswith(WEIGHT_SUFFIXES)
    return not (
        is_weights
        or name.startswith(".")
        or name
        in ("config.toml", ADAPTER_FILE)  # They would make a run or an adapter of an export.
        or any(fnmatchcase(name, pattern) for pattern in DESCRIPTION)
    )
