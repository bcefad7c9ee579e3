"""Checkpoints that were published quantized, and the quantized GGUF files that zoo writes."""

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch

import engine
from tests.zoo.conftest import invoke
from tests.zoo.families import llama_cpp, samples
from tests.zoo.families.samples import each
from tests.zoo.language import references
from zoo import ZooError, load
from zoo.gguf.quantizing import to_blocks
from zoo.quantize.models import packed_matrices

GROUP = 32
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def words(fields, bits, order=None):
    """Along the rows, from the lowest bits on."""
    fields = fields.reshape(len(fields), -1, 32 // bits).long()[..., order or slice(None)]
    return (fields << torch.arange(0, 32, bits)).sum(-1).int()


def integers(weight, bits, is_symmetric=False, is_shuffled=False):
    """Codes, zeros, scales and each input's group, and the weights that they stand for."""
    outputs, inputs = weight.shape
    index = (torch.randperm(inputs) if is_shuffled else torch.arange(inputs)) // GROUP
    scales = ((1 + torch.rand(outputs, inputs // GROUP)) * 2.0**-bits).half()
    zeros = 2 ** (bits - 1) + torch.randint(-3, 3, scales.shape) * (not is_symmetric)
    codes = (weight / scales[:, index] + zeros[:, index]).round().clamp(0, 2**bits - 1).long()
    return codes, zeros, scales, index.int(), (codes - zeros[:, index]) * scales[:, index].float()


def awq(weight):
    codes, zeros, scales, _, wanted = integers(weight, 4)
    packed = {"qweight": words(codes.T, 4, AWQ_ORDER), "qzeros": words(zeros.T, 4, AWQ_ORDER)}
    return packed | {"scales": scales.T}, wanted


def gptq(weight, bits=4, less=1, **options):
    codes, zeros, scales, index, wanted = integers(weight, bits, **options)
    packed = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T - less, bits)}
    return packed | {"scales": scales.T, "g_idx": index, "bias": torch.zeros(len(codes))}, wanted


def compressed(weight):
    codes, zeros, scales, _, wanted = integers(weight, 4)
    packed = {"weight_packed": words(codes, 4), "weight_zero_point": words(zeros.T, 4).T}
    return packed | {"weight_scale": scales, "weight_shape": torch.tensor(weight.shape)}, wanted


def int8(weight):
    scales = (weight.abs().amax(1, keepdim=True) / 127).bfloat16()
    codes = (weight / scales).round().clamp(-128, 127)
    return {"weight": codes.to(torch.int8), "weight_scale": scales}, codes * scales.float()


def fp8(weight, block=None):
    shape = [-(-n // size) for n, size in zip(weight.shape, block, strict=True)] if block else ()
    scales = each_scale = (1 + torch.rand(shape)) / 256
    for dim, size in enumerate(block or ()):
        each_scale = each_scale.repeat_interleave(size, dim).narrow(dim, 0, weight.shape[dim])
    values = (weight / each_scale).to(torch.float8_e4m3fn)
    extra = (
        {"weight_scale_inv": scales}
        if block
        else {"weight_scale": scales, "input_scale": 2 * scales}
    )
    return {"weight": values, **extra}, values.float() * each_scale


FORMS = {
    "awq": ({"quant_method": "awq", "bits": 4, "version": "gemm"}, awq),
    "gptq in the order of activations": (
        {"quant_method": "gptq"},
        lambda x: gptq(x, is_shuffled=True),
    ),
    "gptq in 8 bits": (
        {"quant_method": "gptq", "bits": 8},
        lambda x: gptq(x, 8, is_symmetric=True),
    ),
    "gptq 2": ({"quant_method": "gptq", "checkpoint_format": "gptq_v2"}, lambda x: gptq(x, less=0)),
    "compressed": ({"quant_method": "compressed-tensors", "format": "pack-quantized"}, compressed),
    "int8": ({"quant_method": "compressed-tensors", "format": "int-quantized"}, int8),
    "fp8": ({"quant_method": "fp8"}, fp8),
    "fp8 in blocks": (
        {"quant_method": "fp8", "weight_block_size": [48, 32]},
        lambda x: fp8(x, (48, 32)),
    ),
}


def publish(folder, form, family="Llama"):
    """Returns transformers' model with the values that the files stand for."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    samples.save(samples.configure(family, head_dim=16, **sizes), folder)
    (settings, quantize), path = FORMS[form], folder / "model.safetensors"
    plain, stored = safetensors.torch.load_file(path), {}
    for name, weight in dict(plain).items():
        if ".layers." in name and weight.ndim == 2 and not name.endswith(".gate.weight"):
            parts, plain[name] = quantize(weight)
            stored = {name.replace("weight", k): x.contiguous() for k, x in parts.items()} | stored
        else:
            stored[name] = weight
    safetensors.torch.save_file(plain, path, {"format": "pt"})
    reference = samples.load(folder)
    safetensors.torch.save_file(stored, path, {"format": "pt"})
    references.edit_json(folder / "config.json", quantization_config=settings)
    return reference


@pytest.mark.parametrize("form", each(FORMS, ["awq"]))
def test_a_quantized_checkpoint_stays_packed_and_exports(form, tokens, tmp_path):
    reference = publish(tmp_path / "model", form)
    model = load(tmp_path / "model")
    assert len(packed_matrices(model)) == 7
    assert references.logit_error(model, reference, tokens) < 0.02  # Scales and offsets are fp16.
    assert invoke("export", tmp_path / "model", "--out", tmp_path / "out").code == 0
    for name, weight in samples.load(tmp_path / "out").state_dict().items():
        torch.testing.assert_close(weight, reference.state_dict()[name], atol=5e-4, rtol=0)


@pytest.mark.exhaustive
@pytest.mark.parametrize("strategy", ["data", "tensor"])
@pytest.mark.parametrize("form", ["awq", "fp8"])
def test_a_quantized_checkpoint_loads_onto_two_devices(form, strategy, tokens, tmp_path):
    reference = publish(tmp_path, form)
    model = load(tmp_path, ["cpu:0", "cpu:1"], strategy=strategy)
    assert len(packed_matrices(model)) == 7
    found = model(engine.tensor(tokens, device=model.device)).detach().numpy()
    wanted = samples.logits_of(reference, tokens)
    assert np.abs(found - wanted).max() < 0.02 * wanted.std()


@pytest.mark.parametrize("form", each(["awq", "fp8", "gptq in the order of activations"]))
def test_quantized_experts(form, tokens, tmp_path):
    reference = publish(tmp_path, form, "Mixtral")
    model = load(tmp_path)
    assert len(packed_matrices(model)) == 7
    found, wanted = model(engine.tensor(tokens)).detach(), samples.logits_of(reference, tokens)
    assert np.abs(found.numpy() - wanted).mean() < 0.02 * wanted.std()


@pytest.mark.parametrize(
    ("settings", "tensors", "phrase"),
    [
        ({"quant_method": "bitsandbytes"}, {}, "'bitsandbytes', and only fp8"),
        ({"version": "gemv"}, {}, "whose version is 'gemv'"),
        ({"bits": 3}, {}, "whose bits is 3"),
        ({}, {"scales": torch.ones(2, 8)}, r"its scales is F32 of the shape \[2, 8\]"),
        ({}, {"qzeros": None}, "it has no qzeros"),
        ({}, {"rotation": torch.ones(2)}, "rotation is not expected"),
    ],
)
def test_what_is_not_understood_is_refused(settings, tensors, phrase, tmp_path):
    publish(tmp_path, "awq")
    references.edit_json(tmp_path / "config.json", quantization_config=FORMS["awq"][0] | settings)
    stored = safetensors.torch.load((path := tmp_path / "model.safetensors").read_bytes())
    stored |= {f"model.layers.0.mlp.up_proj.{name}": x for name, x in tensors.items()}
    safetensors.torch.save_file({name: x for name, x in stored.items() if x is not None}, path)
    with pytest.raises(ZooError, match=phrase):
        load(tmp_path)


@pytest.mark.parametrize("kind", each(["Q4_K", "Q5_K", "Q6_K"], ["Q4_K"]))
def test_blocks_with_a_span_hold_their_weights(kind, rng):
    weight = rng.standard_normal((4, 512)).astype(np.float32)
    weight[1, :256] = 0
    found = gguf.dequantize(to_blocks(weight, kind), gguf.GGMLQuantizationType[kind])
    assert (found - weight).std() < 1.3 / 2 ** int(kind[1]) and not found[1, :256].any()


@pytest.mark.parametrize(
    ("family", "width", "mixture"),
    [
        pytest.param(*case, marks=pytest.mark.exhaustive)
        for case in [
            *(("GPT2", 256, mixture) for mixture in ("q8_0", "q4_0", "q4_k_m")),
            ("Llama", 96, "q4_k_m"),
            ("Mixtral", 256, "q4_k_m"),
        ]
    ],
)
def test_a_quantized_gguf_file_is_what_llama_cpp_makes(family, width, mixture, tmp_path):
    sizes = {"n_embd": width, "n_inner": 256} if family == "GPT2" else {"intermediate_size": 256}
    sizes |= {"num_local_experts": 8, "sliding_window": None} if family == "Mixtral" else {}
    config = samples.configure(family, hidden_size=width, num_hidden_layers=4, **sizes)
    samples.save(config, tmp_path / "model")
    assert invoke("export", "model", "--out", "plain.gguf").code == 0
    assert invoke("export", "model", "--out", "ours.gguf", "--quantize", mixture).code == 0
    llama_cpp.run("llama-quantize", "plain.gguf", "theirs.gguf", mixture.upper(), 1)
    ours, theirs = (
        {x.name: x for x in gguf.GGUFReader(f"{name}.gguf").tensors} for name in ("ours", "theirs")
    )
    assert {n: x.tensor_type for n, x in ours.items()} == {
        n: x.tensor_type for n, x in theirs.items()
    }
    for name, tensor in ours.items():
        found, wanted = (gguf.dequantize(x.data, x.tensor_type) for x in (tensor, theirs[name]))
        assert np.isclose(found, wanted, atol=1e-3).mean() > 0.99, name
    assert np.isfinite(llama_cpp.last_logits("ours.gguf", "A text")).all()


def test_only_gguf_files_are_written_quantized(narrow_llama):
    export = "export", narrow_llama[0], "--quantize"
    assert invoke(*export, "q8_0", "--out", "folder").refused("only GGUF files", "folder.gguf")
    assert invoke(*export, "int4", "--out", "m.gguf").refused("quantize cannot be")
