"""Writes a model as a GGUF file that llama.cpp runs, with its weights as they are or quantized."""

from collections.abc import Mapping
from pathlib import Path

import gguf
from gguf import GGMLQuantizationType, LlamaFileType

import engine
from engine import Tensor
from zoo.files.atomic import replacing
from zoo.gguf.architectures import form_of, write_config
from zoo.gguf.quantizing import MIXTURES, choose_types, to_blocks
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
    model: LanguageModel,
    weights: Mapping[str, Tensor],
    tokenizer: Tokenizer,
    path: Path,
    mixture: str | None = None,
) -> None:
    """The file appears whole or not at all."""
    config, (matrix_kind, file_kind) = model.config, _KINDS[model.dtype]
    form, weights = form_of(config), {name: each.detach().cpu() for name, each in weights.items()}
    stored = stored_tensors(model, weights)
    names = {name: form.tensor_name(name, config) for name in weights}
    writer = gguf.GGUFWriter(None, form.architecture)
    writer.add_file_type(MIXTURES[mixture][0] if mixture else file_kind)
    matrices = [x for x in stored if weights[x].ndim == 2 and not model.keeps_whole(x)]
    shapes = {names[name]: tuple(stored[name].shape) for name in matrices}
    types = choose_types(mixture, shapes) if mixture else {}
    if mixture:
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    write_config(writer, config, {names[name]: tuple(x.shape) for name, x in stored.items()})
    write_sampling(writer, origin_of(model).generation)
    write_tokenizer(writer, tokenizer, config.vocabulary)
    for name, weight in stored.items():
        kind = matrix_kind
        if name not in matrices or names[name] in types:  # llama.cpp needs the first wide.
            weight, kind = weight.float(), GGMLQuantizationType.F32
        bits = weight.view(engine.int16) if weight.dtype == engine.bfloat16 else weight
        rows = bits.contiguous().clone().numpy()
        if found := form.order(name, rows.shape, config):
            rows = rows.take(found[1], axis=found[0])
        if quantized := types.get(names[name]):
            rows, kind = to_blocks(rows, quantized), GGMLQuantizationType[quantized]
        writer.add_tensor(names[name], rows, raw_dtype=kind)
    with replacing(path) as scratch:
        try:
            writer.write_header_to_file(scratch)
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()
