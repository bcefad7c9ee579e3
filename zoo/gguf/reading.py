"""Gives a model the weights of a GGUF file."""

import reprlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

import engine
from engine import Tensor
from zoo.base.errors import ZooError
from zoo.devices.placement import Placement
from zoo.files.tensor_file import from_bytes, list_misfits, summarize
from zoo.gguf.architectures import ROTARY_TENSORS, form_of
from zoo.gguf.blocks import LAYOUTS, repack
from zoo.gguf.file import GGUFFile
from zoo.gguf.tensors import stored_tensors
from zoo.models.decoders.interface import LanguageModel
from zoo.quantize.kinds import INT8
from zoo.quantize.layers import Matrix
from zoo.quantize.models import fill, own_tensors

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
    form, config = form_of(model.config), model.config
    shapes = {name: tuple(each.shape) for name, each in own_tensors(model).items()}

    def read(name: str) -> Matrix:
        source, half = _find(file, form.tensor_name(name, config))
        rows, stored = file.read_rows(source), file.tensors[source].tensor_type.name
        if half is not None:
            rows = np.split(rows, 2, axis=1)[half]
        rows = rows.reshape(shapes[name][0], -1)
        dim, order = form.order(name, shapes[name], config) or (None, np.arange(0))
        rows = rows[np.argsort(order)] if dim == 0 else rows
        if stored not in LAYOUTS:
            shape = (len(rows), -1) if len(shapes[name]) > 1 else (-1,)
            weight = form.from_file(name, from_bytes(rows, stored, shape, placement.staging))
            return _with_columns(weight, order) if dim == 1 else weight
        packed = repack(rows, stored, placement.staging)
        if dim == 1:  # The blocks of a row cannot be parted, so it is rounded again, finely.
            return INT8.apply(_with_columns(packed.dequantize(), order))
        return packed

    _check(model, file)
    fill(model, read, dtype or engine.float32, kind, dtype is None, placement)


def _with_columns(weight: Tensor, order: NDArray[Any]) -> Tensor:
    return weight[:, engine.tensor(np.argsort(order), device=weight.device)]


def _find(file: GGUFFile, name: str) -> tuple[str, int | None]:
    """The tensor with these weights, and if it has two kinds, which half of an expert's rows."""
    for half, part in enumerate(("gate", "up")):
        joined = name.replace(f".ffn_{part}_exps.weight", ".ffn_gate_up_exps.weight")
        if name not in file.tensors and joined in file.tensors:
            return joined, half
    return name, None


def _check(model: LanguageModel, file: GGUFFile) -> None:
    form, config = form_of(model.config), model.config
    wanted, matrices = {}, set()
    for name, weight in stored_tensors(model, own := own_tensors(model)).items():
        source, half = _find(file, form.tensor_name(name, config))
        wanted[source] = tuple(
            2 * n if half is not None and dim == 1 else n for dim, n in enumerate(weight.shape)
        )
        if own[name].ndim == 2:
            matrices.add(source)
    used = (name for name in file.tensors if name in wanted or not form.is_unused(name, config))
    found = {name: file.shape(name) for name in used if name not in ROTARY_TENSORS}
    if problems := list_misfits(wanted, found):
        raise file.error(f"its weights do not fit its settings: {summarize(problems)}")
    for name in found:
        known = (*_FLOATS, *LAYOUTS) if name in matrices else _FLOATS
        if (stored := file.tensors[name].tensor_type.name) not in known:
            raise ZooError(
                f"{file.path} has {reprlib.repr(name)} as {stored}, and only {', '.join(known)} "
                "are supported. Choose another of the model's files, such as Q4_K_M or Q8_0."
            )
