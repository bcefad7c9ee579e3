"""Windows of text and packs of chats: what is trained on, and what each token may see."""

from pathlib import Path

import numpy as np
import pytest

from tests.zoo.text.texts import CHATS, END, SUMS, examples, json_lines, read, write
from zoo.data.text.sequences import IGNORED, make_batch
from zoo.data.text.splits import hold_out, whole
from zoo.tokenizer import Tokenizer


def chats(rows, tokenizer=None):
    return read(write(Path("chats.jsonl"), json_lines(rows)), tokenizer)


def batch_of(split, context, shift=0):
    count = len(split.sequences)
    return make_batch(split.sequences, range(count), (count, context), shift)


def trained(batch):
    return batch["targets"][batch["targets"] != IGNORED].tolist()


@pytest.mark.parametrize("length", [2, 8, 9, 10, 30])
def test_each_token_but_the_first_is_a_target_once(length):
    text = bytes(range(65, 65 + length))
    split = whole(read(write(Path("a.txt"), text.decode())), 8, separate=True)
    batch = batch_of(split, 8)
    assert trained(batch) == list(text[1:])
    assert "segments" not in batch
    for each in (batch, batch_of(split, 8, shift=5)):
        real = each["targets"] != IGNORED
        assert real[:, 0].all()
        assert (each["tokens"][real] + 1 == each["targets"][real]).all()


def test_a_document_does_not_see_or_predict_another():
    corpus = read(write(Path("a.jsonl"), json_lines({"text": text} for text in ("ab", "cde"))))
    batch = batch_of(whole(corpus, 6, separate=True), 6)
    assert batch["tokens"][0, :4].tolist() == list(b"abcd")
    assert batch["targets"].tolist() == [[ord("b"), END, *b"de", IGNORED, IGNORED]]
    assert batch["positions"][0, :4].tolist() == [0, 1, 0, 1]
    assert batch["segments"].tolist() == [[1, 1, 2, 2, 0, 0]]


def test_the_loss_is_on_the_assistants_turns_in_the_tokens_of_serving():
    chat = [{"role": "system", "content": "Be brief."}, *CHATS[0], *CHATS[2]]
    batch = batch_of(whole(chats([{"messages": chat}]), 200, True), 200)
    assert trained(batch) == [*'Le "Dôme"'.encode(), END, *b"007", END]
    for turn in (2, 4):
        prompt = Tokenizer.byte_level().encode_chat(chat[:turn], add_generation_prompt=True)
        assert batch["tokens"][0, : len(prompt)].tolist() == prompt
        assert batch["targets"][0, len(prompt) - 2 : len(prompt)].tolist() == [
            IGNORED,
            chat[turn]["content"].encode()[0],
        ]


def test_the_end_token_is_trained_when_it_is_also_the_padding_token():
    named = dict.fromkeys(("eos_token", "pad_token"), "<|endoftext|>")
    tokenizer = Tokenizer(Tokenizer.byte_level().definition, named)
    batch = batch_of(whole(chats(SUMS[:1], tokenizer), 64, True), 64)
    assert trained(batch) == [*b"=0", END]


def test_packing_keeps_every_chat_whole_and_once_and_wastes_little(rng):
    rows = [{"prompt": str(n), "completion": "x" * rng.integers(1, 90)} for n in range(200)]
    corpus = chats(rows)
    packs = whole(corpus, 128, True).sequences
    packed = [[part.tolist() for part in packs.parts(index)] for index in range(len(packs))]
    assert sorted(chat for pack in packed for chat in pack) == sorted(examples(corpus))
    sizes = [sum(len(chat) - 1 for chat in pack) for pack in packed]
    assert max(sizes) <= 128
    assert np.mean(sizes) > 0.85 * 128


def test_chats_that_are_cut_or_left_without_an_answer_are_counted():
    rows = [("a", "b"), ("a", "long " * 20), ("long " * 20, "b"), ("a", " ")]
    split = whole(chats({"prompt": a, "completion": b} for a, b in rows), 64, True)
    assert (split.examples, split.counts["truncated"], split.counts["without_answer"]) == (2, 1, 2)
    assert len(trained(batch_of(split, 64))) == split.counts["answer_tokens"]


def test_what_is_held_out_is_not_trained_on():
    parts = [
        {tuple(chat) for index in range(len(s.sequences)) for chat in s.sequences.parts(index)}
        for s in hold_out(chats(SUMS), 96, True, 0.1, (0, 0))
    ]
    assert (len(parts[0]), len(parts[1]), len(parts[0] | parts[1])) == (38, 4, 42)
    text = read(write(Path("a.txt"), "a" * 90 + "b" * 10))
    train, validation = hold_out(text, 8, True, 0.1, (0, 0))
    assert set(trained(batch_of(train, 8, shift=7))) == {ord("a")}
    assert trained(batch_of(validation, 8)) == [ord("b")] * 9
