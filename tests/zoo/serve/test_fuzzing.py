"""Seeded random schemas, tools, fields and templates: a right reply or a 400, and nothing else."""

import json
import random
import re

import jsonschema
import pytest

from tests.zoo.serve import servers
from tests.zoo.serve.servers import CHAT, COMPLETIONS, HELLO, schema_format
from zoo.serve.unsupported import EVERYWHERE, IN_CHATS

ODD = [None, True, -1, 0, 2**31, 2**64, 1e308, 1e-320, "", "\ud800", "\0", "<|eot_id|>", [], {}]
PATTERNS = ["a", "^[a-c]{2}$", "(a|b)*c", "(", "(?=a)", r"\1", "a{2}{3}{4}", "/", "\n", "[^\\s\\S]"]
FIELDS = [
    *("temperature", "top_k", "top_p", "min_p", "seed", "repetition_penalty", "repeat_last_n"),
    *("min_tokens", "stop", "stop_token_ids", "logit_bias", "logprobs", "top_logprobs", "n"),
    *("cache_salt", "cache_prompt", "guided_json", "guided_regex", "guided_choice", "json_schema"),
    *("structured_outputs", "response_format", "chat_template_kwargs", "continue_final_message"),
    *("add_generation_prompt", "stream_options", "tools", "tool_choice", "n_predict", "prompt"),
]
KEYS = ["json", "regex", "choice", "type", "schema", "function", "name", "1", "max_characters"]
STATEMENTS = [
    "{{ messages }}",
    "{{ tools | tojson }}",
    "{{ messages[7].content }}",
    "{{ messages[0].content + 1 }}",
    "{% for m in messages %}{{ m.role }}{{ m.content }}{{ m.tool_calls }}{% endfor %}",
    "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
    "{{ 'a' * 600000 }}",
    "{{ range(10 ** 9) | list }}",
    "{{ messages.__class__.__mro__ }}",
    "{{ raise_exception(messages) }}",
    "{{ '%c' % 55296 }}",
    "{{ eos_token }}",
    "{% if %}",
    "",
]


def value(dice, depth=2):
    kind = dice.randrange(5 if depth else 3)
    if kind == 3:
        return [value(dice, depth - 1) for _ in range(dice.randrange(3))]
    if kind == 4:
        return {dice.choice(KEYS): value(dice, depth - 1) for _ in range(dice.randrange(3))}
    return dice.choice([ODD, PATTERNS, [1, 2, 0.5, False]][kind])


def schema(dice, depth=3):
    def some():
        return [schema(dice, depth - 1) for _ in range(dice.randint(1, 3))]

    def size():
        return dice.choice([0, 1, 2, 3, 3, 500])

    leaves = [
        lambda: {"type": dice.choice(["null", "boolean", ["integer", "null"]])},
        lambda: {"type": "integer", "minimum": -size(), "maximum": size(), "multipleOf": size()},
        lambda: {"type": "string", "minLength": size(), "maxLength": size()},
        lambda: {"type": "string", "pattern": dice.choice(PATTERNS), "maxLength": 5},
        lambda: {"enum": [value(dice), value(dice)]},
        lambda: {"$ref": dice.choice(["#", "#/$defs/a", "#/absent"])},
        lambda: {dice.choice(["type", "items", "minimum", "required", "$id"]): value(dice)},
    ]
    branches = [
        lambda: {"type": "array", "items": some()[0], "minItems": size(), "maxItems": size()},
        lambda: {"properties": dict(zip("abc", some(), strict=False)), "required": ["a"]},
        lambda: {dice.choice(["anyOf", "allOf", "oneOf", "prefixItems"]): some()},
        lambda: {"$defs": {"a": some()[0]}} | some()[0],
    ]
    return dice.choice(branches if depth and dice.random() < 0.6 else leaves)()


def conversation(dice):
    def message():
        call = {"function": {"name": "f", "arguments": dice.choice(["{}", "{", value(dice)])}}
        role = dice.choice(["system", "user", "assistant", "tool"])
        calls = {"tool_calls": [call] * dice.randrange(3)} if role == "assistant" else {}
        return {"role": role, "content": dice.choice(["Hi", "", "<|eot_id|>"]), **calls}

    return [message() for _ in range(dice.randint(1, 4))]


def send(site, body, route=CHAT):
    """The first choice, or None for a refusal."""
    response = site.fetch(route, {"messages": HELLO, "prompt": "Hi", "max_tokens": 2} | body)
    assert response.status in (200, 400), (body, response.text)
    return json.loads(response.text)["choices"][0] if response.status == 200 else None


@pytest.fixture
def seeds(pytestconfig):
    return lambda count: map(random.Random, range(count * pytestconfig.getoption("rounds")))


@pytest.mark.exhaustive
def test_schemas_and_tools(site, seeds):
    checked, closing = 0, {str(ord(letter)): 4 for letter in '"]}'}
    for dice in seeds(60):
        wanted, is_tool = schema(dice), dice.random() < 0.4
        body = {"response_format": schema_format(wanted)}
        if is_tool:
            wanted = {"type": "object", "properties": {"a": wanted}, "required": ["a"]}
            function = {"name": "f", "parameters": wanted, "strict": True}
            body = {"tools": [{"function": function}], "tool_choice": "required"}
        choice = send(site, body | {"max_tokens": 60, "seed": 0, "logit_bias": closing})
        # jsonschema reads references that loop, malformed keywords and huge numbers otherwise.
        is_plain = not re.search(
            r'\$ref|\$id|"items": [^{]|e\+308|e-320|\d{19}', json.dumps(wanted)
        )
        if choice and choice["finish_reason"] != "length" and is_plain:
            message = choice["message"]
            text = (
                message["tool_calls"][0]["function"]["arguments"] if is_tool else message["content"]
            )
            jsonschema.Draft202012Validator(wanted).validate(json.loads(text))
            checked += 1
    assert checked > 10


def test_fields(site, seeds):
    answered = 0
    for dice in seeds(200):
        names = dice.sample(FIELDS, dice.randint(1, 2)) + dice.sample([*EVERYWHERE, *IN_CHATS], 1)
        body = {name: value(dice) for name in names[: dice.randint(1, 3)]}
        answered += send(site, body, dice.choice([CHAT, COMPLETIONS])) is not None
    assert answered > 10


def test_templates(server, actor, seeds):
    answered = 0
    for dice in seeds(12):
        tokenizer = servers.with_template(server, "".join(dice.sample(STATEMENTS, 2)))
        with servers.running(server, actor, tokenizer) as site:
            for tools in ([], [{"function": {"name": "f", "parameters": schema(dice)}}]):
                body = {"messages": conversation(dice), "tools": tools}
                body["continue_final_message"] = dice.random() < 0.2
                answered += send(site, body) is not None
            assert site.fetch("/health").status == 200
    assert answered
