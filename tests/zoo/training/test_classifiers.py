"""`zoo train classify`, against transformers' losses and scikit-learn's scores."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from scipy import stats
from sklearn import metrics as sklearn
from sklearn.utils.class_weight import compute_class_weight

import zoo as library
from tests.zoo.encoders import samples as encoders
from tests.zoo.images import samples as images
from tests.zoo.images.conftest import write_photos
from tests.zoo.samples import metrics
from zoo.tasks.scores import entities

WORDS = ["ann", "rome", "film"]
FLAGS = "--batch-size=8", "--set=eval.batch_size=8", "--device=cpu", "--out=run", "--json"
STILL = "--lr=0", "--steps=1", "--set=model.dropout=0"  # The run's model is the first step's.


def sentences(count):
    random = np.random.default_rng(0)
    return [list(map(str, random.choice(WORDS, 3))) for _ in range(count)]


def write(name, rows):
    with open(name, "w", newline="", encoding="utf-8") as file:
        if name.endswith(".jsonl"):
            file.writelines(json.dumps(row) + "\n" for row in rows)
        else:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(rows)
    return name


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    encoders.save(folder := tmp_path_factory.mktemp("distilbert"), "distilbert", "tokens")
    return folder


@pytest.fixture
def classify(zoo, encoder):
    return lambda data, *flags: zoo(
        "train", "classify", "--from", encoder, "--data", data, *FLAGS, *flags
    )


def exported(zoo, head, texts, **options):
    """transformers' model of the run, and its inputs."""
    assert zoo("export", "run", "--out=export").code == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained("export")
    return encoders.load("export", head), tokenizer(
        texts, padding=True, return_tensors="pt", **options
    )


def assert_per_class(results, labels, guesses, names):
    report = sklearn.classification_report(
        labels, guesses, target_names=names, output_dict=True, zero_division=0
    )
    for name, scores in results["per_class"].items():
        assert list(scores.values()) == pytest.approx(list(report[name].values()))
    assert results["f1"] == pytest.approx(report["macro avg"]["f1-score"])


def test_class_weights_and_the_scores_of_each_class(zoo, classify):
    texts = [" ".join(words) for words in sentences(8)]
    labels = [0, 0, 0, 0, 0, 1, 1, 2]
    data = write(
        "a.csv", [{"text": text, "label": "abc"[n]} for text, n in zip(texts, labels, strict=True)]
    )
    results = classify(data, "--validation", data, "--class-weights=balanced", *STILL).json
    model, inputs = exported(zoo, "classes", texts)
    logits, targets = model(**inputs).logits, torch.tensor(labels)
    weights = torch.tensor(compute_class_weight("balanced", classes=np.arange(3), y=labels)).float()
    weighted = torch.nn.functional.cross_entropy(logits, targets, weights)
    assert results["train_loss"] == pytest.approx(weighted.item(), 1e-5)
    assert results["val_loss"] == pytest.approx(model(**inputs, labels=targets).loss.item(), 1e-5)
    assert_per_class(results, labels, logits.argmax(1), [*"abc"])
    for flag in ("--class-weights=1,4,1", "--set=loss.class_weights.b=4"):
        assert classify(data, flag, "--dry-run", "--out=x").json["class_weights"] == {
            "a": 1,
            "b": 4,
            "c": 1,
        }
    assert classify(data, "--class-weights=1,4", "--out=x").refused("each of ['a', 'b', 'c']")
    assert classify(data, "--set=loss.class_weights.d=4", "--out=x").refused(
        "'d', which is no class"
    )


def test_several_labels(zoo, classify):
    rows = [
        {"text": " ".join(words), "labels": sorted(set(words) - {"film"})} for words in sentences(8)
    ]
    data, weights = write("a.jsonl", rows), torch.tensor([2.0, 3.0])
    results = classify(data, "--validation", data, "--class-weights=2,3", *STILL).json
    model, inputs = exported(zoo, "multilabel", [row["text"] for row in rows])
    assert model.config.id2label == {0: "ann", 1: "rome"}
    labels = torch.tensor([[name in row["labels"] for name in WORDS[:2]] for row in rows]).float()
    outputs = model(**inputs, labels=labels)
    weighted = torch.nn.BCEWithLogitsLoss(pos_weight=weights)(outputs.logits, labels)
    assert results["train_loss"] == pytest.approx(weighted.item(), 1e-5)
    assert results["val_loss"] == pytest.approx(outputs.loss.item(), 1e-5)
    guesses = outputs.logits > 0
    assert_per_class(results, labels, guesses, WORDS[:2])
    assert results["micro_f1"] == pytest.approx(sklearn.f1_score(labels, guesses, average="micro"))
    assert results["accuracy"] == sklearn.accuracy_score(labels, guesses)
    published = zoo("eval", "export", "--data", data, "--batch-size=8", "--json").json
    assert published["val_loss"] == pytest.approx(results["val_loss"])


