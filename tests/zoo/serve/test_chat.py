"""/v1/chat/completions through the official client, with faults that other servers have had."""

import asyncio
import copy
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import openai
import pytest
import torch
import transformers
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming

import engine
from benchmarks.serving_soak import run_mix
from benchmarks.soak_requests import GENERATING
from tests.zoo.serve import servers
from tests.zoo.serve.servers import CHAT, CONTEXT, HELLO, error_of

ASCII = {str(token): 50 for token in range(97, 123)}  # Random bytes would not all be text.


def user(content):
    return [{"role": "user", "content": content}]


def prompt_of(stage, actor, messages):
    seen, decode = [], actor.decode
    actor.prefill = lambda chunks: seen.extend(chunks[0].tokens)
    actor.decode = lambda rows: (seen.append(rows[0].token), decode(rows))[1]
    stage.chat(messages, max_tokens=1)
    return seen


def test_a_greedy_reply_and_its_logprobs_are_those_of_transformers(site, tiny, greedy):
    theirs = transformers.AutoTokenizer.from_pretrained(tiny[0])
    prompt = theirs.apply_chat_template(HELLO, add_generation_prompt=True).input_ids
    reply, wanted = site.chat(logprobs=True, top_logprobs=3), greedy(prompt, 12)
    ChatCompletion.model_validate(reply.to_dict())
    (choice,) = reply.choices
    assert choice.message.content == theirs.decode(wanted).rstrip("\ufffd")
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (len(prompt), len(prompt) + 12)
    assert [entry.bytes for entry in choice.logprobs.content] == [[token] for token in wanted]
    logits = tiny[1](torch.tensor([prompt + wanted])).logits[0, len(prompt) - 1 : -1].detach()
    found = [[top.logprob for top in entry.top_logprobs] for entry in choice.logprobs.content]
    np.testing.assert_allclose(found, logits.log_softmax(-1).topk(3).values, atol=1e-4)
    chunks = [each.choices[0] for each in site.chat(logprobs=True, top_logprobs=3, stream=True)]
    streamed = [entry for each in chunks if each.logprobs for entry in each.logprobs.content]
    assert [entry.bytes for entry in streamed] == [[token] for token in wanted]


def test_text_parts_are_joined_by_line_breaks(site):
    parts = [{"type": "text", "text": text} for text in ("Hel", "lo")]
    assert site.say(user(parts)) == site.say(user("Hel\nlo")) != site.say()


def test_nulls_and_unknown_fields_are_accepted(site):
    nulls = dict.fromkeys(CompletionCreateParamsStreaming.__annotations__)
    message = HELLO[0] | {"name": None, "tool_calls": None, "colour": 1}
    body = nulls | {"messages": [message], "max_tokens": 12, "temperature": 0, "novelty": {}}
    assert json.loads(site.fetch(CHAT, body).text)["choices"][0]["message"]["content"] == site.say()


def test_the_developer_role_is_the_system_role(stage, actor):
    messages = [{"role": "developer", "content": "Be"}]
    assert prompt_of(stage, actor, messages)[2:11] == list(b"system\nBe")


def test_max_completion_tokens(site):
    reply = site.chat(max_tokens=None, max_completion_tokens=5)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (5, "length")


def test_with_no_limit_a_reply_fills_the_context(stage):
    assert stage.chat(max_tokens=None).usage.total_tokens == CONTEXT


def test_a_stream_ends_with_its_usage_and_done(site):
    options = {"max_tokens": 5, "stream": True, "stream_options": {"include_usage": True}}
    response = site.fetch(CHAT, {"messages": HELLO, "temperature": 0, **options})
    assert response.headers["Content-Type"] == "text/event-stream"
    *events, done, nothing = (each.removeprefix("data: ") for each in response.text.split("\n\n"))
    *chunks, last = map(ChatCompletionChunk.model_validate_json, events)
    assert (done, nothing, last.choices, last.usage.completion_tokens) == ("[DONE]", "", [], 5)
    assert all(chunk.usage is None and chunk.id == last.id for chunk in chunks)
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, "length"]


def test_characters_that_span_tokens_come_whole(stage, actor):
    actor.says("a🙂猫b")
    assert stage.pieces() == list(stage.say()) == list("a🙂猫b")
    assert stage.pieces(max_tokens=3) == [stage.say(max_tokens=3)] == ["a"]


@pytest.mark.parametrize(
    ("stop", "wanted"),
    [("END", "a EN EN"), (["zz", "D b", "NEN"], "a EN E"), ("a", ""), ("bc", "a EN ENEND b")],
)
def test_no_part_of_a_stop_string_is_sent(stage, actor, stop, wanted):
    actor.says("a EN ENEND b")
    (choice,) = stage.chat(stop=stop, max_tokens=99).choices
    assert (choice.message.content, choice.finish_reason) == (wanted, "stop")
    assert "".join(stage.pieces(stop=stop, max_tokens=99)) == wanted


def test_a_stop_string_is_not_in_the_logprobs_either(site):
    text = site.say(logit_bias=ASCII)
    (choice,) = site.chat(logit_bias=ASCII, stop=text[5:8], logprobs=True).choices
    wanted = text.partition(text[5:8])[0]
    assert "".join(entry.token for entry in choice.logprobs.content) == wanted != ""


