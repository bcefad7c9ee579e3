"""Published models against transformers. They are downloaded, so these tests need --hub."""

import numpy as np
import pytest
import transformers

from tests.zoo.language import references
from zoo import hub
from zoo.loading import load_language

TEXT = (
    "The lighthouse keeper climbed the 112 stairs each evening, trimmed the wick, and wrote in "
    "his log: “Wind south-west, 猫 asleep, no ships.” One night in November, however, he"
)
QUESTION = [{"role": "user", "content": "Explain at length why the sky is blue."}]


@pytest.fixture(params=["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def published(request):
    if not request.config.getoption("hub"):
        pytest.skip("pass --hub to download published models")
    return hub.resolve(request.param)


def test_logits_and_greedy_tokens(published, device):
    model, tokenizer = load_language(published, device, "fp32")
    reference, theirs = (
        references.load(published),
        transformers.AutoTokenizer.from_pretrained(published),
    )
    prompt = tokenizer.encode(TEXT)
    assert prompt == theirs.encode(TEXT)
    error = references.logit_error(model, reference, [prompt])
    print(f"largest difference of the logits: {error:.1e}")
    assert error < 2e-3
    if tokenizer.chat_template:
        prompt = tokenizer.encode_chat(QUESTION)
        assert prompt == theirs.apply_chat_template(QUESTION, add_generation_prompt=True).input_ids
    ours, wanted = references.greedy_tokens(model, tokenizer, reference, prompt, 64)
    assert ours == wanted
    assert len(ours) == 64


def test_adamw_steps(published):
    model, tokenizer = load_language(published, dtype="fp32")
    with open(np.ma.core.__file__, encoding="utf-8") as source:
        batches = np.reshape(tokenizer.encode(source.read(20_000))[: 20 * 33], (20, 1, 33))
    ours, wanted = references.training_losses(model, references.load(published), batches, 2e-5)
    print(f"largest difference of the losses: {np.abs(ours - wanted).max():.1e}")
    assert np.abs(ours - wanted).max() < 1e-3
