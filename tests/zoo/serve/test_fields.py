"""Fields beyond OpenAI's, and a checkpoint's defaults: each is honoured, or refused by name."""

import json
import re

import pytest
import torch
import transformers

from tests.zoo.serve import servers
from tests.zoo.serve.servers import CHAT, COMPLETIONS, CONTEXT, END_OF_TURN, HELLO, error_of
from zoo.decoding.defaults import Defaults
from zoo.decoding.sampling import Sampling

SHORT = {"messages": HELLO, "prompt": "Hello", "max_tokens": 8, "temperature": 0}
LETTERS = {str(token): 50 for token in range(97, 123)}


def answer(site, route=COMPLETIONS, **fields):
    response = site.fetch(route, SHORT | fields)
    assert response.status == 200, response.text
    return json.loads(response.text)


def text(site, route=COMPLETIONS, **fields):
    (choice,) = answer(site, route, **fields)["choices"]
    return choice["message"]["content"] if route == CHAT else choice["text"]


def test_what_cannot_be_done_is_refused_unless_it_asks_for_nothing(stage):
    for name, asking, idle in [
        ("grammar", "root ::= absent", ""),
        ("guided_grammar", "start: (", ""),
        ("regex", "(", ""),
        ("format", "json", ""),
        ("max_new_tokens", 1, None),
        ("mirostat", 2, 0),
        ("typical_p", 0.5, 1.0),
        ("dry_multiplier", 0.8, 0.0),
        ("xtc_probability", 0.5, 0),
        ("use_beam_search", True, False),
        ("bad_words", [" "], []),
        ("allowed_token_ids", [262], None),
        ("truncate_prompt_tokens", 0, None),
        ("prompt_logprobs", 0, None),
        ("return_token_ids", True, False),
        ("chat_template", "{{ 1 }}", None),
        ("documents", [{"text": "a"}], []),
        ("reasoning_effort", "high", "none"),
        ("lora", [{"id": 0, "scale": 1}], []),
        ("min_tokens", 9, 8),
        ("n_cmpl", 129, 1),
    ]:
        for route in (CHAT, COMPLETIONS):
            error = error_of(stage.fetch(route, SHORT | {name: asking}))
            assert error["param"] == name and name in error["message"]
            answer(stage, route, **{name: idle})


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"repetition_penalty": 1.1, "repeat_penalty": 1.2}, "repeat_penalty"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
        ({"guided_regex": "("}, "guided_regex"),
        ({"guided_regex": "a", "ignore_eos": True}, "ignore_eos"),
        ({"structured_outputs": {"grammar": "a"}}, "structured_outputs.grammar"),
        ({"structured_outputs": {"choices": ["a"]}}, "structured_outputs"),
        ({"response_format": {"json_schema": {}}}, "response_format.type"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs.messages"),
        ({"chat_template_kwargs": {"self": 1}}, "chat_template_kwargs.self"),
        ({"max_tokens": 0}, "max_tokens"),
    ],
)
def test_a_field_that_cannot_hold_is_named(stage, fields, param):
    assert error_of(stage.fetch(CHAT, SHORT | fields))["param"] == param


def test_the_repetition_penalty_is_that_of_transformers(site, tiny):
    prompt = list(b"once upon a time")
    wanted = tiny[1].generate(
        torch.tensor([prompt]), max_new_tokens=40, do_sample=False, repetition_penalty=1.7
    )[0, len(prompt) :]
    fields = {"prompt": prompt, "max_tokens": len(wanted), "logprobs": 0}

    def tokens(**more):
        return answer(site, **fields | more)["choices"][0]["logprobs"]["tokens"]

    found = tokens(repetition_penalty=1.7)
    echoed = tokens(prompt=wanted.tolist(), max_tokens=0, echo=True)
    assert found == echoed != tokens()
    assert tokens(repeat_penalty=1.7) == found != tokens(repeat_penalty=1.7, repeat_last_n=2)
    assert tokens(repeat_penalty=1.7, repeat_last_n=0) == tokens()


def test_min_p_reaches_the_sampler(site):
    drawn = {"temperature": 2, "seed": 1}
    assert text(site, **drawn, min_p=1) == text(site) != text(site, **drawn)


def test_where_a_reply_ends(site, stage, actor):
    ending = {"logit_bias": [[END_OF_TURN, 100], [65, 90]]}
    assert (text(site, **ending), text(site, **ending, min_tokens=3)) == ("", "AAA")
    assert text(site, logit_bias=[[66, False], [65, 90]], min_tokens=2, stop="A") == "AA"
    actor.says("abcd")
    assert text(stage, stop_token_ids=[ord("c")]) == "ab"
    assert text(stage, stop="bc", include_stop_str_in_output=True) == "abc"
    assert text(stage, max_tokens=None, n_predict=1) == "a"
    actor.lines = [65]
    for route in (CHAT, COMPLETIONS):
        assert answer(stage, route, max_tokens=-1)["usage"]["total_tokens"] == CONTEXT


