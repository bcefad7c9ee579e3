"""What a run says that it read, classifiers of pairs, and `zoo predict` on tables and pipes."""

import io
import json
from pathlib import Path

import pytest
import transformers

from tests.zoo.bert.conftest import FLAGS, reviews, squad

TEXTS = [text for text, _ in reviews(8)]  # Bad and good in turn.
TABLE = "id,review\n" + "".join(f'{n},"{text}"\n' for n, text in enumerate(TEXTS))
INPUTS = {
    "table.csv": TABLE,
    "rows.jsonl": "".join(json.dumps({"text": text, "label": 0}) + "\n" for text in TEXTS),
    "lines.txt": "\r\n\r\n".join(TEXTS),
}


@pytest.mark.parametrize("is_piped", [False, True])
@pytest.mark.parametrize("name", INPUTS)
def test_a_file_or_a_pipe_gives_its_texts(zoo, classifier, monkeypatch, name, is_piped):
    Path(name).write_bytes(content := INPUTS[name].encode())
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content)))
    found = zoo("predict", classifier[0], "-" if is_piped else name, "--json").json["predictions"]
    assert [each["input"] for each in found] == TEXTS
    assert [each["top"][0]["class"] for each in found] == ["bad", "good"] * 4


def test_a_row_with_no_text_keeps_its_place_and_a_missing_file_is_no_text(zoo, classifier):
    Path("table.csv").write_text(TABLE.replace("review\n", "words\n99,\n"), "utf-8")
    assert zoo("predict", classifier[0], "table.csv").refused("--column text=NAME")
    outcome = zoo("predict", classifier[0], "table.csv", "--set=data.text_column=words", "--json")
    first, *others = json.loads(outcome.out)["predictions"]
    assert (outcome.code, first["error"]) == (1, "table.csv, line 2: it has no text.")
    assert [each["line"] for each in others] == list(range(3, 11))
    assert zoo("predict", classifier[0], "tabel.csv").refused("does not exist")


def test_a_run_on_two_files_says_what_it_took(zoo, classifier):
    Path("more.csv").write_text("mood,sentence,label\n" + "calm,fine,good\n" * 20)
    facts = zoo("train", "bert", "--data", classifier[1], "--data", "more.csv", "--dry-run").out
    said = [" ".join(line.split()) for line in facts.splitlines()]
    expected = ["text column text, sentence", "label column label", "unused columns 'mood'"]
    for line in [*expected, "class names bad, good", "train examples 90"]:
        assert f"# {line}" in said
    assert "more.csv to train on, 10% of that to validate on" in facts


def test_a_classifier_keeps_its_head_and_its_order_of_labels(zoo, classifier):
    assert zoo("export", classifier[0], "--out", "model").code == 0
    table = json.loads(Path("model/config.json").read_text())
    table |= {"id2label": {"0": "POOR", "1": "FINE"}, "label2id": {"POOR": 0, "FINE": 1}}
    Path("model/config.json").write_text(json.dumps(table))
    rows = classifier[1].read_text().replace('"good"', '"fine"').replace('"bad"', '"poor"')
    Path("rows.jsonl").write_text(rows)
    flags = "--from", "model", "--data", "rows.jsonl", "--steps", 1, "--lr", 0, "--out", "run"
    results = zoo("train", "bert", *flags, *FLAGS, "--json").json
    assert results["accuracy"] == 1
    assert json.loads(Path("run/config.json").read_text())["id2label"] == table["id2label"]


def test_pairs_are_classified_as_in_transformers(zoo, tiny_bert):
    pairs = [("who is in rome", "ann ."), ("where is bob", "oslo ,")] * 4
    rows = "".join(f"{a}\t{b}\t{n % 2}\n" for n, (a, b) in enumerate(pairs))
    Path("pairs.tsv").write_text("question\tsentence\tlabel\n" + rows)
    flags = "--from", tiny_bert, "--data", "pairs.tsv", "--steps", 1, "--out", "run"
    assert zoo("train", "bert", *flags, *FLAGS).code == 0
    assert zoo("export", "run", "--out", "exported").code == 0
    theirs = transformers.pipeline("text-classification", "exported")
    expected = theirs([{"text": a, "text_pair": b} for a, b in pairs])
    found = zoo("predict", "run", "pairs.tsv", "--json").json["predictions"]
    assert [each["top"][0] for each in found] == [
        {"class": each["label"], "probability": pytest.approx(each["score"], abs=1e-5)}
        for each in expected
    ]
    assert zoo("predict", "run", "ann").refused("pairs", "question and sentence")


def test_questions_with_no_answer_are_learnt(zoo, tiny_bert):
    paragraphs = squad(30)["data"][0]["paragraphs"]
    for each in paragraphs:
        each["qas"][0] |= {"answers": [], "is_impossible": True}
    Path("squad.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    flags = "--from", tiny_bert, "--data=squad.json", "--steps=600", "--lr=0.01", "--out=run"
    assert zoo("train", "bert", *flags, *FLAGS, "--json").json["exact_match"] > 0.8
    passage = "--passage", "Ann is in Rome . . ."
    found = zoo("predict", "run", "Who?", "Where?", *passage, "--json").json["predictions"]
    assert [each["top"][0]["class"] for each in found] == ["(no answer)", "Rome"]


def test_two_classes_of_one_name_both_have_a_probability(zoo, classifier):
    assert zoo("export", classifier[0], "--out", "twins").code == 0
    settings = json.loads((path := Path("twins/config.json")).read_text())
    path.write_text(json.dumps(settings | {"id2label": {"0": "a", "1": "a"}}))
    (found,) = zoo("predict", "twins", TEXTS[0], "--json").json["predictions"]
    assert [each["class"] for each in found["top"]] == ["a (0)", "a (1)"]
