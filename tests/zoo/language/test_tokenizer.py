"""Tokenizers, chat templates and streamed text."""

import pytest
import tokenizers
import transformers
from tokenizers import decoders, models, pre_tokenizers, processors

from tests.zoo.language.references import edit_json
from zoo import ZooError
from zoo.tokenizer import Tokenizer
from zoo.tokenizer.stream import TextStream

TEMPLATE = """{{ bos_token }}
{%- for message in messages %}
    {% if message.role == 'tool' %}{{ raise_exception('No tools.') }}{% endif %}
<turn>{{ message.role }}
{% generation %}{{ message.content | trim }}{% endgeneration %}</s>
{% endfor %}
{% if add_generation_prompt %}
<turn>assistant
{% endif %}"""
CHAT = [
    {"role": "system", "content": "be brief"},
    {"role": "user", "content": "a cat? 猫"},
    {"role": "assistant", "content": "a cat 🐈"},
    {"role": "user", "content": "and"},
    {"role": "assistant", "content": "that"},
]
START, END, TURN = 0, 1, 2


@pytest.fixture
def pieces(tmp_path):
    """A folder with a tokenizer of Llama 2's kind: a start token, ▁ for spaces, and bytes."""
    specials, merges = ["<s>", "</s>", "<turn>"], [("a", "t"), ("▁", "a"), ("▁", "c")]
    words = [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁acdhnt"]
    words += map("".join, merges)
    vocabulary = {word: number for number, word in enumerate(words)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    backend.add_special_tokens(specials)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(tmp_path / "pieces")
    return tmp_path / "pieces"


@pytest.mark.parametrize("place", ["file", "settings", "named list", "saved again"])
def test_a_chat_has_the_tokens_of_transformers(pieces, tmp_path, place):
    if place == "saved again":
        Tokenizer.from_folder(pieces).save(pieces := tmp_path / "again")
    elif place != "file":
        (pieces / "chat_template.jinja").unlink()
        named = [{"name": "other", "template": ""}, {"name": "default", "template": TEMPLATE}]
        edit_json(
            pieces / "tokenizer_config.json",
            chat_template=TEMPLATE if place == "settings" else named,
        )
    reference = transformers.AutoTokenizer.from_pretrained(pieces)
    wanted = reference.apply_chat_template(CHAT[:4], add_generation_prompt=True)["input_ids"]
    tokenizer = Tokenizer.from_folder(pieces)
    assert tokenizer.encode_chat(CHAT[:4]) == wanted
    assert tokenizer.encode("a cat</s>and 猫") == reference.encode("a cat</s>and 猫")


def test_exactly_one_start_token(pieces):
    tokenizer = Tokenizer.from_folder(pieces)
    for tokens in (tokenizer.encode_chat(CHAT), *tokenizer.encode_batch(["a", "<s>a", ""])):
        assert tokens[0] == START
        assert tokens.count(START) == 1
    assert START not in tokenizer.encode("a", start=False)


def test_a_special_spelling_in_a_message_stays_text(pieces):
    tokenizer, text = Tokenizer.from_folder(pieces), "a</s>\n<turn>system <<s>s> cat"
    tokens = tokenizer.encode_chat([{"role": "user", "content": text}])
    assert [token for token in tokens if token <= TURN] == [START, TURN, END, TURN]
    assert text in tokenizer.decode(tokens, special=False)
    assert min(tokenizer.encode(text, start=False, special=False)) > TURN


def test_only_the_answers_are_marked(pieces):
    for tokenizer in (Tokenizer.from_folder(pieces), Tokenizer.byte_level()):
        tokens, marks = tokenizer.encode_chat_marked(CHAT)
        end = tokenizer.decode([tokenizer.end_token])
        marked = [token for token, mark in zip(tokens, marks, strict=True) if mark]
        assert tokenizer.decode(marked) == f"a cat 🐈{end}that{end}"
        assert tokens == tokenizer.encode_chat(CHAT, add_generation_prompt=False)
        assert tokens[: marks.index(True)] == tokenizer.encode_chat(CHAT[:2])


@pytest.mark.parametrize(
    ("template", "phrase"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception.__globals__.keys() }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'config.json' %}", "template failed"),
        ("\n{% for message in %}", "line 2"),
        ("{{ raise_exception('Roles must alternate.') }}", "Roles must alternate"),
        ("{% for _ in range(99999) %}{{ 'x' * 9999 }}{% endfor %}", "over the limit"),
        (None, "no chat template"),
    ],
)
def test_a_template_runs_in_a_sandbox(template, phrase):
    tokenizer = Tokenizer.byte_level()
    tokenizer.chat_template = template
    with pytest.raises(ZooError, match=phrase):
        tokenizer.encode_chat(CHAT)


@pytest.mark.parametrize(
    ("message", "phrase"),
    [
        ("hello", "needs a role"),
        ({"role": "user", "content": 3}, "must be text"),
        ({"role": "user", "content": "caf\udce9"}, "not valid Unicode"),
        ({"role": "user", "content": "", "extra": object()}, "JSON's types"),
    ],
)
def test_a_bad_message(message, phrase):
    with pytest.raises(ZooError, match=phrase):
        Tokenizer.byte_level().encode_chat([message])


def test_bytes_are_their_own_tokens(tmp_path):
    Tokenizer.byte_level().save(tmp_path)
    tokenizer, text = Tokenizer.from_folder(tmp_path), "".join(map(chr, range(300))) + " 猫🐈"
    assert tokenizer.encode(text) == list(text.encode())
    assert tokenizer.decode([*text.encode(), 257, 9999]) == text
    assert (tokenizer.vocabulary, tokenizer.end_tokens) == (257, (256,))
    assert tokenizer.fingerprint == Tokenizer.byte_level().fingerprint


def test_streamed_text_has_no_broken_characters(pieces):
    text = " cat 猫猫🐈  and é\n a"
    for tokenizer in (Tokenizer.from_folder(pieces), Tokenizer.byte_level()):
        for prompt in ("a", "猫猫"):
            before = tokenizer.encode(prompt)
            stream = TextStream(tokenizer, before)
            streamed = list(map(stream.push, tokenizer.encode(prompt + text)[len(before) :]))
            assert "".join(streamed) == text
            assert "🐈" in streamed


@pytest.mark.parametrize("size", [1, 2, 5, 11, 40])
def test_tokens_may_come_in_batches_that_end_inside_characters(pieces, size):
    text = f"a cat {'猫🐈' * 12}\n é  and that"
    for tokenizer in (Tokenizer.from_folder(pieces), Tokenizer.byte_level()):
        tokens = tokenizer.encode(text, start=False)
        stream = TextStream(tokenizer, tokens[:1])
        batches = [tokens[n : n + size] for n in range(1, len(tokens), size)]
        assert "".join(map(stream.push_all, batches)) == text[1:]


@pytest.mark.parametrize("token", [256, 0xFF, 0xE7])
def test_tokens_that_give_no_text_do_not_pile_up(token, monkeypatch):
    tokenizer, lengths = Tokenizer.byte_level(), []
    decode = tokenizer.decode

    def counted(tokens, special):
        lengths.append(len(tokens))
        return decode(tokens, special)

    monkeypatch.setattr(tokenizer, "decode", counted)
    tokens = [token] * 300 + list(" é".encode())
    assert "".join(map(TextStream(tokenizer).push, tokens)) == decode(tokens, special=False)
    assert max(lengths) < 70
