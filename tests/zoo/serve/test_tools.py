"""Tool calls in the form that the model's template writes."""

import copy
import json
from dataclasses import replace

import jsonschema
import openai
import pytest
import tokenizers
import transformers

from tests.zoo.language.test_chat_templates import pair
from tests.zoo.language.test_chat_templates import source as real_template
from tests.zoo.serve import servers
from tests.zoo.serve.servers import CHAT, HELLO
from zoo.serve.dialects.calls import PYTHON_TAG
from zoo.serve.grammar import Grammars
from zoo.tokenizer import Tokenizer
from zoo.tokenizer.chat_template import PLAIN_TEMPLATE

PLACE = {
    "$defs": {"city": {"enum": ["Oslo", "Lima"]}},
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": PLACE}},
    {"type": "function", "function": {"name": "time"}},
]
ARGUMENTS = r'{"city": "}\"猫\\", "days": [1, {}]}'
CALL = f'{{"name": "weather", "parameters": {ARGUMENTS}}}'


def ask(site, messages=HELLO, **options):
    """The content, calls and finish reason, which a stream must give alike."""
    options = {"model": "any", "tools": TOOLS, "max_tokens": 300, "temperature": 0} | options
    (whole,) = site.chat(messages, **options).choices
    calls = [[x.function.name, x.function.arguments] for x in whole.message.tool_calls or ()]
    content, streamed = "", []
    for chunk in site.chat(messages, stream=True, **options):
        (choice,) = chunk.choices
        content += choice.delta.content or ""
        for call in choice.delta.tool_calls or ():
            streamed += [[call.function.name, ""]] if call.id else []
            streamed[call.index][1] += call.function.arguments
    found = whole.message.content, calls, whole.finish_reason
    assert (content or None, streamed, choice.finish_reason) == found
    return found


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        (CALL, [["weather", ARGUMENTS]]),
        (f'\n{CALL}; {{"name":"time"}}\n', [["weather", ARGUMENTS], ["time", "{}"]]),
        ('{"type": "function", "name": "time", "arguments": {}, "x": {}}', [["time", "{}"]]),
    ],
)
def test_calls_are_read(stage, actor, text, calls):
    actor.lines = [servers.PYTHON_TAG, *text.encode(), servers.END_OF_MESSAGE]
    assert ask(stage) == (None, calls, "tool_calls")
    assert ask(stage, parallel_tool_calls=False) == (None, calls[:1], "tool_calls")
    assert ask(stage, tool_choice="none") == (text, [], "stop")


@pytest.mark.parametrize("text", ["It is sunny.", '{"name": "Ada", "parameters": {}}', " {", ", "])
def test_other_text_is_content(stage, actor, text):
    actor.says(text)
    assert ask(stage) == (text, [], "stop")


def test_a_call_that_is_cut_short(stage, actor):
    actor.says(CALL)
    assert ask(stage, max_tokens=41) == (None, [["weather", '{"city"']], "length")


@pytest.mark.parametrize("template", [servers.TEMPLATE, PLAIN_TEMPLATE], ids=["llama", "plain"])
def test_tools_and_results_reach_the_prompt(server, actor, template):
    tokenizer = servers.with_template(server, template)
    with servers.running(server, actor, tokenizer) as site:
        actor.says(f"{CALL}{CALL}")
        message = site.chat(tools=TOOLS, max_tokens=200).choices[0].message
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": "-3 degrees"}
            for call in message.tool_calls
        ]
        actor.says("Cold.")
        assert ask(site, [*HELLO, message, *results]) == ("Cold.", [], "stop")
    prompt = tokenizer.prompts[-1]
    assert json.dumps(PLACE) in prompt
    assert prompt.count(CALL) == prompt.count("-3 degrees") == 2


def test_a_template_with_tagged_calls_keeps_its_own_format(server, actor, tiny):
    tokenizer = servers.with_template(server, template := real_template("qwen2_5"))
    tagged = f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>'
    calls, stray = [["weather", ARGUMENTS]], '<tool_call>\n{"name": "absent"}</tool_call> <tool'
    with servers.running(server, actor, tokenizer) as site:
        for text, wanted in [
            (stray, (stray, [], "stop")),
            (f"{tagged} Done.", (" Done.", calls, "tool_calls")),
            (f"A <b>. {tagged}\n{tagged}", ("A <b>. ", calls * 2, "tool_calls")),
        ]:
            actor.says(text)
            assert (
                ask(site, tools=TOOLS[1:] + offering({}, name="weather"), max_tokens=None) == wanted
            )
        function = {"name": "time", "arguments": {"zone": "UTC"}}
        turn = {"role": "assistant", "content": "So.", "tool_calls": [{"function": function}] * 2}
        messages = [*HELLO, turn, *[{"role": "tool", "content": "noon"}] * 2]
        site.chat(messages, tools=TOOLS[1:], max_tokens=1)
    assert tokenizer.prompts[-1] == transformers.AutoTokenizer.from_pretrained(
        tiny[0]
    ).apply_chat_template(
        messages, TOOLS[1:], chat_template=template, add_generation_prompt=True, tokenize=False
    )


