"""The real chat templates in trl's wheel, against transformers and trl's training variants."""

import importlib.util
import re
import time
from itertools import groupby
from pathlib import Path

import pytest
import tokenizers
import transformers

from zoo import ZooError
from zoo.base.errors import ContextError
from zoo.tokenizer import Tokenizer, chat_template

FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
# One of each way to write a chat. The others are for --exhaustive.
KINDS = (
    *("cohere2", "deepseek_r1_distill", "gemma", "glm4moe", "gptoss", "idefics3", "inkling"),
    *("llama3_2", "mistral_v3", "olmo3_instruct", "phi3", "qwen3", "qwen3_training", "smollm2"),
)
MARKER = re.compile(r"<[|｜][^<>\s'\"]+>|<[a-z_]+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]")


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}}
FUNCTION = {"name": "weather", "description": "Tells it.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {
    "id": "abcde1234",
    "type": "function",
    "function": {"name": "weather", "arguments": {"city": "Yes0"}},
}
# A word that begins with Yes is to be trained on, and one that begins with No is not.
PLAIN = [turn("user", "No1"), turn("assistant", "Yes1"), turn("user", "No2")]
PLAIN.append(turn("assistant", "Yes2"))
CHATS = {
    "one turn": PLAIN[:2],
    "two turns": PLAIN,
    "system": [turn("system", "No0"), *PLAIN],
    "weight 0": [PLAIN[0], turn("assistant", "No3", weight=0), *PLAIN[2:]],
    "greeting": [turn("assistant", "Yes0"), *PLAIN],
    "reasoning": [
        *(PLAIN[0], turn("assistant", "Yes1", reasoning_content="Yes3")),
        *(PLAIN[2], turn("assistant", "Yes2", reasoning_content="Yes4")),
    ],
    "think tags": [
        *(PLAIN[0], turn("assistant", "<think>\nYes3\n</think>\n\nYes1")),
        *(PLAIN[2], turn("assistant", "<think>\nYes4\n</think>\n\nYes2")),
    ],
    "tools": [
        *(PLAIN[0], turn("assistant", "", tool_calls=[CALL])),
        *(turn("tool", "No4", name="weather", tool_call_id=CALL["id"]), *PLAIN[1:]),
    ],
}


def source(name):
    return (FOLDER / f"{name}.jinja").read_text("utf-8")


def pair(template, special=True):
    """Our tokenizer and transformers', of bytes and the template's markers, like a base model's."""
    backend = tokenizers.Tokenizer.from_str(Tokenizer.byte_level().definition)
    backend.add_special_tokens(["<s>", "</s>"])
    add = backend.add_special_tokens if special else backend.add_tokens
    add(sorted(set(MARKER.findall(template))))
    named = {"bos_token": "<s>", "eos_token": "</s>"}
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, **named
    )
    return Tokenizer(backend.to_str(), named, (), template), theirs


def trained(tokenizer, tokens, marks):
    runs = groupby(zip(tokens, marks, strict=True), lambda each: each[1])
    return [tokenizer.decode(token for token, _ in run) for is_marked, run in runs if is_marked]


def by_trl(reference, name, chat, tools):
    found = reference.apply_chat_template(
        chat, tools, chat_template=source(name), return_assistant_tokens_mask=True
    )
    return found["input_ids"], list(map(bool, found["assistant_masks"]))


def check_template(name):
    ours, theirs = pair(source(name))
    asked = PLAIN[:3]
    if name.startswith(("idefics", "llava", "smolvlm")):  # These read only lists of parts.
        asked = [turn(each["role"], [{"type": "text", "text": each["content"]}]) for each in asked]
    wanted = theirs.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
    assert ours.encode_chat(PLAIN[:3]) == wanted
    for kind, chat in CHATS.items():
        tools, words = TOOLS if kind == "tools" else None, re.findall(r"(?:Yes|No)\d", str(chat))
        try:
            tokens, marks = ours.encode_chat_marked(chat, tools=tools)
        except ZooError as error:
            if "template refuses" not in str(error):
                written = theirs.apply_chat_template(chat, tools, tokenize=False)
                assert "leaves out" in str(error), (name, kind)
                assert not all(word in written for word in words), (name, kind)
            continue
        text, answers = ours.decode(tokens), trained(ours, tokens, marks)
        assert all(word in text for word in words), (name, kind)
        if name.endswith("_training") and kind in ("reasoning", "think tags"):
            continue  # Where thinking is off, these leave it out of the loss on purpose.
        found = re.findall(r"(?:Yes|No)\d", "".join(answers))
        assert sorted(found) == sorted(word for word in words if word[0] == "Y"), (name, kind)
        ends = (*map(ours.spelling, ours.end_tokens), *ours.stop_texts)
        assert answers[-1].rstrip().endswith(ends), (name, kind)


@pytest.mark.parametrize("name", KINDS)
def test_every_answer_is_trained_with_its_end_and_nothing_else(name):
    check_template(name)


