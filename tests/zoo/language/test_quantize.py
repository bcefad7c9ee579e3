"""Quantized models and LoRA over them, against the gguf package, PyTorch and transformers."""

import copy
import json

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Kind

import engine
from engine import nn
from tests.zoo.conftest import invoke
from tests.zoo.language import references
from zoo import ZooError, hub, load
from zoo.config.migration import migrate
from zoo.config.sections import FinetuneConfig
from zoo.hub.weights import hub_tensors
from zoo.loading import load_language
from zoo.models import LlamaConfig
from zoo.quantize import float8, rounding
from zoo.quantize.kinds import KINDS
from zoo.quantize.models import packed_matrices, unpack

TEXT = "".join(f"{n} and {n} make {2 * n}.\n" for n in range(120))


@pytest.fixture
def weight(rng):
    values = rng.standard_t(6, (64, 64)).astype(np.float32) / 10
    values[3] = 0
    return values


def rounded(weight, kind, importance=None):
    chosen = KINDS[kind]("other", weight.shape[1])
    return chosen.apply(engine.tensor(weight), importance).dequantize().numpy()


def by_llama_cpp(weight, kind):
    return gguf.dequantize(gguf.quantize(weight, kind), kind)


def test_int8_is_as_close_as_q8_0(weight):
    ours, theirs = rounded(weight, "int8"), by_llama_cpp(weight, Kind.Q8_0)
    assert np.square(ours - weight).sum() <= 1.01 * np.square(theirs - weight).sum()
    assert not ours[3].any()


def test_q4_0_fits_large_weights_closer_than_llama_cpps_in_every_group(weight):
    ours, theirs = (
        np.square((each - weight) * weight).reshape(-1, 32).sum(1)
        for each in (rounded(weight, "q4_0"), by_llama_cpp(weight, Kind.Q4_0))
    )
    assert (ours <= 1.02 * theirs).all()  # Scales are rounded to float16.
    assert ours.sum() < 0.9 * theirs.sum()


def test_int4_is_closer_than_q4_1_and_closest_where_inputs_are_large(weight):
    plain, theirs = rounded(weight, "int4") - weight, by_llama_cpp(weight, Kind.Q4_1) - weight
    assert np.square(plain).sum() < 0.9 * np.square(theirs).sum() and not plain[3].any()
    importance = engine.tensor([1000.0, *[1.0] * 31] * 2)
    guided = rounded(weight, "int4", importance) - weight
    assert np.square(guided[:, ::32]).sum() < 0.05 * np.square(plain[:, ::32]).sum()


def test_a_run_of_the_first_format_keeps_its_int4():
    table = {"format": 1, "finetune": {"quantize": "int4"}}
    migrate(table)
    assert FinetuneConfig(**table["finetune"]).packing == "q4_0"
    assert KINDS["q4_0"]("other", 256).form == nn.BlockFormat(4, group=32, zero=8)
    assert KINDS["q4_0"]("head", 256).form == nn.BlockFormat(8, group=32, zero=128)


def test_fp8_is_the_same_matrix_with_tensor_cores_and_without(weight, rng):
    rows, x = torch.tensor(weight), rng.standard_normal((5, 64)).astype(np.float32)

    def as_float8(rows):
        scales = rows.abs().amax(1, keepdim=True).clamp(min=1e-20) / 448
        return (rows * (1 / scales)).to(torch.float8_e4m3fn).float() * scales

    matrix, wanted = KINDS["fp8"]("other", 64).apply(engine.tensor(weight)), as_float8(rows)
    np.testing.assert_allclose(matrix.dequantize().numpy(), wanted, rtol=1e-6)
    np.testing.assert_allclose(float8.as_blocks(matrix).dequantize().numpy(), wanted, rtol=5e-4)
    found = matrix.to(engine.float32)(engine.tensor(x)).numpy()
    np.testing.assert_allclose(found, as_float8(torch.tensor(x)) @ wanted.T, atol=1e-5)


def test_nf4_takes_the_nearest_of_qloras_levels(weight):
    normal, edge = torch.distributions.Normal(0, 1), 0.9677083
    above, below = (normal.icdf(torch.linspace(edge, 0.5, n)[:-1]).numpy() for n in (9, 8))
    levels = np.sort([*above, 0, *-below]) / above[0]
    scales = np.abs(weight).max(1).astype(np.float16)[:, None, None]
    choices = np.broadcast_to(scales * levels, (64, 64, 16))
    nearest = np.abs(choices - weight[..., None]).argmin(-1, keepdims=True)
    wanted = np.take_along_axis(choices, nearest, -1)[..., 0]
    np.testing.assert_allclose(rounded(weight, "nf4"), wanted, atol=1e-6)


def test_a_large_matrix_is_rounded_in_pieces_alike(weight, monkeypatch):
    whole = rounded(weight, "q4_0")
    monkeypatch.setattr(rounding, "_PIECE", weight.size)
    np.testing.assert_array_equal(rounded(np.vstack([weight, -weight]), "q4_0"), [*whole, *-whole])


def with_weights_of(model, reference):
    """Transformers' model with the values that the packed one computes with."""
    reference = copy.deepcopy(reference)
    for name, weight in hub_tensors(model, dict(model.named_parameters())).items():
        reference.get_parameter(name).data = torch.tensor(weight.detach().numpy())
    return reference


def assert_near(model, original, share):
    for name, parameter in original.named_parameters():
        assert (model.get_parameter(name) - parameter).norm() <= share * parameter.norm(), name


