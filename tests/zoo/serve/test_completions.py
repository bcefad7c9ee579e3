"""/v1/completions, as evaluation harnesses use it."""

import numpy as np
import pytest
import torch
from openai.types import Completion

from tests.zoo.serve.servers import CONTEXT, START


def test_prompts_of_each_form(site, loaded, greedy):
    tokens = [[START, *b"Once"], [START, *b"Twice"]]
    wanted = [loaded[1].decode(greedy(each, 16)).rstrip("\ufffd") for each in tokens]
    for prompts in (tokens, ["Once", "Twice"], ["<|begin_of_text|>Once", tokens[1]]):
        reply = site.complete(prompts, n=2)
        Completion.model_validate(reply.to_dict())
        assert [choice.text for choice in reply.choices] == [wanted[n // 2] for n in range(4)]
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (11, 64)
        assert site.complete(prompts[0]).choices[0].text == wanted[0]
    assert site.complete(None).usage.prompt_tokens == 1


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_prompt_logprobs_are_those_of_transformers(site, tiny, greedy, rng, max_tokens):
    prompts = [rng.integers(0, 256, length).tolist() for length in (1, 17, 100)]
    prompts += [prompts[1] + greedy(prompts[1], 5), [7] * (CONTEXT - max_tokens)]
    for _ in range(2):  # The second time, the prompts are in the cache.
        reply = site.complete(prompts, echo=True, logprobs=1, max_tokens=max_tokens)
        for prompt, choice in zip(prompts, reply.choices, strict=True):
            tokens, found = torch.tensor(prompt + greedy(prompt, max_tokens)), choice.logprobs
            table = tiny[1](tokens[None]).logits[0, :-1].detach().log_softmax(-1)
            assert found.token_logprobs[0] is found.top_logprobs[0] is None
            wanted = table.gather(1, tokens[1:, None])[:, 0]
            np.testing.assert_allclose(found.token_logprobs[1:], wanted, atol=1e-4)
            pairs = zip(found.token_logprobs[1:], found.top_logprobs[1:], strict=True)
            is_greedy = [logprob == max(top.values()) for logprob, top in pairs]  # as lm-eval asks
            assert is_greedy == (table.argmax(-1) == tokens[1:]).tolist()


def test_an_echo_has_offsets_and_streams_alike(site):
    options = {"echo": True, "logprobs": 0, "max_tokens": 2, "logit_bias": {"33": 100}}
    (choice,) = site.complete("é b", **options).choices
    assert choice.text == "é b!!"
    names = ["<|begin_of_text|>", r"bytes:\xc3", r"bytes:\xa9", " ", "b", "!", "!"]
    assert (choice.logprobs.tokens, choice.logprobs.text_offset) == (names, [0, 0, 0, 1, 2, 3, 4])
    parts = [chunk.choices[0] for chunk in site.complete("é b", stream=True, **options)]
    assert [(part.text, part.finish_reason) for part in parts] == [("é b!", None), ("!", "length")]
    assert [name for part in parts for name in part.logprobs.tokens] == names


def test_an_end_token_keeps_its_logprob_unless_it_is_ignored(site):
    options = {"logprobs": 0, "logit_bias": {"256": 100}}
    (choice,) = site.complete("a", **options).choices
    assert (choice.text, choice.logprobs.tokens) == ("", ["<|endoftext|>"])
    assert site.complete("a", **options, extra_body={"ignore_eos": True}).usage.total_tokens == 18