@pytest.mark.exhaustive
def test_regression_on_pairs_starts_at_the_labels_scale(zoo, classify):
    pairs = [(words[0], words[1]) for words in sentences(8)]
    scores = [1000.5, 1200, 900, 1200, 1500, 700.25, 1000, 1100]
    rows = [
        {"sentence1": a, "sentence2": b, "score": n}
        for (a, b), n in zip(pairs, scores, strict=True)
    ]
    data = write("a.csv", rows)
    results = classify(data, "--validation", data, *STILL).json
    model, inputs = exported(zoo, "scores", pairs)
    outputs = model(**inputs, labels=torch.tensor(scores))
    guesses = outputs.logits.detach()[:, 0]
    assert results["train_loss"] == pytest.approx(outputs.loss.item(), 1e-4) == results["mse"]
    assert results["mse"] < 1.5 * np.var(scores)
    assert results["mae"] == pytest.approx(sklearn.mean_absolute_error(scores, guesses), 1e-4)
    assert results["pearson"] == pytest.approx(stats.pearsonr(scores, guesses)[0], abs=0.01)
    assert results["spearman"] == pytest.approx(stats.spearmanr(scores, guesses)[0], abs=1e-6)


def tagged(count):
    tags = {"ann": "B-PER", "rome": "B-LOC", "film": "O"}
    return [
        {"tokens": [*words, "annex"], "ner_tags": [*(tags[word] for word in words), "I-PER"]}
        for words in sentences(count)
    ]


def test_a_words_tag_is_on_its_first_token(zoo, classify):
    data = write("a.jsonl", rows := tagged(8))
    results = classify(data, "--validation", data, *STILL).json
    model, inputs = exported(zoo, "tags", [row["tokens"] for row in rows], is_split_into_words=True)
    labels = torch.full(inputs["input_ids"].shape, -100)
    for number, row in enumerate(rows):
        for word, tag in enumerate(row["ner_tags"]):
            labels[number, inputs.word_to_tokens(number, word).start] = model.config.label2id[tag]
    outputs = model(**inputs, labels=labels)
    assert results["train_loss"] == pytest.approx(outputs.loss.item(), 1e-5) == results["val_loss"]
    right = outputs.logits.argmax(2) == labels
    assert results["accuracy"] == pytest.approx(right[labels >= 0].float().mean().item())


@pytest.mark.exhaustive
def test_tags_are_learnt_also_in_sentences_beyond_the_context(zoo, classify):
    rows = tagged(60)
    rows.append({key: [each for row in rows[:9] for each in row[key]] for key in rows[0]})
    data = write("a.jsonl", rows)
    results = classify(data, "--validation", data, "--context=16", "--lr=0.02", "--epochs=6").json
    assert results["f1"] > 0.95
    places = sum(row["ner_tags"].count("B-LOC") for row in rows)
    assert results["per_class"]["LOC"]["support"] == places


@pytest.mark.parametrize(
    ("tags", "expected"),  # As CoNLL's script and seqeval read them.
    [
        ("B-A I-A O B-B", {("A", 0, 2), ("B", 3, 4)}),
        ("I-A I-A B-A I-B", {("A", 0, 2), ("A", 2, 3), ("B", 3, 4)}),
        ("O I-A O", {("A", 1, 2)}),
        ("B-A E-A I-A S-A S-A", {("A", 0, 2), ("A", 2, 3), ("A", 3, 4), ("A", 4, 5)}),
    ],
)
def test_entities(tags, expected):
    assert entities(tags.split()) == expected


@pytest.mark.exhaustive
def test_a_frozen_backbone_and_its_statistics_stay_as_they_were(zoo):
    images.save(Path("resnet"), "resnet18d")
    photos = write_photos(Path("photos"), 4)
    flags = "--freeze-backbone", "--class-weights=balanced", "--set=data.workers=1", "--epochs=2"
    results = zoo("train", "classify", "--from=resnet", "--data", photos, *FLAGS, *flags).json
    before, after = (library.load(each).state_dict() for each in ("resnet", "run"))
    assert {name for name in after if not after[name].equal(before[name])} == {
        "fc.weight",
        "fc.bias",
    }
    assert set(results["per_class"]) == {"blue", "green <b>", "red"}
    assert len([each for each in metrics(Path("run")) if "f1" in each]) > 1


def test_what_classify_and_sft_cannot_take_is_refused(zoo, encoder, classify):
    data = write("a.csv", [{"text": "ann", "label": n % 2} for n in range(8)])
    assert zoo("train", "classify", "--data", data).refused("pass --from")
    assert zoo("train", "sft", "--data", data).refused("pass --from")
    assert zoo("train", "sft", "--data", data, "--from", encoder).refused("trains language models")
    assert classify(data, "--freeze-backbone", "--lora=2").refused("without --lora")
    assert classify(data, "--lora=2", "--quantize=nf4").refused("for language models")
    assert classify(data, "--set=data.flip=true").refused("not for labelled_text")
    assert classify(data, "--set=data.name=questions").refused("Set task.name to questions")