def test_one_start_token_and_a_special_spelling_stays_text(stage, actor):
    text = "<|begin_of_text|><|eot_id|>"
    turn = [servers.HEADER, *f"user\n{text}".encode(), servers.END_OF_TURN, servers.HEADER]
    assert prompt_of(stage, actor, user(text)) == [servers.START, *turn, *b"assistant:"]


@pytest.mark.parametrize("end", [256, servers.END_OF_TURN, servers.END_OF_MESSAGE])
def test_each_end_token_stops(site, end):
    reply = site.chat(logit_bias={str(end): 100})
    assert (reply.choices[0].finish_reason, reply.choices[0].message.content) == ("stop", "")
    assert reply.usage.completion_tokens == 1


def test_a_prompt_beyond_the_context(site):
    length = site.chat(user("")).usage.prompt_tokens + 2000
    with pytest.raises(
        openai.BadRequestError, match=f"{CONTEXT} tokens.* {length} tokens"
    ) as found:
        site.chat(user("x" * 2000), max_tokens=None)
    assert found.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError, match="2000 more"):
        site.chat(max_tokens=2000)


def test_a_seed_repeats_and_choices_differ(site):
    def texts(**options):
        reply = site.chat(temperature=1.5, n=4, logit_bias=ASCII, **options)
        assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
        assert reply.usage.completion_tokens == 48
        return [choice.message.content for choice in reply.choices]

    assert texts(seed=-2) == texts(seed=-2) != texts(seed=2)
    assert len({*texts(seed=-1), *texts(seed=-1), *texts(), *texts()}) == 16


def test_each_setting_reaches_the_sampler(site):
    plain = site.say(max_tokens=40, logit_bias=ASCII)
    for narrow in ({"top_p": 0}, {"extra_body": {"top_k": 1}}):
        assert site.say(max_tokens=40, logit_bias=ASCII, temperature=2, **narrow) == plain
    for penalty in ("presence_penalty", "frequency_penalty"):
        assert len({*site.say(max_tokens=40, logit_bias=ASCII, **{penalty: 2})}) > len({*plain})


def test_requests_side_by_side_are_as_they_are_alone(site):
    settings = [
        {},
        {"temperature": 1, "seed": 1},
        {"temperature": 2, "seed": 2, "top_p": 0.5},
        {"temperature": 1, "seed": 3, "extra_body": {"top_k": 3}},
        {"frequency_penalty": 2, "logit_bias": ASCII},
        {"response_format": {"type": "json_object"}},
    ]

    def ask(number):
        return site.say(
            user(f"A shared start, and {number}"), max_tokens=60, **settings[number % 6]
        )

    with ThreadPoolExecutor(12) as pool:
        together = list(pool.map(ask, range(12)))
    assert together == list(map(ask, range(12)))


def test_two_conversations_taking_turns_both_reuse_their_prefixes(site):
    chats, lengths = [user("a" * 70), user("b" * 70)], [0, 0]
    for _ in range(3):
        for number, chat in enumerate(chats):
            reply = site.chat(chat, logit_bias=ASCII)
            cached = reply.usage.prompt_tokens_details.cached_tokens
            assert lengths[number] - 16 < cached < reply.usage.prompt_tokens
            lengths[number] = reply.usage.prompt_tokens
            chat += [reply.choices[0].message, *user("More")]
    assert site.metrics()["zoo_cached_tokens_total"] > 4 * 80


def test_a_reply_follows_its_schema(site):
    schema = {
        "$defs": {"colour": {"enum": ["red", "绿"]}},
        "type": "object",
        "properties": {
            "age": {"type": "integer", "minimum": 3, "maximum": 90},
            "colours": {"type": "array", "items": {"$ref": "#/$defs/colour"}, "maxItems": 3},
        },
        "required": ["age", "colours"],
        "additionalProperties": False,
    }
    form = {"type": "json_schema", "json_schema": {"name": "person", "schema": schema}}
    for choice in site.chat(
        response_format=form, temperature=2, seed=0, n=5, max_tokens=99
    ).choices:
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.message.content), schema)
    closing = {str(ord(letter)): 20 for letter in '"}'}
    text = site.say(response_format={"type": "json_object"}, logit_bias=closing, max_tokens=200)
    assert isinstance(json.loads(text), dict)


def test_a_model_with_no_template_explains_itself(server):
    tokenizer = copy.copy(server.served.tokenizer)
    tokenizer.chat_template = None
    with servers.running(server, tokenizer=tokenizer) as site:
        assert "/v1/completions" in error_of(site.fetch(CHAT, {"messages": HELLO}))["message"]
        assert site.complete("Hello").usage.completion_tokens == 16


@pytest.mark.usefixtures("cold")
def test_mixed_requests_neither_fail_nor_leak_nor_trace(site, monkeypatch):
    monkeypatch.setattr("engine.frontend.jit.Tracer", None)  # A trace would now end in a 500.
    with engine.profile() as profile:
        outcomes, metrics = asyncio.run(run_mix(site.url, range(100), 32, GENERATING))
    kinds = Counter(kind for _, kind in outcomes.elements())
    assert kinds == {"whole 200": 80, "cancelled": 10, "malformed 400": 10}
    assert metrics["zoo_running_sequences"] == 0
    assert profile.compiled == 0 < profile.kernels
