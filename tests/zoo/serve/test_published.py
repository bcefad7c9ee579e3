"""The official client against a published model. It is downloaded, so this needs --hub."""

import json

import numpy as np
import pytest
import torch
import transformers
from pydantic import BaseModel

from tests.zoo.language import references
from tests.zoo.serve import servers
from zoo import hub
from zoo.decoding.sizing import Wishes
from zoo.loading import load_language
from zoo.serve.server import Server, Settings

QUESTIONS = ["Why is the sky blue?", "Write hello in Chinese, with an emoji.", "What is 2 + 2?"]


class Capital(BaseModel):
    city: str
    is_coastal: bool


@pytest.fixture(scope="module")
def smol(request):
    if not request.config.getoption("hub"):
        pytest.skip("pass --hub to download published models")
    folder = hub.resolve("smollm2")
    server = Server("smollm2", *load_language(folder, "cpu"), Settings(wishes=Wishes(2, 512)))
    with servers.running(server) as site:
        yield site, references.load(folder), transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("question", QUESTIONS)
def test_greedy_replies_are_those_of_transformers(smol, question):
    (site, model, tokenizer), messages = smol, [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    wanted = model.generate(**prompt, max_new_tokens=48, do_sample=False)[0]
    text = tokenizer.decode(wanted[prompt.input_ids.shape[1] :], skip_special_tokens=True)
    reply = site.chat(messages, max_tokens=48, n=2)
    assert [choice.message.content for choice in reply.choices] == [text.rstrip("\ufffd")] * 2
    assert "".join(site.pieces(messages, max_tokens=48)) == text.rstrip("\ufffd")


def test_completions_and_their_logprobs(smol):
    (site, model, tokenizer), text = smol, "The capital of France, 法国, is"
    prompt = tokenizer(text, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=8, do_sample=False)
    (choice,) = site.complete(text, max_tokens=8, echo=True, logprobs=5).choices
    assert choice.text == tokenizer.decode(tokens[0])
    with torch.no_grad():
        wanted = model(tokens).logits[0, :-1].log_softmax(-1).gather(1, tokens[0, 1:, None])
    np.testing.assert_allclose(choice.logprobs.token_logprobs[1:], wanted[:, 0], atol=1e-3)
    assert [model.id for model in site.client.models.list()] == ["smollm2"]


def test_structured_output_and_tools(smol):
    site, messages = smol[0], [{"role": "user", "content": "What is the capital of France?"}]
    options = {"model": "smollm2", "messages": messages, "temperature": 0, "max_tokens": 64}
    parsed = site.client.chat.completions.parse(**options, response_format=Capital)
    assert parsed.choices[0].message.parsed.city == "Paris"
    function = {"name": "answer", "parameters": Capital.model_json_schema()}
    options["tools"] = [{"type": "function", "function": function}]
    with site.client.chat.completions.stream(**options, tool_choice="required") as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    Capital(**json.loads(call.function.arguments))
    messages += [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call.id, "content": "Correct."},
    ]
    assert site.say(**options | {"max_tokens": 8, "tool_choice": "none"})
