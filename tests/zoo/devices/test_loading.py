"""Models that are loaded into shards, and decode there."""

import gc

import numpy as np
import pytest

import engine
import zoo as library
from zoo import hub
from zoo.files.tensor_file import Stored
from zoo.generate import generate
from zoo.loading import load_language
from zoo.models import GPT2, GPT2Config, Llama, LlamaConfig
from zoo.quantize.models import packed_matrices
from zoo.serve.server import Server
from zoo.tokenizer import Tokenizer

PAIR = ["cpu:0", "cpu:1"]
LLAMA = LlamaConfig(257, 32, layers=2, heads=9, key_value_heads=3, width=36, hidden=48)


@pytest.mark.parametrize("config", [LLAMA, GPT2Config(257, 32, 1, 3, 12)], ids=["llama", "gpt2"])
def test_a_block_costs_two_all_reduces_and_nothing_else(config):
    model = (Llama if isinstance(config, LlamaConfig) else GPT2)(config).shard(PAIR, "tensor")
    engine.realize(*model.parameters())
    tokens = engine.arange(8).view(2, 4).shard(PAIR).realize()
    with engine.no_grad(), engine.profile() as profile:
        features = model.features(tokens).realize()
    # Of two devices, each sends a tensor's own size. The embedding makes one more.
    assert list(profile.sent_bytes.values()) == [(2 * config.layers + 1) * features.nbytes] * 2


@pytest.mark.parametrize("source", ["run", "export", "model.gguf"])
@pytest.mark.parametrize("strategy", ["fsdp", "tensor"])
def test_a_model_goes_straight_into_its_shards(zoo, trained, monkeypatch, source, strategy):
    run, devices, on_host = trained("llama")[0], ["cpu:5", "cpu:6"], []
    if source != "run":
        assert zoo("export", run, "--out", source).code == 0
    expected = {name: each.numpy() for name, each in library.load(run).state_dict().items()}

    def read(self, *where, original=Stored.read):
        on_host.append(engine.memory_allocated("cpu"))
        return original(self, *where)

    monkeypatch.setattr(Stored, "read", read)
    gc.collect()
    before = [engine.memory_allocated(name) for name in ("cpu", *devices)]
    model = library.load(run if source == "run" else source, devices, strategy=strategy)
    sizes = [each.nbytes for each in model.parameters()]
    assert max(on_host, default=0) - before[0] <= max(sizes)
    for device, start in zip(devices, before[1:], strict=True):
        assert 0.3 < (engine.memory_allocated(device) - start) / sum(sizes) < 0.65
    for name, weight in model.state_dict().items():
        np.testing.assert_array_equal(weight.numpy(), expected[name])


def greedy(model, tokenizer):
    pieces = generate(model, tokenizer, tokenizer.encode("<b>1"), 12, temperature=0)
    return "".join(pieces), pieces.tokens


def test_serve_splits_the_model_and_its_cache(zoo, trained, monkeypatch):
    run, served = trained("llama")[0], []
    monkeypatch.setattr(Server, "__init__", lambda _, name, *loaded: served.extend(loaded[:2]))
    monkeypatch.setattr(Server, "run", lambda *_: None)
    assert zoo("serve", run, "--device=cpu", "--devices=2", "--port=0").code == 0
    assert [len(part) for part in served[0].blocks[0].attention.key.weight.shards()] == [8, 4]
    assert greedy(*served) == greedy(*load_language(run))
    assert zoo("serve", run, "--devices=100000", "--port=0").refused("has only")


@pytest.mark.parametrize("strategy", ["fsdp", "tensor"])
@pytest.mark.exhaustive
def test_quantized_weights_on_two_devices(trained, recipes, strategy):
    folder = recipes / f"wide-{strategy}"
    engine.manual_seed(0)
    config = LlamaConfig(257, 32, layers=1, heads=4, key_value_heads=2, width=64, hidden=64)
    hub.write_model(Llama(config), Tokenizer.byte_level(), folder)
    tokenizer, whole = hub.read_tokenizer(folder), library.load(folder, quantize="int4")
    split = library.load(folder, PAIR, quantize="int4", strategy=strategy)
    assert greedy(split, tokenizer) == greedy(whole, tokenizer)
    # "tensor" cuts whole panels, so it leaves the vocabulary's 257 rows together.
    words = [x.words for x in packed_matrices(split) if strategy == "fsdp" or x.shape[0] != 257]
    assert sum(each.shards()[0].nbytes for each in words) < 0.7 * sum(each.nbytes for each in words)
    flags = "llama", "--from", folder, "--lora=2", "--quantize=nf4", "--steps=3"
    expected = trained(*flags)[1]["val_loss"]
    found = trained(*flags, "--devices=2", f"--strategy={strategy}")[1]["val_loss"]
    assert found == pytest.approx(expected, abs=1e-3)
