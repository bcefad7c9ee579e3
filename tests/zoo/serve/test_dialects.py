"""Each family's reasoning and calls: what its real template writes must be read back, and what a
grammar allows must be read as a valid call."""

import functools
import json
import random
import re
from types import SimpleNamespace
from unittest.mock import ANY

import jsonschema
import numpy as np
import pytest
import tokenizers

from tests.zoo.language.test_chat_templates import MARKER, NAMES, source
from tests.zoo.serve.servers import HELLO
from zoo.decoding.defaults import Defaults
from zoo.serve.chat import ChatJob
from zoo.serve.dialects.arguments import SYNTAXES
from zoo.serve.dialects.literals import LiteralReader
from zoo.serve.dialects.thoughts import thinking_after
from zoo.serve.errors import ApiError
from zoo.serve.fields import Fields
from zoo.serve.matching import Matchers
from zoo.serve.reply import Delta
from zoo.serve.served import Served
from zoo.serve.tools import read_tools
from zoo.tokenizer import Tokenizer

KINDS = ("qwen3", "qwen3_5_think", "gptoss", "gemma4_v5", "olmo3_instruct")
MORE_KINDS = (
    *("deepseekv3", "deepseekv3_v5", "deepseekv4_1_flash", "glm4moe", "glm4_7", "inkling"),
    *("lfm2_2_5_v3", "llama3_1", "mistral_medium_3_5", "muse_spark", "nemotron_3_nano"),
    *("minicpm5", "qwen3_coder", "smollm2"),
)
# The others show pictures, and write a message only as a list of parts.
ALL = [n for n in NAMES if not re.search("training|idefics|llava|smolvlm", n)]
TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<arg_value>", "</arg_value>")

PARAMETERS = {
    "$defs": {"unit": {"type": "string", "enum": ["C", "F"]}},
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 30, "description": "Where."},
        "code": {"type": ["string", "null"], "pattern": "^[0-9]{1,3}$"},
        "days": {"type": "integer", "minimum": 0, "maximum": 9},
        "exact": {"type": "boolean"},
        "hours": {"type": "array", "items": {"enum": [1.5, "noon"]}, "maxItems": 2},
        "unit": {"$ref": "#/$defs/unit"},
    },
    "required": ["city", "days"],
}
ARGUMENTS = {"city": " 猫 <b>{x}\n  y\n", "code": "12", "days": 3, "exact": True, "unit": "C"}
ARGUMENTS["hours"] = [1.5, "noon"]
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "get.time"}},
]
STRICT = [{"type": "function", "function": x["function"] | {"strict": True}} for x in TOOLS]


def among(usual, others):
    rest = (pytest.param(x, marks=pytest.mark.exhaustive) for x in others if x not in usual)
    return pytest.mark.parametrize("name", [*usual, *rest])


class LocalGrammars:
    """Stands in for the sandboxes, and keeps the last grammar."""

    def __init__(self, tokenizer):
        self.matchers = Matchers(tokenizer.definition, tokenizer.vocabulary, tokenizer.end_tokens)

    def compile(self, text, param, client):
        self.matchers.compile(0, text, ())
        return SimpleNamespace()

    def allowed(self, tokens, anew=False):
        mask = self.matchers.advance(0, 0, tokens, anew)
        return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little"))


@functools.cache
def served(name, tags=True):
    """With `tags`, those are added tokens that are not special, as in Qwen's and GLM's files."""
    template = source(name)
    backend = tokenizers.Tokenizer.from_str(Tokenizer.byte_level().definition)
    quote = ['<|"|>'] * ('<|"|>' in template) + ["<|constrain|>"] * (name == "gptoss")
    found = MARKER.findall(template) + re.findall(r"<\|\w+>", template)
    backend.add_special_tokens(["<s>", "</s>", *sorted(set(found)), *quote])
    backend.add_tokens([each for each in TAGS if tags and each in template])
    tokenizer = Tokenizer(backend.to_str(), {"bos_token": "<s>", "eos_token": "</s>"}, (), template)
    grammars = LocalGrammars(tokenizer)
    return Served(name, tokenizer, None, grammars, Defaults(), tokenizer.vocabulary, 2**14)


def job_for(model, **body):
    return ChatJob(Fields({"messages": HELLO} | body), model, b"client")