def test_a_tag_that_is_a_special_token_still_opens_a_call(server, actor):
    backend = tokenizers.Tokenizer.from_str(server.served.tokenizer.definition)
    backend.add_special_tokens(["<tool_call>", "</tool_call>"])
    named = {"eos_token": "<|eot_id|>"}
    tokenizer = Tokenizer(backend.to_str(), named, (), real_template("qwen2_5"))
    actor.lines = tokenizer.encode('So.<tool_call>{"name": "time"}</tool_call><|eot_id|>', False)
    with servers.running(server, actor, tokenizer) as site:
        assert ask(site, tools=TOOLS[1:]) == ("So.", [["time", "{}"]], "tool_calls")


# As Mistral 7B v0.3's: calls are an array, ids have nine characters, and no text goes with them.
ARRAYS = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}{% if m.tool_calls %}"
    "[TOOL_CALLS] [{% for call in m.tool_calls %}"
    "{% if call.id | length != 9 %}{{ raise_exception('Nine!') }}{% endif %}"
    '{{ (call.function | tojson)[:-1] }}, "id": "{{ call.id }}"}'
    "{{ ']' if loop.last else ', ' }}"
    "{% endfor %}{{ eos_token }}{% elif m.role == 'assistant' %}{{ m.content + eos_token }}"
    "{% else %}[INST]{{ m.content }}[/INST]{% endif %}{% endfor %}"
)
OWN_FORMS = ["arrays", "deepseek_r1_distill", "deepseekv3_v5", "mistral_medium_3_5", "qwen2_5"]


@pytest.mark.parametrize("name", OWN_FORMS)
def test_the_calls_that_training_teaches_are_asked_for_and_read(server, actor, name):
    tokenizer = pair(ARRAYS if name == "arrays" else real_template(name))[0]
    functions = [
        {"name": "weather", "arguments": {"city": "Oslo"}},
        {"name": "time", "arguments": {}},
    ]
    calls = [{"id": f"call_{x['name']}", "type": "function", "function": x} for x in functions]
    turn = {"role": "assistant", "content": "", "tool_calls": calls}
    results = [{"role": "tool", "tool_call_id": x["id"], "content": "Cold"} for x in calls]
    tools = [{**x, "function": {**x["function"], "description": "Tells."}} for x in TOOLS]
    tokens, marks = tokenizer.encode_chat_marked([*HELLO, turn], tools=tools)
    actor.lines = [*tokens[marks.index(True) :], tokenizer.end_token]
    wanted = [[x["name"], json.dumps(x["arguments"])] for x in functions]
    with servers.running(server, actor, tokenizer, context=4096) as site:
        assert ask(site, tools=tools, max_tokens=400) == (None, wanted, "tool_calls")
        asked = site.chat(tools=tools, max_tokens=1).usage.prompt_tokens
        assert 0 <= asked - marks.index(True) <= len("<think>\n")  # R1's prompt opens a thought.
        actor.lines = [*b"Cold [1].", tokenizer.end_token]
        assert ask(site, [*HELLO, turn, *results], tools=tools) == ("Cold [1].", [], "stop")


@pytest.mark.parametrize("name", ["arrays", "qwen2_5"])
def test_a_grammar_holds_a_call_to_the_templates_own_form(server, name):
    template = ARRAYS if name == "arrays" else real_template(name)
    definition = json.loads(server.served.tokenizer.definition.replace(PYTHON_TAG, "[TOOL_CALLS]"))
    tokenizer = Tokenizer(json.dumps(definition), {"eos_token": "<|eot_id|>"}, (), template)
    own = copy.copy(server)
    own.served = replace(server.served, grammars=Grammars(tokenizer))
    first = servers.PYTHON_TAG if name == "arrays" else ord("<")
    tools, once = offering(PLACE, strict=True), {"parallel_tool_calls": False}
    with servers.running(own, tokenizer=tokenizer) as site:
        for options in [
            {"tool_choice": "required"},
            {"response_format": {"type": "json_object"}, "logit_bias": {first: 100}},
        ]:
            content, ((_, arguments),), reason = ask(
                site, tools=tools, max_tokens=200, **options | once
            )
            jsonschema.validate(json.loads(arguments), PLACE)
            assert (content, reason) == (None, "tool_calls")
        assert ask(site, tools=tools, logit_bias={"65": 100}, max_tokens=3) == ("AAA", [], "length")