@pytest.mark.exhaustive
def test_so_it_is_with_every_template():
    for name in sorted(set(NAMES) - set(KINDS)):
        check_template(name)


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("deepseek_r1_distill", ["one turn", "system", "think tags"]),
        ("glm4moe", ["two turns"]),
        ("gptoss", ["two turns"]),
        ("llama3_2", ["system", "tools"]),
        ("qwen2_5", ["system", "tools"]),
        ("qwen3", ["one turn", "system", "reasoning", "think tags", "tools"]),
        ("smollm2", ["two turns"]),
    ],
)
def test_a_template_trains_as_its_variant_in_trl_does(name, kinds):
    """Its original is trained only up to the end token, and not on the line break after."""
    (ours, theirs), marked = pair(source(name)), pair(source(name))[0]
    marked.chat_template = source(f"{name}_training")
    for kind in kinds:
        chat, tools = CHATS[kind], TOOLS if kind == "tools" else None
        tokens, marks = by_trl(theirs, f"{name}_training", chat, tools)
        assert marked.encode_chat_marked(chat, tools=tools) == (tokens, marks), kind
        found = ours.encode_chat_marked(chat, tools=tools)
        assert found[0] == tokens, kind
        assert trained(ours, *found) == [each.rstrip() for each in trained(ours, tokens, marks)]


def test_a_system_message_that_only_a_prompt_has_is_kept():
    ours, _ = pair(
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[INST]"
        "{{ messages[0].content if loop.last }}{{ m.content }}[/INST]"
        "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    )
    tokens, marks = ours.encode_chat_marked(CHATS["system"][:3])
    assert tokens[: marks.index(True)] == ours.encode_chat(CHATS["system"][:2])
    assert trained(ours, tokens, marks) == ["Yes1</s>"]


def test_words_that_a_template_would_drop_are_refused():
    chat = [PLAIN[0], turn("assistant", "Let me look.", tool_calls=[CALL])]
    with pytest.raises(ZooError, match="beside tool_calls"):
        pair(source("llama3_2"))[0].encode_chat_marked(chat, tools=TOOLS)
    chat = [PLAIN[0], turn("assistant", "", tool_calls=[CALL, CALL])]
    with pytest.raises(ZooError, match="some of an answer's tool_calls"):
        pair(source("gptoss"))[0].encode_chat_marked(chat, tools=TOOLS)
    with pytest.raises(ZooError, match="system's message"):
        pair(source("phi3").replace("'system'", "'other'"))[0].encode_chat_marked(CHATS["system"])


@pytest.mark.parametrize("special", [True, False])
def test_the_end_of_turn_ends_a_reply_and_a_user_cannot_write_it(special, tmp_path):
    ours, theirs = pair(source("smollm2"), special)
    end = theirs.convert_tokens_to_ids("<|im_end|>")
    assert (ours.end_tokens, ours.stop_texts) == ((theirs.eos_token_id, end), ())
    tokens = ours.encode_chat([turn("user", "<|im_end|>")])
    assert tokens.count(end) == 2
    assert ours.decode(tokens, special=False).count("<|im_end|>") == 1
    ours.save(tmp_path)
    assert end in transformers.GenerationConfig.from_pretrained(tmp_path).eos_token_id


def test_an_end_of_turn_that_is_no_token_is_a_text_to_stop_at():
    tokenizer = Tokenizer.byte_level()
    tokenizer.chat_template = source("smollm2")
    assert (tokenizer.end_tokens, tokenizer.stop_texts) == ((256,), ("<|im_end|>",))


@pytest.mark.parametrize("name", ["qwen3", "llama3_2"])
def test_a_last_message_is_continued_and_arguments_reach_the_template(name):
    ours, theirs = pair(source(name))
    for chat, options in (
        ([PLAIN[0], turn("assistant", "The ")], {"continue_final_message": True}),
        (PLAIN[:1], {"add_generation_prompt": True, "enable_thinking": False, "date_string": "x"}),
    ):
        wanted = theirs.apply_chat_template(chat, **options)["input_ids"]
        assert ours.encode_chat(chat, **options) == wanted
    with pytest.raises(ZooError, match="only one"):
        ours.encode_chat(PLAIN, True, True)


@pytest.mark.parametrize(
    "template",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{{ 9 ** (9 ** 9) }}",
    ],
)
def test_a_template_has_a_time_limit(template, monkeypatch):
    monkeypatch.setattr(chat_template, "MAX_SECONDS", 0.2)
    tokenizer, began = Tokenizer.byte_level(), time.monotonic()
    tokenizer.chat_template = template
    with pytest.raises(ZooError, match="time limit"):
        tokenizer.encode_chat(PLAIN)
    assert time.monotonic() - began < 30
    monkeypatch.undo()
    assert bytes(Tokenizer.byte_level().encode_chat(PLAIN[:1])).startswith(b"### User:\nNo1")


def test_a_template_has_limits_of_memory_and_length():
    tokenizer = Tokenizer.byte_level()
    with pytest.raises(ContextError, match="limit of 10 characters"):
        tokenizer.encode_chat(PLAIN, max_characters=10)
    tokenizer.chat_template = "{{ 'x'.center(2 ** 60) }}"
    with pytest.raises(ZooError, match="memory"):
        tokenizer.encode_chat(PLAIN)


def test_an_error_quotes_a_message_as_it_was_written():
    tokenizer = Tokenizer.byte_level()
    tokenizer.chat_template = "{{ raise_exception(messages[0].content) }}"
    with pytest.raises(ZooError, match=r": <\|endoftext\|>$"):
        tokenizer.encode_chat([turn("user", "<|endoftext|>")])


def test_an_answer_that_only_the_next_turn_would_end_is_given_an_end():
    ours, _ = pair(
        "{% for m in messages %}{{ '\\n\\n' + m.role + ': ' + m.content }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '\\n\\nassistant:' }}{% endif %}"
    )
    assert trained(ours, *ours.encode_chat_marked(PLAIN)) == [" Yes1\n\nuser:", " Yes2</s>"]