@pytest.mark.parametrize("route", [CHAT, COMPLETIONS])
def test_each_way_to_demand_a_form_is_enforced(site, route):
    schema, choices = {"enum": [12, 34]}, ['a"b', "猫/\n", "<|eot_id|>"]
    digits = r"12|34"
    for fields, pattern in [
        ({"guided_choice": choices}, "|".join(map(re.escape, choices))),
        ({"structured_outputs": {"choice": ["yes", "no"]}}, "yes|no"),
        ({"guided_regex": r"[a/]{3}-[0-9]"}, r"[a/]{3}-[0-9]"),
        ({"structured_outputs": {"regex": digits}}, digits),
        ({"regex": digits}, digits),
        ({"grammar": 'root ::= "(" root ")" | "x" # a comment\n'}, r"\(*(x\)*)?"),
        ({"guided_grammar": 'start: WORD "!"\nWORD: "12" | "34"'}, "(12|34)!"),
        ({"structured_outputs": {"grammar": 'root ::= [ab]{2} "猫"'}}, "[ab]{2}猫"),
        ({"guided_json": json.dumps(schema)}, digits),
        ({"structured_outputs": {"json": schema}}, digits),
        ({"json_schema": schema}, digits),
        ({"response_format": {"type": "json_object", "schema": schema}}, digits),
        ({"response_format": servers.schema_format(schema)}, digits),
    ]:
        for seed in range(3):
            found = text(site, route, **fields, temperature=2, seed=seed, max_tokens=20)
            assert re.fullmatch(pattern, found), fields


def test_tokens_and_words_can_be_ruled_out(site):
    few = {"allowed_token_ids": list(b"ab "), "temperature": 2, "seed": 0, "max_tokens": 120}
    assert "ab" in (free := text(site, **few)) and set(free) == set("ab ")
    assert "ab" not in (found := text(site, **few, bad_words=["ab"])) and "ba" in found
    assert set(text(site, CHAT, **few, bad_words=["a"], guided_regex="[a-z]+")) == {"b"}
    error = error_of(site.fetch(CHAT, SHORT | few | {"guided_choice": ["c"]}))
    assert "no token may come next" in error["message"]


def test_a_prompt_can_be_cut_and_special_tokens_shown(stage, actor):
    echo = {"prompt": "abcdef", "echo": True, "max_tokens": 0, "add_special_tokens": False}
    assert text(stage, **echo, truncate_prompt_tokens=2) == "ef"
    assert text(stage, **echo, truncate_prompt_tokens=2, truncation_side="right") == "ab"
    long = {"messages": [{"role": "user", "content": "x" * 2000}], "truncate_prompt_tokens": -1}
    assert answer(stage, CHAT, **long)["usage"]["total_tokens"] == CONTEXT
    actor.lines = [65, servers.HEADER, END_OF_TURN]
    for route in (CHAT, COMPLETIONS):
        assert text(stage, route, skip_special_tokens=False) == "A<|header|>" != text(stage, route)


def test_a_chat_is_written_as_transformers_writes_it(server, actor, tiny):
    template = (
        "{{ documents | tojson }}{{ reasoning_effort }}{{ mood }}{% for m in messages %}"
        "<|header|>{{ m.reasoning_content }}|{{ m.content }}<|eot_id|>{% endfor %}"
        "{% if add_generation_prompt %}<|header|>{% endif %}"
    )
    ours = servers.with_template(server, template)
    theirs = transformers.AutoTokenizer.from_pretrained(tiny[0])
    messages = [*HELLO, {"role": "assistant", "content": "The", "reasoning_content": "Hm."}]
    common = {"documents": [{"text": "A"}], "reasoning_effort": "low"}
    with servers.running(server, actor, ours) as site:
        for opens, continues in [(True, False), (False, False), (False, True)]:
            given = common | {"add_generation_prompt": opens, "continue_final_message": continues}
            answer(site, CHAT, messages=messages, chat_template_kwargs={"mood": "glad"}, **given)
            assert ours.prompts[-1] == theirs.apply_chat_template(
                messages, chat_template=template, tokenize=False, mood="glad", **given
            )


def test_a_prompt_can_go_without_the_start_token(stage):
    counts = [answer(stage, add_special_tokens=x)["usage"]["prompt_tokens"] for x in (True, False)]
    assert counts == [6, 5]


def test_a_checkpoints_defaults_hold_where_a_request_is_silent(server, site):
    greedy = text(site, logit_bias=LETTERS)
    bias = {int(token): bias for token, bias in LETTERS.items()}
    defaults = Defaults(Sampling(top_k=1, logit_bias=bias), max_tokens=6, stops=(greedy[4:6],))
    silent = {"temperature": None, "max_tokens": None, "seed": 1}
    with servers.running(server, defaults=defaults) as site:
        assert text(site, **silent) == greedy.partition(greedy[4:6])[0]
        assert text(site, **silent, stop=[]) == greedy[:6]
        assert text(site, stop=[]) == greedy != text(site, temperature=2, top_k=0, seed=1, stop=[])