def test_a_form_that_cannot_be_read_is_refused_by_name(server, actor):
    template = ARRAYS.replace("(call.function | tojson)[:-1]", "call.function")  # Python's repr
    with servers.running(server, actor, pair(template)[0]) as site:
        error = servers.error_of(site.fetch(CHAT, {"messages": HELLO, "tools": TOOLS}))
        assert (error["param"], error["code"]) == ("tools", "unsupported_parameter")
        assert site.say(max_tokens=1) == "A"


@pytest.mark.parametrize("name", ["gemma", "mistral", "llama3_1", "smollm2", "phi3"])
def test_parallel_calls_are_one_turn_in_real_templates(server, actor, name):
    tokenizer = servers.with_template(server, real_template(name))
    calls = [
        {"id": city, "function": {"name": "weather", "arguments": json.dumps({"city": city})}}
        for city in ("Rome", "Pisa")
    ]
    turn = {"role": "assistant", "content": "Looking.", "tool_calls": calls}
    results = [{"role": "tool", "content": f"{number} degrees"} for number in (21, 23)]
    messages = [*HELLO, turn, *results, {"role": "user", "content": "And so?"}]
    with servers.running(server, actor, tokenizer) as site:
        site.fetch(CHAT, {"messages": messages, "tools": TOOLS[1:], "max_tokens": 1})
    prompt = tokenizer.prompts[-1]
    written = [f'{{"name": "weather", "parameters": {{"city": "{x["id"]}"}}}}' for x in calls]
    assert "\n".join(["Looking.", *written]) in prompt
    assert all(words in prompt for words in ('"time"', "21 degrees", "23 degrees", "And so?"))


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        pytest.param("required", {"weather", "time"}, marks=pytest.mark.exhaustive),
        pytest.param(
            {"type": "function", "function": {"name": "weather"}},
            {"weather"},
            marks=pytest.mark.exhaustive,
        ),
        (
            {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}},
            {"time"},
        ),
    ],
)
def test_a_required_call_is_enforced(site, choice, names):
    found = set()
    for seed in range(8):
        _, ((name, arguments),), reason = ask(site, tool_choice=choice, temperature=2, seed=seed)
        jsonschema.validate(json.loads(arguments), PLACE if name == "weather" else {"const": {}})
        assert reason == "tool_calls"
        found.add(name)
    assert found == names


def test_a_strict_tool_is_called_rightly_or_not_at_all(site):
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    _, ((_, arguments),), _ = ask(site, tools=tools, logit_bias={str(ord("{")): 100})
    jsonschema.validate(json.loads(arguments), PLACE)
    assert ask(site, tools=tools, logit_bias={"65": 100}, max_tokens=3) == ("AAA", [], "length")


def test_with_a_response_format_a_reply_is_that_or_a_call(site):
    form = {"type": "json_schema", "json_schema": {"schema": PLACE | {"maxProperties": 1}}}
    content, *_ = ask(site, response_format=form, logit_bias={str(ord("c")): 100})
    jsonschema.validate(json.loads(content), PLACE)
    assert ask(site, response_format=form, logit_bias={str(ord("n")): 100})[2] == "tool_calls"


def offering(parameters, **settings):
    return [{"type": "function", "function": {"name": "f", "parameters": parameters, **settings}}]


def test_a_stop_string_never_leaves_half_a_call_as_a_whole_one(site, stage, actor):
    _, ((_, arguments),), reason = ask(site, tools=TOOLS[:1], tool_choice="required", stop="city")
    assert (list(json.loads(arguments)), reason) == (["city"], "tool_calls")
    actor.says(CALL)
    assert ask(stage, stop="city") == (None, [["weather", '{"']], "stop")


def test_a_tool_that_is_not_strict_is_held_to_all_that_can_be_enforced(site):
    letters = {"type": "string", "pattern": "^(?!b)", "maxLength": 2}
    unique = {"type": "array", "items": letters, "uniqueItems": True, "maxItems": 2}
    schema = {"type": "object", "properties": {"a": unique}, "required": ["a"]}
    _, ((_, arguments),), _ = ask(site, tools=offering(schema), tool_choice="required")
    assert len(json.loads(arguments)["a"]) <= 2
    for tools in (offering(schema, strict=True), offering({"properties": {"a": {"type": "x"}}})):
        with pytest.raises(openai.BadRequestError) as raised:
            ask(site, tools=tools, response_format={"type": "json_object"})
        assert raised.value.param == "tools"


def test_arguments_are_only_those_listed_and_may_spell_a_special_token(site):
    wanted = {"a": "<|eot_id|>"}
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", "definitions": {}}
    schema |= {"properties": {"a": {"const": wanted["a"]}}, "required": ["a"]}
    more = {"logit_bias": {str(ord(",")): 100}}
    _, ((_, arguments),), _ = ask(site, tools=offering(schema), tool_choice="required", **more)
    assert json.loads(arguments) == wanted