def read(model, tokens, **body):
    """The message, which a stream of single characters must give alike."""
    job, streamed = job_for(model, **body), job_for(model, **body)
    ends, tokenizer = job.replies[0].sequence.end_tokens, model.tokenizer
    tokens = tokens[: next((n for n, token in enumerate(tokens) if token in ends), len(tokens))]
    said = [token for token in tokens if tokenizer.has_text(token) or token in job.options.shown]
    text = tokenizer.decode(said)
    for stop in job.options.stops:
        text = text.partition(stop)[0]
    message = job.choice(Delta(0, text, [], "stop"))["message"]
    calls = [
        [x["function"]["name"], x["function"]["arguments"]] for x in message.get("tool_calls", ())
    ]
    whole = message.get("reasoning_content", ""), message["content"] or "", calls
    thought, content, calls = "", "", []
    for delta in [*(Delta(0, letter) for letter in text), Delta(0, "", [], "stop")]:
        for change in (each["delta"] for each in streamed.chunk_choices(delta)):
            thought += change.get("reasoning_content", "")
            content += change.get("content", "")
            for call in change.get("tool_calls", ()):
                calls += [[call["function"]["name"], ""]] if "id" in call else []
                calls[call["index"]][1] += call["function"]["arguments"]
    assert (thought, content, calls) == whole
    return thought, content, [(name, json.loads(arguments)) for name, arguments in calls]


def written(model, turn, **body):
    """The tokens that training teaches for the turn, from where the server's prompt ends."""
    prompt, tokenizer = job_for(model, **body).replies[0].sequence.tokens, model.tokenizer
    tools = read_tools(Fields(body)).described(tokenizer.tool_format.wants_whole_tools)
    tokens, marks = tokenizer.encode_chat_marked([*HELLO, turn], tools=tools or None)
    start = len(prompt) if tokens[: len(prompt)] == prompt else marks.index(True)
    return tokens[start : len(marks) - marks[::-1].index(True)]


def calling(*functions, **more):
    calls = [
        {"id": f"call{n}abcd", "type": "function", "function": {"name": name, "arguments": given}}
        for n, (name, given) in enumerate(functions)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls} | more


def reasoning(model, text):
    """A message's field, if the template has a place for it and the prompt leaves room."""
    tokenizer = model.tokenizer
    ending = tokenizer.decode(job_for(model).replies[0].sequence.tokens)
    thinking = thinking_after(tokenizer.chat_template, ending).if_expected()
    return {"reasoning_content": text} if thinking.is_open or thinking.may_open else {}


@among(KINDS, ALL)
def test_what_the_template_writes_is_read_back(name):
    model = served(name)
    more = reasoning(model, "Let me see.\n\nSo.")
    thought = more.get("reasoning_content", "")
    answer = {"role": "assistant", "content": "It is <b>cold</b>.", **more}
    found = read(model, written(model, answer))
    assert (found[0], found[1].strip(), found[2]) == (thought, answer["content"], [])
    calls = [("weather", ARGUMENTS), ("get.time", {})]
    calls = calls[: 1 if name.startswith(("gptoss", "llama3_1", "llama3_2")) else 2]
    if name.startswith(
        ("deepseek_r1", "deepseekv3_v3", "gemma4_v2")
    ):  # No thought precedes a call.
        more, thought = {}, None
    tokens = written(model, turn := calling(*calls, **more), tools=TOOLS)
    assert read(model, tokens, tools=TOOLS) == (ANY if thought is None else thought, "", calls)
    assert read(model, tokens, tools=TOOLS, parallel_tool_calls=False)[2] == calls[:1]

    turn |= {"content": "Looking."}
    results = [
        {"role": "tool", "tool_call_id": x["id"], "content": "-3"} for x in turn["tool_calls"]
    ]
    job = job_for(model, messages=[*HELLO, turn, *results], tools=TOOLS)
    prompt = model.tokenizer.decode(job.replies[0].sequence.tokens)
    assert all(words in prompt for words in ("Looking.", "noon", "-3", "get.time"))


