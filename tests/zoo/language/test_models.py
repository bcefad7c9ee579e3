"""GPT-2 and Llama against transformers."""

import math

import numpy as np
import pytest

import engine
import engine.nn.functional as F
import zoo
from tests.zoo.language import references
from tests.zoo.language.references import logit_error
from zoo import hub
from zoo.base.errors import ContextError
from zoo.models import GPT2Config, LlamaConfig
from zoo.tokenizer import Tokenizer


def test_logits(saved, kind, tokens, device):
    folder, reference = saved[kind]
    assert logit_error(zoo.load(folder, device), reference, tokens) < 1e-4


def test_far_positions(saved, tokens):
    """Each row jumps from the start to the far end, so the angles' errors cannot cancel."""
    folder, reference = saved["llama"]
    positions = np.stack([np.r_[0:12, end - 12 : end] for end in (20_000, 131_072)])
    assert logit_error(zoo.load(folder), reference, tokens, positions) < 2e-3


def test_greedy_tokens(saved, kind, device):
    folder, reference = saved[kind]
    model, prompt = zoo.load(folder, device), list(b"The quick brown fox jumps over the lazy dog")
    ours, wanted = references.greedy_tokens(model, Tokenizer.byte_level(), reference, prompt, 64)
    assert ours == wanted
    assert len(ours) == 64
    assert len(set(ours)) > 4


@pytest.mark.filterwarnings("error:.*traced again")
def test_adamw_steps(saved, kind, rng):
    folder, _ = saved[kind]
    batches = rng.integers(0, 16, (20, 2, 25))
    ours, wanted = references.training_losses(
        zoo.load(folder), references.load(folder), batches, 3e-3
    )
    assert np.abs(ours - wanted).max() < 1e-3
    assert ours[-1] < ours[0] - 1


@engine.no_grad()
def test_packed_examples_do_not_see_each_other(saved, kind, tokens):
    model = zoo.load(saved[kind][0])
    example = np.repeat([0, 1], [10, 14])
    positions = engine.tensor(np.tile(np.r_[0:10, 0:14], (2, 1)))
    mask = engine.tensor(np.tile(example[:, None] == example, (2, 1, 1, 1)))
    packed = model(engine.tensor(tokens), positions, mask).numpy()
    alone = model(engine.tensor(np.roll(tokens, -10, axis=1))).numpy()
    np.testing.assert_allclose(packed[:, 10:], alone[:, :14], atol=1e-4)


def test_sixteen_bit_weights_keep_exact_rotations(saved, tokens):
    folder, reference = saved["llama"]
    model = zoo.load(folder, dtype="bf16")
    assert model(engine.tensor(tokens)).dtype == engine.bfloat16
    positions = np.stack([np.r_[0:12, 131_060:131_072]] * 2)
    assert logit_error(model, reference, tokens, positions) < 0.5


def test_a_sequence_beyond_the_context(saved):
    with pytest.raises(ContextError, match=r"129 tokens.* 128"):
        zoo.load(saved["gpt2"][0])(engine.zeros(1, 129, dtype=engine.int64))


def test_a_new_model_starts_near_a_uniform_guess(saved, kind, tokens):
    model, tokens = hub.build_model(hub.read_config(saved[kind][0])), engine.tensor(tokens)
    logits = model(tokens).flatten(0, 1)
    loss = F.cross_entropy(logits, tokens.flatten().roll(-1)).item()
    assert loss == pytest.approx(math.log(references.VOCABULARY), abs=0.1)
    assert logits.std().item() > 0.01


@pytest.mark.parametrize(
    ("config", "count"),
    [
        (GPT2Config.preset("124m"), 124_439_808),
        (GPT2Config.preset("355m"), 354_823_168),
        (GPT2Config.preset("774m"), 774_030_080),
        (GPT2Config.preset("1.5b"), 1_557_611_200),
        (LlamaConfig.preset("135m"), 134_515_008),
        (LlamaConfig.preset("360m"), 361_821_120),
        (LlamaConfig.preset("1b"), 1_235_814_400),
        (LlamaConfig.preset("3b"), 3_212_749_824),
        (LlamaConfig.preset("7b"), 6_738_415_616),
        (LlamaConfig.preset("8b"), 8_030_261_248),
        (LlamaConfig.preset("70b"), 70_553_706_496),
    ],
)
def test_presets_have_the_published_sizes(config, count):
    assert hub.count_weights(config) == count
    again = type(config).from_hub(config.to_hub())
    assert again.to_hub() == config.to_hub()


@pytest.mark.parametrize(
    ("make", "phrase"),
    [
        (lambda: GPT2Config(heads=5), "multiple of heads"),
        (lambda: GPT2Config(dropout=1.0), "below 1"),
        (lambda: GPT2Config.preset("huge"), "tiny, mini"),
        (lambda: GPT2Config.from_hub({"activation_function": "relu"}), "activation_function"),
        (lambda: LlamaConfig(key_value_heads=5), "multiple of key_value_heads"),
        (lambda: LlamaConfig(head_size=7), "pairs"),
        (lambda: LlamaConfig.from_hub({"num_hidden_layers": 10**9}), "num_hidden_layers.*1,024"),
        (lambda: LlamaConfig.from_hub({"hidden_size": "32"}), "hidden_size"),
        (lambda: LlamaConfig.from_hub({"rms_norm_eps": math.nan}), "rms_norm_eps"),
        (lambda: LlamaConfig.from_hub({"rope_scaling": "llama3"}), "must be an object"),
        (lambda: LlamaConfig.from_hub({"rope_scaling": {"type": "llama3"}}), "needs factor"),
    ],
)
def test_bad_settings(make, phrase):
    with pytest.raises(ValueError, match=phrase):
        make()
