"""Gives a model the weights of a GGUF file."""

import reprlib

import engine
from zoo.devices.placement import Placement
from zoo.errors import ZooError
from zoo.files.tensor_file import from_bytes, list_misfits, summarize
from zoo.gguf.architectures import ROPE_FACTORS, reorder_rows, tensor_name
from zoo.gguf.blocks import LAYOUTS, repack
from zoo.gguf.file import GGUFFile
from zoo.models.decoders.interface import LanguageModel
from zoo.quantize.layers import Matrix
from zoo.quantize.models import fill

_FLOATS = ("F32", "F16", "BF16")


def stored_bytes(file: GGUFFile, dtype: engine.dtype | None) -> int:
    """The memory that the weights will take, if they are not quantized anew."""
    return sum(
        tensor.n_elements * engine.finfo(dtype).bits // 8
        if dtype and tensor.tensor_type.name in _FLOATS
        else tensor.n_bytes
        for tensor in file.tensors.values()
    )


def read_weights(
    model: LanguageModel,
    file: GGUFFile,
    placement: Placement,
    dtype: engine.dtype | None,
    kind: str | None,
) -> None:
    """With no `dtype`, the matrices stay as wide as they are stored, and the rest is float32."""

    def read(parameter: str) -> Matrix:
        name = tensor_name(parameter)
        rows = reorder_rows(file.read_rows(name), name, model.config, to_file=False)
        if (stored := file.tensors[name].tensor_type.name) in LAYOUTS:
            return repack(rows.reshape(len(rows), -1), stored, placement.staging)
        return from_bytes(rows, stored, file.shape(name), placement.staging)

    _check(model, file)
    fill(model, read, dtype or engine.float32, kind, dtype is None, placement)


def _check(model: LanguageModel, file: GGUFFile) -> None:
    wanted = {tensor_name(name): tuple(each.shape) for name, each in model.named_parameters()}
    found = {name: file.shape(name) for name in file.tensors if name != ROPE_FACTORS}
    if problems := list_misfits(wanted, found):
        raise file.error(f"its weights do not fit its settings: {summarize(problems)}")
    for name, shape in found.items():
        known = (*_FLOATS, *LAYOUTS) if len(shape) == 2 else _FLOATS
        if (stored := file.tensors[name].tensor_type.name) not in known:
            raise ZooError(
                f"{file.path} has {reprlib.repr(name)} as {stored}, and only {', '.join(known)} "
                "are supported. Choose another of the model's files, such as Q4_K_M or Q8_0."
            )
