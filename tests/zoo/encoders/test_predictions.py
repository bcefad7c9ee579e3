"""`zoo predict` with every head, from tables and folders into tables."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
import transformers

from tests.zoo.encoders import samples
from tests.zoo.images import samples as images
from tests.zoo.images.conftest import write_photos
from zoo.data.text.words import word_places

TEXTS = ["ann film", "rome, film."]


def read_table(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    samples.save(folder := tmp_path_factory.mktemp("classifier"), "distilbert", "classes")
    return folder


def test_several_labels_have_a_probability_each(zoo):
    samples.save("model", "distilbert", "multilabel")
    expected = transformers.pipeline("text-classification", "model", top_k=None)(TEXTS)
    found = zoo("predict", "model", *TEXTS, "--json").json["predictions"]
    table = read_table(zoo("predict", "model", *TEXTS, "--format=csv").out)
    for ours, row, theirs in zip(found, table, expected, strict=True):
        assert ours["labels"] == [each["label"] for each in theirs if each["score"] > 0.5]
        assert json.loads(row["prediction"]) == ours["labels"]
        for each in theirs:
            assert float(row[f"probability_{each['label']}"]) == pytest.approx(each["score"], 1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["distilbert", "roberta"])
def test_pairs_get_transformers_scores(zoo, family):
    reference = samples.save("model", family, "scores")
    Path("pairs.csv").write_text('query,passage\nann,"rome, film"\nfilm,ann\n')
    encoded = samples.tokenizer(family)(["ann", "film"], ["rome, film", "ann"], padding=True)
    with torch.no_grad():
        expected = reference(**encoded.convert_to_tensors("pt")).logits[:, 0].tolist()
    assert zoo("predict", "model", "pairs.csv", "--out=scores.jsonl").out == ""
    found = list(map(json.loads, Path("scores.jsonl").read_text().splitlines()))
    assert [each["score"] for each in found] == pytest.approx(expected, abs=1e-4)
    assert found[1]["row"] == {"query": "film", "passage": "ann"}
    assert zoo("predict", "model", "pairs.csv", "--out=scores.jsonl").refused("already exists")


def entities_of(found):
    return [[(x["class"], x["start"], x["end"]) for x in each["entities"]] for each in found]


def pipelines_entities(name, texts):
    found = transformers.pipeline("ner", name, aggregation_strategy="first")(texts)
    return [[(x["entity_group"], x["start"], x["end"]) for x in each] for each in found]


def test_entities_are_those_of_transformers_pipeline(zoo):
    samples.save("model", "distilbert", "tags")
    texts = ["anna, in romeo films.", "we saw  a film?"]
    found = zoo("predict", "model", *texts, "--json").json["predictions"]
    assert entities_of(found) == pipelines_entities("model", texts)
    assert any(entities_of(found))
    Path("rows.jsonl").write_text(json.dumps({"tokens": ["u.s.", "film"] * 4}))
    (long,) = zoo("predict", "model", "rows.jsonl", "--set=data.context=8", "--json").json[
        "predictions"
    ]
    assert [each["text"] for each in long["words"]] == ["u.s.", "film"] * 4


@pytest.mark.parametrize(
    ("text", "spans", "firsts", "words"),
    [
        ("Ann's cat", [(0, 2), (2, 3), (3, 4), (4, 5), (5, 9)], [0, 2, 3, 4], "Ann ' s cat"),
        ("a Zoë", [(0, 1), (1, 2), (2, 4), (4, 5), (4, 5)], [0, 1], "a Zoë"),
        ("東京", [(0, 1), (0, 1), (1, 2)], [0, 2], "東 京"),
    ],
)
def test_words_are_found_among_the_tokens(text, spans, firsts, words):
    found, places = word_places(text, (), spans)
    assert (found.tolist(), [text[a:b] for a, b in places]) == (firsts, words.split())


def test_a_table_keeps_its_columns_and_its_text_stays_text(zoo, classifier):
    texts = ["=1+1", "@film", "-film", "ann\r=cmd()", "+ rome"]
    rows = [{"Id": -n, "body": text, "Prediction": "old"} for n, text in enumerate([*texts, ""])]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "rows.parquet")
    outcome = zoo("predict", classifier, "rows.parquet", "--top=2", "--out=out.csv")
    assert "1 of 6 inputs have no result: rows.parquet, row 6" in outcome.err
    *table, last = read_table(Path("out.csv").read_bytes().decode())
    assert [row["body"] for row in table] == ["'=1+1", "'@film", "'-film", texts[3], "'+ rome"]
    assert [row["Id"] for row in table] == ["0", "-1", "-2", "-3", "-4"]
    assert list(last)[2:5] == ["Prediction", "new_prediction", "new_probability"]
    assert (last["new_prediction_2"], last["new_error"][-15:]) == ("", "it has no text.")


def test_a_folder_has_a_text_in_each_file(zoo, classifier):
    Path("notes/more").mkdir(parents=True)
    Path("notes/a.txt").write_text("ann\nfilm\n")
    Path("notes/more/b.csv").write_text('words\n"rome, film."\n')
    found = zoo("predict", classifier, "notes/", "--column=text=words", "--json").json[
        "predictions"
    ]
    alone = zoo("predict", classifier, *TEXTS, "--json").json["predictions"]
    assert [each["input"] for each in found] == [str(Path("notes/a.txt")), TEXTS[1]]
    assert [each["top"] for each in found] == [each["top"] for each in alone]


@pytest.mark.exhaustive
def test_pictures_come_from_a_folder_a_list_or_parquet(zoo):
    images.save("model", "vit")
    paths = sorted(write_photos(Path("photos"), 1).rglob("*.jpg"))
    Path("list.csv").write_text("".join(f"{each}\n" for each in ["image", *paths]))
    rows = [{"image": {"bytes": each.read_bytes(), "path": each.name}} for each in paths]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "rows.parquet")
    found = [
        [
            row["probability"]
            for row in read_table(zoo("predict", "model", each, "--format=csv").out)
        ]
        for each in ("photos", "list.csv", "rows.parquet")
    ]
    assert found[0] == found[1] == found[2]
    assert len(set(found[0])) == 3
    rows[1]["image"]["path"] = None
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "rows.parquet")
    table = read_table(zoo("predict", "model", "rows.parquet", "--format=csv").out)
    assert [row["image"] for row in table] == [paths[0].name, "row 2", paths[2].name]


@pytest.mark.exhaustive
def test_robertas_masked_word_is_transformers(zoo):
    samples.save("model", "roberta", "tokens")
    best = transformers.pipeline("fill-mask", "model")("an<mask>.")[0]
    (found,) = zoo("predict", "model", "an[MASK].", "--json").json["predictions"]
    assert found["top"][0]["probability"] >= best["score"] - 1e-4


def test_published_heads_predict_as_transformers_pipelines(with_hub, zoo):
    texts = ["Angela Merkel met Zoë O'Neil of Hugging Face in New York City."]
    found = zoo("predict", "dslim/bert-base-NER", *texts, "--json").json["predictions"]
    assert entities_of(found) == pipelines_entities("dslim/bert-base-NER", texts)
    name, text = "FacebookAI/roberta-base", "Paris is the <mask> of France."
    best = transformers.pipeline("fill-mask", name)(text)[0]
    ours = zoo("predict", name, text, "--json").json["predictions"][0]["top"][0]
    assert ours["class"] == best["token_str"].strip()
    assert np.isclose(ours["probability"], best["score"], atol=1e-3)