@among(KINDS[1:4], (*KINDS, *MORE_KINDS))
def test_a_grammar_allows_only_what_is_read_as_valid(name, pytestconfig):
    """A random walk that likes to close things."""
    form = {"type": "json_schema", "json_schema": {"schema": {"enum": [1, "a"]}}}
    names = set()
    for seed in range(6 * pytestconfig.getoption("rounds")):
        model, dice = served(name, seed % 2 == 0), random.Random(seed)
        body = {"tools": STRICT, "thinking_token_budget": 3}
        body |= {"response_format": form} if seed % 3 == 0 else {"tool_choice": "required"}
        closing = [*model.tokenizer.encode('"\n', False), *range(256, model.vocabulary)]
        job, tokens, ends = job_for(model, **body), [], model.tokenizer.end_tokens
        limits = job.limits.around(None)
        while not tokens or tokens[-1] not in ends:
            allowed = set(model.grammars.allowed(tokens[-1:], not tokens).tolist())
            if limits:
                mask = int.from_bytes(limits.allowed(0), "little")
                allowed = {each for each in allowed if mask >> each & 1}
            liked = sorted(allowed.intersection(closing)) if dice.random() < 0.3 else []
            plain = sorted(allowed.difference(range(128, 256)))
            tokens.append(dice.choice(liked or plain or sorted(allowed)))
            limits and limits.accept(tokens[-1])
            assert len(tokens) < 3000, model.tokenizer.decode(tokens)
        _, content, calls = read(model, tokens, **body)
        assert calls or ("response_format" in body and json.loads(content) in (1, "a"))
        for function, arguments in calls:
            jsonschema.validate(arguments, PARAMETERS if function == "weather" else {"const": {}})
            names.add(function)
    assert names


@among(KINDS[:2], (*KINDS, *MORE_KINDS))
@pytest.mark.parametrize("tags", [False, True])
def test_strict_tools_leave_the_model_its_own_way_to_write(name, tags):
    if name.startswith(("lfm2", "inkling")):
        pytest.skip("a grammar gives values the usual JSON's quotes and spaces, and these differ")
    model = served(name, tags)
    is_plain = name in ("gptoss", "llama3_1", "smollm2", "inkling", "muse_spark")
    more = reasoning(model, "Hm.")
    calls = [("weather", {"city": "Oslo", "days": 3, "unit": "C"})] * (1 if is_plain else 2)
    turns = [calling(*calls, **more), {"role": "assistant", "content": "Cold.", **more}]
    if not is_plain and not name.startswith("gemma"):
        turns.append(calling(*calls, content="Looking.", **more))
    for turn in turns:
        tokens = written(model, turn, tools=STRICT)
        job_for(model, tools=STRICT)
        for number, token in enumerate(tokens):
            allowed = model.grammars.allowed(tokens[:number][-1:], not number)
            if token not in allowed:  # Then only the end of the turn is left.
                rest = model.tokenizer.decode(tokens[number:], special=False)
                assert model.tokenizer.end_token in allowed and not rest.strip(), rest
                break


def spelled(name, text, **body):
    return read(served(name), served(name).tokenizer.encode(text, False), **body)


def test_gpt_oss_may_name_the_function_after_the_channel():
    text = (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>"
        "Looking.<|end|><|start|>assistant<|channel|>commentary to=functions.get.time "
        "<|constrain|>json<|message|>{}<|call|>more"
    )
    assert spelled("gptoss", text, tools=TOOLS) == ("Hm.", "Looking.", [("get.time", {})])


def test_reasoning_can_stay_in_the_content_or_be_left_out():
    text = "<think>\nHm.\n</think>\n\nA <think> tag."
    assert spelled("qwen3", text) == ("Hm.", "A <think> tag.", [])
    assert spelled("qwen3", text, reasoning_format="none") == ("", text, [])
    assert spelled("qwen3", text, include_reasoning=False) == ("", "A <think> tag.", [])
    assert spelled("qwen3", text, chat_template_kwargs={"enable_thinking": False})[0] == ""
    for switch in ({"think": False}, {"thinking": {"type": "disabled"}}):
        assert spelled("qwen3", text, **switch)[0] == ""
    for effort, thought in [("none", ""), ("high", "Hm.")]:
        assert spelled("qwen3", text, reasoning_effort=effort)[0] == thought
    assert spelled("qwen3_5_think", "Cut sho") == ("Cut sho", "", [])
    begun = [*HELLO, {"role": "assistant", "content": "It"}]
    assert spelled("qwen3", " is", messages=begun, continue_final_message=True) == ("", " is", [])


