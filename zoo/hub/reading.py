"""Reads the model and the tokenizer of a folder in the hub's format, or of a GGUF file."""

import os
from pathlib import Path
from typing import Any

import engine
from zoo.devices.placement import Placement
from zoo.gguf import architectures, reading, vocabulary
from zoo.gguf.file import GGUFFile, is_gguf
from zoo.hub.architectures import outline, read_config
from zoo.hub.memory import check_room
from zoo.hub.origins import read_origin
from zoo.models.decoders.interface import LanguageSettings
from zoo.tokenizer import Tokenizer
from zoo.weights import read_weights, stored_tensors

_NARROW = {"F16": engine.float16, "BF16": engine.bfloat16}


def read_model(
    folder: str | os.PathLike[str],
    device: Any = None,
    dtype: engine.dtype | None = None,
    quantize: str | None = None,
    keep_narrow: bool = False,
) -> Any:
    """The model, in eval mode. It computes in float32 unless told otherwise.

    With `keep_narrow`, a language model's 16-bit matrices stay so, as do a GGUF's with no `dtype`.
    """
    folder, working = Path(folder), dtype or engine.float32
    placement = Placement.of(device)
    file = GGUFFile(folder) if is_gguf(folder) else None
    config = architectures.read_config(file) if file else read_config(folder)
    origin = read_origin(folder, config)
    engine.empty_cache(placement.device)
    held, size = working, None
    if file:
        dtype = None if keep_narrow else dtype
        size = None if quantize else reading.stored_bytes(file, dtype)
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


def stored_dtype(folder: Path) -> engine.dtype:
    """The 16-bit dtype of the model's weights if they all have it, and else float32.

    GGUF keeps vectors and positions in float32 whatever their precision, so those do not count.
    """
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
    return kind.from_folder(folder)
