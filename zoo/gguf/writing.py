"""Writes a model as a GGUF file of 16-bit or 32-bit weights, which llama.cpp runs and quantizes."""

from collections.abc import Mapping
from pathlib import Path

import gguf
from gguf import GGMLQuantizationType, LlamaFileType

import engine
from engine import Tensor
from zoo.files.atomic import replacing
from zoo.gguf.architectures import form_of, write_config
from zoo.gguf.sampling import write_sampling
from zoo.gguf.tensors import stored_tensors
from zoo.gguf.vocabulary import write_tokenizer
from zoo.models.decoders.interface import LanguageModel
from zoo.models.origin import origin_of
from zoo.tokenizer import Tokenizer

_KINDS = {
    engine.float32: (GGMLQuantizationType.F32, LlamaFileType.ALL_F32),
    engine.float16: (GGMLQuantizationType.F16, LlamaFileType.MOSTLY_F16),
    engine.bfloat16: (GGMLQuantizationType.BF16, LlamaFileType.MOSTLY_BF16),
}


def write_model(
    model: LanguageModel, weights: Mapping[str, Tensor], tokenizer: Tokenizer, path: Path
) -> None:
    """The file appears whole or not at all."""
    config, (matrix_kind, file_kind) = model.config, _KINDS[model.dtype]
    form, weights = form_of(config), {name: each.detach().cpu() for name, each in weights.items()}
    stored = stored_tensors(model, weights)
    names = {name: form.tensor_name(name, config) for name in weights}
    writer = gguf.GGUFWriter(None, form.architecture)
    writer.add_file_type(file_kind)
    write_config(writer, config, {names[name]: tuple(x.shape) for name, x in stored.items()})
    write_sampling(writer, origin_of(model).generation)
    write_tokenizer(writer, tokenizer, config.vocabulary)
    for name, weight in stored.items():
        kind = matrix_kind
        if weights[name].ndim != 2 or model.keeps_whole(name):  # llama.cpp needs these wide.
            weight, kind = weight.float(), GGMLQuantizationType.F32
        bits = weight.view(engine.int16) if weight.dtype == engine.bfloat16 else weight
        rows = bits.contiguous().clone().numpy()
        if found := form.order(name, rows.shape, config):
            rows = rows.take(found[1], axis=found[0])
        writer.add_tensor(names[name], rows, raw_dtype=kind)
    with replacing(path) as scratch:
        try:
            writer.write_header_to_file(scratch)
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()
