"""Nothing that a user gave is silently dropped, and nothing held out is trained on."""

import os
import shutil
from pathlib import Path

import pytest
import tokenizers

import engine
from engine import nn
from tests.zoo.text.texts import data_files
from zoo import lora
from zoo.data.text.chats import make_ledger, read_chat
from zoo.data.text.corpus import load_corpus
from zoo.data.text.sequences import Windows
from zoo.tokenizer import Tokenizer


@pytest.mark.parametrize(
    ("row", "question"),
    [
        ({"prompt": "Q", "context": "C", "response": "A"}, "Q\n\nC"),
        ({"input": "Q", "context": "C", "output": "A"}, "Q\n\nC"),
        ({"prompt": "Read C. Q", "input": "C", "output": "A"}, "Read C. Q"),
    ],
)
def test_a_context_reaches_the_question_once(row, question):
    assert read_chat(row, make_ledger(True)).messages[0]["content"] == question


@pytest.mark.parametrize("pattern", ["wiki.{}.raw", "{}/a.txt", "{}-00000.txt", "{}.py"])
def test_splits_are_found_by_a_word_or_a_folder(tmp_path, pattern):
    paths = [tmp_path / "data" / pattern.format(name) for name in ("train", "valid", "test")]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("some text")
    expected = (sorted(paths), []) if pattern.endswith(".py") else (paths[:1], paths[1:2])
    assert data_files(str(tmp_path / "data"), ["*"]) == expected


def test_a_short_text_loses_nothing_to_a_shift_and_a_copied_file_is_read_anew(tmp_path):
    old, new = tmp_path / "a.txt", tmp_path / "b.txt"
    for path, text in ((old, "x" * 17), (new, "abcdefghijklmnopq")):
        path.write_text(text)
        os.utime(path, (1, 1))
    load_corpus([old], Tokenizer.byte_level(), False)
    shutil.copy2(new, old)
    windows = Windows(load_corpus([old], Tokenizer.byte_level(), False), 0, 17, 8, False)
    targets = [token for n in range(2) for token in windows.parts(n, shift=5)[0][1:].tolist()]
    assert bytes(targets) == b"bcdefghijklmnopq"


def test_an_indented_answer_follows_the_very_prompt_that_serving_gives(tmp_path):
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    vocabulary = {each: n for n, each in enumerate([*sorted(byte_level.alphabet()), "ĊĠ"])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("Ċ", "Ġ")]))
    backend.pre_tokenizer = byte_level(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer.from_folder(Path(tmp_path))
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}:\n{% endfor %}"
    chat = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "   return"}]
    tokens, marks = tokenizer.encode_chat_marked(chat)
    assert tokens[: marks.index(True)] == tokenizer.encode_chat(chat[:1])
    assert tokenizer.decode(tokens[marks.index(True) :]) == "   return:\n"


def test_an_adapter_is_scaled_by_alpha_over_rank():
    model = lora.adapt(nn.Sequential(nn.Linear(4, 4, bias=False)), 4, 6, ["*"])
    for parameter in model.parameters():
        nn.init.ones_(parameter)
    assert model(engine.ones(4))[0].item() == 4 * (1 + 6 / 4 * 4)
    assert lora.merge(model)[0].weight[0, 0].item() == 1 + 6 / 4 * 4
