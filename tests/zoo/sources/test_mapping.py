"""Columns, templates and weights."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import zoo as library
from tests.zoo.sources.tables import FORMATS, fields, write
from tests.zoo.text import texts
from zoo import ZooError
from zoo.data.sources import Sources
from zoo.data.text.columns import Columns
from zoo.data.text.corpus import load_corpus
from zoo.data.text.labelled import lacks_labels, read_labelled
from zoo.data.text.splits import load_splits
from zoo.data.text.tagged import holds_tags, read_tagged


@pytest.mark.parametrize("kind", FORMATS)
def test_fields_are_made_of_columns(kind):
    row = {"The Q": "Why?", "n": 3, "pair": {"en": "a", "de": ["b", "c"]}, "score": "9", "id": "x"}
    settings = {
        "columns": {"prompt": "the q", "Other": "pair.de[-1]"},
        "template": {"completion": r'{{"n": {n}}}\n{pair.en}\\n'},
        "ignore_columns": ("Score",),
    }
    made = {"prompt": "Why?", "other": "c", "completion": '{"n": 3}\na\\n', "id": "x"}
    assert fields(write(f"a.{kind}", [row]), ["prompt"], **settings) == [made]


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"template": "{{ q }}"}, "names no column"),
        ({"template": "{q"}, "malformed"),
        ({"template": "{q:>9999999999}"}, "no plain name"),
        ({"template": "{q.__class__}"}, "line 1: it has no q.__class__"),
        ({"columns": {"q": "prompt"}}, "no column 'prompt'.*FIELD=COLUMN"),
        ({"columns": {"text": "q"}, "template": "{q}"}, "both a column and a template"),
        ({"columns": {"text": ("q", "q")}}, "2 values for 1 sources"),
        ({"weights": (1.0, 2.0)}, "2 weights for 1 sources"),
        ({"weights": (0.0,)}, "above 0"),
        ({"subset": "en"}, "no subsets"),
        ({"split": "train"}, "no column named split"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(settings, phrase):
    with pytest.raises(ZooError, match=phrase):
        fields(write("a.jsonl", [{"q": "a"}]), **settings)


def mapped(rows, **columns):
    return Sources(path=str(write("a.jsonl", rows)), columns=columns).find().train


@pytest.mark.parametrize("stored", [Columns(), Columns("premise", "gold", "hypothesis")])
def test_named_columns_settle_each_doubt_and_replace_those_of_a_run(stored):
    rows = [{"title": "a", "content": "b", "review": "c", "labels": "x", "topic": "y"}]
    files = mapped(rows, text="title", text_pair="content", label="topic")
    found = read_labelled(files, stored)
    assert (found.shown(0), found.classes) == ("a | b", ("y",))
    assert not lacks_labels(files[0], stored)


@pytest.mark.parametrize("names", [("text", "label"), ("tokens", "tags")])
def test_the_columns_of_words_and_tags_can_be_named(names):
    rows = [{"pieces": ["a", "b"], "pos_tags": ["N", "V"], "ner_tags": ["O", "B-X"]}]
    files = mapped(rows, **dict(zip(names, ("pieces", "ner_tags"), strict=True)))
    found = read_tagged(files, "", "", (), "auto")
    assert holds_tags(files[0], "", "")
    assert (list(found.words), found.classes) == ([["a", "b"]], ("B-X", "O"))


def test_what_the_user_names_comes_before_the_usual_fields(train):
    chat = [{"role": "user", "content": "no"}, {"role": "assistant", "content": "no"}]
    file = write("a.parquet", [{"q": "Why?", "a": "So.", "messages": chat, "text": "no"}] * 4)
    facts = train(
        "--data", file, "--dry-run", "--column", "prompt=q", "--template", "completion={a}!"
    ).json
    assert ("Why?" in facts["example"], "So.!" in facts["example"]) == (True, True)
    assert facts["unused_fields"] == "'messages', 'text'"
    facts = train("--data", file, "--dry-run", "--template", r"Q: {q}\nA: {a}").json
    assert facts["example"].startswith("Q⟦: Why?\nA: So.")


def test_a_refused_field_can_be_ignored_by_name(train):
    flags = "--data", write("a.csv", [row | {"score": 1} for row in texts.SUMS]), "--dry-run"
    assert train(*flags).refused("'score'", "--set data.ignore_columns=score")
    assert train(*flags, "--set", "data.ignore_columns=score").json["train_examples"] == 40


def test_each_source_has_its_own_columns_and_validation_takes_those_that_fit(caplog):
    paths = tuple(
        str(write(f"{name}.csv", [{name: name, "id": "1"}])) for name in ("a", "b", "text")
    )
    columns = {"text": ("a", "b", "")}
    assert [row["text"] for row in fields(paths, ["text"], columns=columns)] == ["a", "b", "text"]
    held = Sources("a.csv", paths[::-1], columns=columns).held_out()
    assert [file.mapping.read for file in held] == [[], ["b"], ["a"]]
    assert "text.csv lacks what --column" in caplog.text


def test_a_chat_template_is_given_and_kept(train):
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<|endoftext|>{% endfor %}"
    template += "{% if add_generation_prompt %}<assistant>{% endif %}"
    flags = "--data", write("a.jsonl", texts.SUMS), "--chat-template"
    assert train(*flags, texts.write(Path("mine.jinja"), template), "--out", "run").code == 0
    Path("mine.jinja").unlink()
    assert library.load_tokenizer("run").chat_template == template
    assert train("--resume", "--out", "run", "--steps", 4).code == 0
    assert "<assistant>⟦=" in train(*flags, "run", "--dry-run").json["example"]


def test_weights_are_shares_and_nothing_is_left_out():
    paths = tuple(str(write(f"{name}.jsonl", [{"text": name}])) for name in "ab")
    sources = np.repeat([0, 1], [90, 4])
    times = Counter(Sources(paths, weights=(2, 1)).find().mixed(sources).tolist())
    assert [times[n] for n in range(90)] == [1] * 90
    assert sorted(times[n] for n in range(90, 94)) == [11, 11, 11, 12]
    with pytest.raises(ZooError, match="Raise the weight"):
        Sources(paths, weights=(1e-9, 1)).find().mixed(sources)


def test_mixed_chats_and_text_are_held_out_before_they_are_repeated():
    chats = [{"prompt": f"{n:02}" * 10, "completion": "=" * 15} for n in range(20)]
    paths = str(write("a.parquet", chats)), str(texts.write(Path("b.txt"), "x" * 64 * 100))
    tokenizer = library.Tokenizer.byte_level()

    def load(files):
        return load_corpus(files, tokenizer, special=True)

    def parts(split):
        every = (split.sequences.parts(n) for n in range(len(split.sequences)))
        return Counter(tuple(part.tolist()) for own in every for part in own if part.min() < 0)

    train, held = load_splits(Sources(paths, weights=(1, 1)).find(), load, 64, True, 0.1, (0, 0))
    assert (train.examples, len(train.sequences)) == (180, 180)
    assert list(parts(train).values()) == [5] * 18
    assert len(parts(held)) == 2
    assert parts(held).keys().isdisjoint(parts(train))
    with pytest.raises(ZooError, match=r"holds chats, and b\.txt plain text"):
        load(Sources(paths).find().train)


def test_a_mixed_run_says_so_and_resumes_bit_for_bit(train):
    files = write("a.csv", [{"text": "one " * 99}] * 9), texts.write(Path("b.txt"), texts.TEXT)
    flags = "--data", files[0], "--data", files[1], "--weights", "3,1", "--checkpoint-every", 1
    assert "Mixing a.csv 75.0%" in train(*flags, "--out", "run").err
    whole = Path("run/model.safetensors").read_bytes()
    for name in ("model.safetensors", "checkpoints/step-00000003.safetensors"):
        Path("run", name).unlink()
    assert "Resuming at step 2" in train("--resume", "--out", "run").err
    assert Path("run/model.safetensors").read_bytes() == whole
    assert train("--resume", "--out", "run", "--weights", "1,1").refused("data.weights")


@pytest.mark.parametrize("kind", FORMATS)
def test_a_classifiers_named_columns_leave_no_doubt(kind, caplog):
    rows = [{"title": "a", "body": f"b{n}", "sentiment": "x", "stars": n} for n in range(2)]
    columns = {"text": "body", "label": "stars"}
    files = Sources(str(write(f"a.{kind}", rows)), columns=columns).find().train
    table = read_labelled(files, Columns())
    assert (list(table.texts), table.classes) == (["b0", "b1"], ("0", "1"))
    assert table.taken["unused_columns"] == "'title', 'sentiment'"
    assert "text from 'body'; label from 'stars'" in caplog.text