def test_a_call_in_a_thought_counts_only_if_the_thought_never_ends():
    call = "<tool_call>\n<function=get.time>\n</function>\n</tool_call>"
    assert spelled("qwen3_5_think", f"Hm. {call}", tools=TOOLS)[2] == [("get.time", {})]
    assert spelled("qwen3_5_think", f"{call}</think>No.", tools=TOOLS) == (call, "No.", [])


@pytest.mark.parametrize(
    "text",
    [
        "<tool_call>\n<function=weather>\n<parameter=city>\nOs",
        "<tool_call>\n<function=weather>\n<param=city>\nOslo\n</param>\n</function>\n</tool_call>",
        "See <tool_call>\n<function=absent>\n</function>\n</tool_call>\n",
    ],
)
def test_what_is_no_whole_call_stays_content(text):
    assert spelled("qwen3_5_nothink", text, tools=TOOLS) == ("", text, [])


def test_a_keyword_that_bare_text_cannot_be_held_to_is_refused_if_strict():
    parameters = {"properties": {"day": {"type": "string", "format": "date"}}}
    function = {"name": "f", "parameters": parameters}
    job_for(served("qwen3_5_think"), tools=[{"function": function}], tool_choice="required")
    with pytest.raises(ApiError, match="format"):
        job_for(served("qwen3_5_think"), tools=[{"function": function | {"strict": True}}])


def test_a_value_may_hold_its_own_closing_tag():
    text = "\n<parameter=a>\nx</parameter>y\n</parameter>\n</function>"
    assert SYNTAXES[0].read(text, {}, "</function>")[0] == {"a": "x</parameter>y"}


def test_literals_are_read_as_python_and_json_write_them():
    value = {"a'b": ['"\\\n\t猫🙂\x01', -1.5e-7, None, True, {}], "": [[]]}
    for text in (repr(value), json.dumps(value), json.dumps(value, ensure_ascii=False, indent=1)):
        assert LiteralReader(text).whole() == value
        for end in range(len(text)):
            with pytest.raises(ValueError):
                LiteralReader(text[:end]).whole()
    for text in ("[" * 5000, "1e999", "NaN"):
        with pytest.raises(ValueError):
            LiteralReader(text).whole()


def test_a_template_that_only_asks_for_tags_gets_its_calls_in_them():
    """As SmolLM3's."""
    template = (
        "{% if tools %}Call {{ tools | tojson }} in <tool_call></tool_call> tags.{% endif %}"
        "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}assistant:"
    )
    model = served("smollm2")
    tokenizer = Tokenizer(model.tokenizer.definition, {"eos_token": "</s>"}, (), template)
    model = Served(**vars(model) | {"tokenizer": tokenizer})
    tokens = written(model, calling(("get.time", {}), content="So."), tools=TOOLS)
    assert '<tool_call>\n{"name": "get.time", "arguments": {}}' in tokenizer.decode(tokens)
    assert read(model, tokens, tools=TOOLS) == ("", " So.", [("get.time", {})])


def prompt_for(name, roles):
    """Each message has a word of its own."""
    call = {"id": "a", "function": {"name": "get.time", "arguments": "{}"}}
    more = {"call": {"role": "assistant", "tool_calls": [call]}, "tool": {"tool_call_id": "a"}}
    messages = [
        {"role": role, "content": f"word{n}"} | more.get(role, {}) for n, role in enumerate(roles)
    ]
    job = job_for(served(name), messages=messages, tools=TOOLS if "tool" in roles else None)
    return served(name).tokenizer.decode(job.replies[0].sequence.tokens)


@among(
    ["gptoss", "mistral_nemo"],
    ["deepseek_r1_distill", "gemma3", "llama3_1", "mistral_7b_v0_3", "qwen3_5_think", "smollm3"],
)
def test_no_system_message_is_left_out(name):
    for chat in (
        "system developer user",
        "system user assistant system user",
        "user system",
        "system user call tool",
    ):
        prompt = prompt_for(name, roles := chat.split())
        assert [prompt.count(f"word{n}") for n in range(len(roles))] == [1] * len(roles), prompt


def test_a_system_message_stays_where_the_template_writes_it():
    prompt = prompt_for("qwen3", ["system", "user", "system"])
    assert "word1<|im_end|>\n<|im_start|>system\nword2" in prompt
