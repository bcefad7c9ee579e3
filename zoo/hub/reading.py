"""Reads the model and the tokenizer of a folder in the hub's format, or of a GGUF file."""

import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import engine
from zoo.devices.placement import Placement
from zoo.files.json_file import read_object
from zoo.gguf import architectures, reading, vocabulary
from zoo.gguf.file import GGUFFile, is_gguf
from zoo.hub import adapters, origins
from zoo.hub.architectures import lacks_head, outline, read_config
from zoo.hub.inputs import read_inputs
from zoo.hub.memory import check_room
from zoo.hub.weights import read_packing, read_weights, stored_tensors
from zoo.models.decoders.interface import LanguageSettings
from zoo.models.embedder import is_embedding_file
from zoo.models.origin import Origin
from zoo.tokenizer import Tokenizer
from zoo.tokenizer.files import has_vocabulary

_NARROW = {"F16": engine.float16, "BF16": engine.bfloat16}

log = logging.getLogger(__name__)


def read_model(
    folder: str | os.PathLike[str],
    device: Any = None,
    dtype: engine.dtype | None = None,
    quantize: str | None = None,
    keep_narrow: bool = False,
) -> Any:
    """The model without any adapter, in eval mode. It computes in float32 by default.

    With `keep_narrow`, a language model's 16-bit matrices stay so, as do a GGUF's with no `dtype`.
    """
    folder, working = Path(folder), dtype or engine.float32
    placement = Placement.of(device)
    file = GGUFFile(folder) if is_gguf(folder) else None
    config = architectures.read_config(file) if file else read_config(folder)
    origin = origins.read_origin(folder, config)
    if origin.is_part:
        log.warning(
            f"{folder} also takes pictures or sound. Only its text model is loaded, and only that "
            "is trained and exported."
        )
    if isinstance(config, LanguageSettings) and lacks_head(folder):
        log.warning(f"{folder} is made for vectors. Text that it generates may be meaningless.")
    engine.empty_cache(placement.device)
    held, size = working, None
    if file:
        dtype = None if keep_narrow else dtype
        size = None if quantize else reading.stored_bytes(file, dtype)
    elif not quantize and read_packing(folder):
        size = sum(len(each.span) for each in stored_tensors(folder))
    elif keep_narrow and isinstance(config, LanguageSettings):
        held = stored_dtype(folder)
    check_room(config, placement, held, quantize, size)
    model = outline(config)
    if file:
        reading.read_weights(model, file, placement, dtype, quantize)
    else:
        read_weights(model, folder, placement, working, quantize, keep_narrow)
    model.origin = origin
    return model.eval()


def read_origin(folder: Path) -> Origin:
    """An adapter's is its base's, with its own settings for inputs, generating and pooling."""
    if (base := _base(folder)) == folder:
        return origins.read_origin(folder, read_config(folder))
    origin, own = read_origin(base), read_object(folder / "generation_config.json", optional=True)
    files = origin.files
    if (folder / "modules.json").exists():
        beside = origins.read_side_files(folder)[0]
        files = {name: each for name, each in files.items() if not is_embedding_file(name)}
        files |= {name: each for name, each in beside.items() if is_embedding_file(name)}
    generation = own or origin.generation
    return replace(origin, generation=generation, files=files, inputs=read_inputs(folder))


def _base(folder: Path) -> Path:
    return adapters.find_base(folder) if adapters.holds_adapter(folder) else folder


def stored_dtype(folder: Path) -> engine.dtype:
    """The 16-bit dtype of the model's weights if they all have it, and else float32.

    GGUF keeps vectors and positions in float32 whatever their precision, so those do not count.
    """
    if (base := _base(folder)) != folder:
        return stored_dtype(base)
    if is_gguf(folder):
        file = GGUFFile(folder)
        names = (n for n in file.tensors if len(file.shape(n)) == 2 and "position" not in n)
        kinds = {file.tensors[name].tensor_type.name for name in names}
    else:
        stored = (each for each in stored_tensors(folder) if each.key.endswith(".weight"))
        kinds = {each.dtype for each in stored}
    return _NARROW.get(kinds.pop(), engine.float32) if len(kinds) == 1 else engine.float32


def read_tokenizer(folder: Path, kind: type[Tokenizer] = Tokenizer) -> Tokenizer:
    if is_gguf(folder):
        return vocabulary.read_tokenizer(GGUFFile(folder))
    if (base := _base(folder)) == folder:
        return kind.from_folder(folder)
    return kind.from_folder(folder, base) if has_vocabulary(folder) else read_tokenizer(base, kind)
