"""Each family of decoders against transformers, on random weights."""

import numpy as np
import pytest
import torch

import engine
import engine.nn.functional as F
import zoo
from tests.zoo.families import samples
from tests.zoo.families.samples import SAMPLES, each, logits_of
from zoo import hub
from zoo.generate import generate
from zoo.hub.weights import hub_tensors
from zoo.models import FAMILIES, families_of
from zoo.tokenizer import Tokenizer

LENGTH = 70  # beyond each sample's window and original context, and a chunk of linear attention


@pytest.fixture
def tokens(rng):
    tokens = rng.integers(0, 256, (2, LENGTH))
    tokens[0, 3] = 7  # the padding token
    return tokens


def test_every_family_has_a_sample():
    assert {name.split()[0] for name in SAMPLES} == set(families_of("decoder"))


@pytest.mark.parametrize("name", each(SAMPLES, ["Gemma4", "Phi3"]))
def test_settings_survive_transformers(sample, name, tmp_path):
    """So a model that is trained from scratch is the same one there."""
    config = hub.read_config(sample(name)[0])
    for written in (config, *map(type(config).preset, type(config).PRESETS)):
        table = written.to_hub()
        samples.transformers.AutoConfig.for_model(**table).save_pretrained(tmp_path)
        again = hub.read_config(tmp_path)
        assert again.caches() == written.caches()
        assert hub.model_name(again) == name.split()[0]
        assert type(config).from_hub(written.to_hub()).to_hub() == written.to_hub()


@pytest.mark.parametrize("name", each(SAMPLES, ["GptOss"]))
def test_logits_and_gradients(sample, name, tokens, tmp_path):
    folder, reference = sample(name)
    model, ids = zoo.load(folder), engine.tensor(tokens)
    hidden = model.hidden(ids)
    logits = model.logits(hidden.features)
    loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
    if (penalty := model.penalty(hidden, ids >= 0)) is not None:
        loss = loss + penalty
    loss.backward()
    ours = hub_tensors(model, {key: each.grad for key, each in model.named_parameters()})
    engine.realize(logits, loss, *ours.values())

    reference = samples.load(folder)
    routed = {"output_router_logits": True} if penalty is not None else {}
    wanted = reference(torch.tensor(tokens), labels=torch.tensor(tokens), **routed)
    np.testing.assert_allclose(logits.detach().numpy(), wanted.logits.detach(), atol=2e-4)
    assert loss.item() == pytest.approx(wanted.loss.item(), abs=1e-5)
    wanted.loss.backward()
    for parameter in reference.parameters():  # So that transformers names them as in its files.
        parameter.data = parameter.grad
    reference.save_pretrained(tmp_path)
    theirs = engine.load(tmp_path / "model.safetensors")
    for key, gradient in ours.items():
        scale = max(theirs[key].abs().max().item(), 1e-4)
        np.testing.assert_allclose(
            gradient.numpy(), theirs[key].numpy(), atol=2e-3 * scale, err_msg=key
        )


@pytest.mark.parametrize("name", each(SAMPLES))
def test_greedy_tokens(sample, name):
    """It starts within each original context, and ends beyond it."""
    folder, reference = sample(name)
    prompt = list(b"The quick brown fox jumps")
    generation = generate(zoo.load(folder), Tokenizer.byte_level(), prompt, 40, temperature=0)
    "".join(generation)
    assert generation.tokens == samples.continuation(reference, prompt, 40)


@pytest.mark.parametrize("name", each(SAMPLES))
@engine.no_grad()
def test_packed_examples_do_not_see_each_other(sample, name, tokens):
    folder, reference = sample(name)
    model, lengths = zoo.load(folder), [10, 2, 30, 28]
    numbers = np.repeat(range(len(lengths)), lengths)
    documents = engine.tensor(np.tile(numbers, (2, 1)))
    positions = engine.tensor(np.concatenate([np.arange(length) for length in lengths]))
    parts = np.split(tokens, np.cumsum(lengths)[:-1], axis=1)
    wanted = np.concatenate([logits_of(reference, part) for part in parts], axis=1)
    mask = documents[:, None, :, None] == documents[:, None, None, :]
    for apart in ({"documents": documents}, {"mask": mask}):
        packed = model(engine.tensor(tokens), positions, **apart)
        np.testing.assert_allclose(packed.numpy(), wanted, atol=2e-4)


@pytest.mark.parametrize("name", each(SAMPLES, ["GptOss", "Mixtral"]))
def test_an_export_has_the_same_tensors(sample, name):
    folder, _ = sample(name)
    zoo.save(zoo.load(folder), "out")
    before, after = (engine.load(f"{each}/model.safetensors") for each in (folder, "out"))
    assert before.keys() == after.keys()
    for key, tensor in before.items():
        np.testing.assert_array_equal(after[key].numpy(), tensor.numpy())
    assert hub.read_config(hub.resolve("out")) == hub.read_config(folder)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", families_of("decoder"))
def test_presets_have_as_many_weights_as_in_transformers(family):
    kind = FAMILIES[family].config
    for config in map(kind.preset, kind.PRESETS):
        with torch.device("meta"):
            theirs = samples.transformers.AutoConfig.for_model(**config.to_hub())
            model = samples.transformers.AutoModelForCausalLM.from_config(theirs)
        assert hub.count_weights(config) == model.num_parameters()