def test_a_quantized_llama_computes_with_its_rounded_weights(narrow_llama, tokens):
    folder, original = narrow_llama
    model = load(folder, quantize="int4")
    assert model.head.weight is model.embedding.weight
    assert [matrix.format.bits for matrix in packed_matrices(model)] == [6, 4, 4, 6, 4, 4, 4, 4]
    assert all(parameter.ndim == 1 for parameter in model.parameters())
    held = sum(t.numel() * t.element_size() for t in (*model.parameters(), *model.buffers()))
    assert held == pytest.approx(hub.count_bytes(model.config, engine.float32, "int4"), abs=4)
    hub.write_model(model, hub.read_tokenizer(folder), "out")
    assert (
        references.logit_error(model, references.load("out"), tokens) < references.QUANTIZED_ERROR
    )
    reference = with_weights_of(unpack(load(folder, quantize="int4"), engine.float32), original)
    assert references.logit_error(model, reference, tokens) < references.QUANTIZED_ERROR
    assert_near(reference, original, 0.1)
    assert model.to(engine.bfloat16)(engine.tensor(tokens)).dtype == engine.bfloat16


def test_a_quantized_gpt2_keeps_its_biases_and_positions(saved, tokens):
    folder, original = saved["gpt2"]
    model = load(folder, quantize="int8")
    assert [name for name, p in model.named_parameters() if p.ndim == 2] == [
        "position_embedding.weight"
    ]
    reference = with_weights_of(unpack(load(folder, quantize="int8"), engine.float32), original)
    assert references.logit_error(model, reference, tokens) < references.QUANTIZED_ERROR
    assert_near(reference, original, 0.01)


def test_rows_that_do_not_divide_stay_wide_and_are_reported(saved, caplog):
    model = load(saved["llama"][0], quantize="int8")
    assert [p.shape for p in model.parameters() if p.ndim == 2] == [(32, 48)] * 2
    assert "2 matrices, such as blocks.0.feed_forward.down" in caplog.text


def test_the_memory_check_counts_packed_weights(monkeypatch):
    config = LlamaConfig.preset("8b")
    monkeypatch.setattr(engine, "memory_info", lambda device: (6 * 2**30, 8 * 2**30))
    hub.check_room(config, "cpu", engine.float32, "int4")
    with pytest.raises(ZooError, match=r"take 7\.9 GiB.*--quantize int4 for 4\.5 GiB"):
        hub.check_room(config, "cpu", engine.float32, "int8")


def test_bad_requests_are_refused(zoo, narrow_llama, tmp_path):
    folder = narrow_llama[0]
    assert zoo("generate", folder, "a", "--quantize", "int3").refused("quantize cannot be", "int")
    full = zoo("train", "llama", "--from", folder, "--quantize", "nf4", "--dry-run")
    assert full.refused("cannot be trained", "--lora")


@pytest.fixture(scope="module")
def tuned(narrow_llama, tmp_path_factory):
    """The options of a LoRA run over NF4, its folder and its results."""
    root = tmp_path_factory.mktemp("qlora")
    (root / "sums.txt").write_text(TEXT)
    options = ["train", "llama", "--from", narrow_llama[0], "--lora", 1, "--quantize", "nf4"]
    options += ["--data", root / "sums.txt", "--context", 24, "--lr", 0.01, "--device", "cpu"]
    options += ["--set", "eval.samples=0", "--set", "optimizer.all.schedule=constant", "--json"]
    options += ["--set", "optimizer.all.warmup=0"]
    return options, root / "run", invoke(*options, "--steps", 12, "--out", root / "run").json


def test_lora_over_nf4_learns_resumes_and_exports(zoo, tuned, narrow_llama, tokens, tmp_path):
    options, run, results = tuned
    assert results["val_loss"] < 0.8 * results["initial_val_loss"]
    base, fresh = engine.load(run / "base.safetensors"), load(narrow_llama[0], quantize="nf4")
    for name, weight in fresh.state_dict().items():
        np.testing.assert_array_equal(base[name].numpy(), weight.numpy())

    assert zoo(*options, "--steps", 5, "--out", "broken").code == 0
    resumed = zoo("train", "--resume", "--out", "broken", "--steps", 12, "--json").json
    assert resumed["val_loss"] == results["val_loss"]
    assert zoo("eval", run, "--json").json["val_loss"] == pytest.approx(results["val_loss"])

    assert zoo("export", run, "--out", "merged").code == 0
    assert "quantization_config" not in json.loads((tmp_path / "merged/config.json").read_text())
    exported = references.load(tmp_path / "merged")
    for again in (None, "nf4"):  # Rounding the sum again would lose the adapters.
        model, _ = load_language(run, quantize=again)
        assert len(packed_matrices(model)) == 8
        assert references.logit_error(model, exported, tokens) < references.QUANTIZED_ERROR
    wider = with_weights_of(unpack(load(run, quantize="int8"), engine.float32), exported)
    assert_near(wider, exported, 0.01)

    plan = zoo(*options, "--dry-run").json
    stored = [
        *{id(t): t for t in base.values()}.values(),
        *engine.load(run / "model.safetensors").values(),
    ]
    assert plan["memory_weights"] == pytest.approx(4 * sum(t.numel() for t in stored), abs=4)
    assert plan["parameters"] == narrow_llama[1].num_parameters() + plan["trained_parameters"]
    again = zoo(*options, "--from", run, "--steps", 1, "--out", "again")
    assert "holds it unpacked" in again.err
    assert again.json["initial_val_loss"] == pytest.approx(results["val_loss"], rel=1e-4)
