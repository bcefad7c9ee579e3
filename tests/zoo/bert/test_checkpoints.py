"""A published BERT keeps its heads and its settings, in training and in an export."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import engine
import zoo as library
from tests.zoo.bert.conftest import FLAGS
from tests.zoo.language.references import edit_json
from zoo.models.labels import class_numbers

NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


@pytest.fixture
def published(tiny_bert, tmp_path):
    """A classifier whose labels are not in sorted order."""
    torch.manual_seed(0)
    labels = {0: "positive", 1: "neutral", 2: "negative"}
    model = transformers.BertForSequenceClassification.from_pretrained(
        tiny_bert, id2label=labels, label2id={v: k for k, v in labels.items()}, **NO_DROPOUT
    )
    model.save_pretrained(folder := tmp_path / "published")
    (folder / "vocab.txt").write_bytes((tiny_bert / "vocab.txt").read_bytes())
    return folder


@pytest.mark.parametrize(
    ("found", "known", "numbers"),
    [
        ("a b c", "c a", [1, None, 0]),
        ("bad good", "GOOD BAD", [1, 0]),
        ("US us", "us them", [None, 0]),
        ("0 1", "yes no", [0, 1]),
        ("0 1", "1 0", [1, 0]),
        ("1 2", "yes no maybe", [None, None]),
    ],
)
def test_labels_find_their_classes(found, known, numbers):
    assert class_numbers(found.split(), known.split()) == numbers


@pytest.mark.parametrize(
    "labels", ["negative neutral positive", "negative positive", "angry negative positive"]
)
def test_each_known_label_keeps_its_row_of_the_head(zoo, published, labels):
    rows = "".join(f"the film is fine,{label}\n" for label in labels.split() * 8)
    Path("rows.csv").write_text(f"text,label\n{rows}")
    flags = "--data=rows.csv", "--steps=1", "--lr=1e-9", "--out=run", *FLAGS
    assert zoo("train", "bert", "--from", published, *flags).code == 0
    assert zoo("export", "run", "--out", "out").code == 0
    before, after = map(
        transformers.BertForSequenceClassification.from_pretrained, (published, "out")
    )
    assert {after.config.id2label[n]: n for n in after.config.id2label} == after.config.label2id
    for label in set(labels.split()) - {"angry"}:
        old, new = (each.classifier.weight[each.config.label2id[label]] for each in (before, after))
        torch.testing.assert_close(new, old, rtol=0, atol=1e-6)


@pytest.mark.parametrize("key", [*NO_DROPOUT, "classifier_dropout"])
def test_each_dropout_rate_disturbs_as_much_as_in_transformers(published, key, rng):
    edit_json(published / "config.json", **{key: 0.2})
    rows = rng.integers(5, 20, (2048, 8))
    reference = transformers.BertForSequenceClassification.from_pretrained(published)
    engine.manual_seed(0)
    with torch.no_grad(), engine.no_grad():
        calm = reference(torch.tensor(rows)).logits.numpy()
        theirs = reference.train()(torch.tensor(rows)).logits.numpy()
        ours = library.load(published).train()(engine.tensor(rows)).numpy()
    assert np.std(ours - calm) == pytest.approx(np.std(theirs - calm), rel=0.08)


def test_an_export_has_every_head_and_setting(zoo, tiny_bert):
    assert zoo("export", tiny_bert, "--out", "out").code == 0
    before, after = (json.loads(Path(p, "config.json").read_text()) for p in (tiny_bert, "out"))
    assert before.items() <= after.items()
    stored, written = (load_file(Path(p, "model.safetensors")) for p in (tiny_bert, "out"))
    kept = {name: each for name, each in stored.items() if ".decoder." not in name}
    torch.testing.assert_close(written, kept, rtol=0, atol=0)


def test_transformers_refuses_a_run_folder(classifier):
    with pytest.raises(OSError, match="use-zoo-export"):
        transformers.AutoModelForSequenceClassification.from_pretrained(classifier[0])
