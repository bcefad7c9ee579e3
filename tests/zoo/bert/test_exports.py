"""An export reads its inputs as its run did."""

import json
from pathlib import Path

import pytest
import transformers

import zoo as library
from tests.zoo.bert.conftest import FLAGS, squad

PAIRS = [("who is in rome , who is in oslo", "ann . the film"), ("where is bob", "oslo ,")] * 4
TABLE = "text\treply\tlabel\n" + "".join(f"{a}\t{b}\t{n % 2}\n" for n, (a, b) in enumerate(PAIRS))


@pytest.fixture
def train(zoo, tiny_bert):
    Path("rows.tsv").write_text(TABLE)

    def run(*flags, out="run"):
        usual = "--from", tiny_bert, "--steps=1", "--lr=0.01", "--out", out, *FLAGS
        outcome = zoo("train", "bert", *usual, *flags)
        assert outcome.code == 0, outcome.err

    return run


def record(path):
    return json.loads(Path(path).read_text()).get("zoo_inputs")


def odds(zoo, model, *inputs):
    found = zoo("predict", model, *inputs, "--json").json["predictions"]
    return {(n, x["class"]): x["probability"] for n, row in enumerate(found) for x in row["top"]}


@pytest.mark.parametrize("is_adapter", [False, True])
def test_pairs_and_the_context(zoo, train, is_adapter):
    train("--data=rows.tsv", "--column=text_pair=reply", "--context=10", *["--lora=2"] * is_adapter)
    assert zoo("export", "run", "--out=out", *["--adapter"] * is_adapter).code == 0
    assert zoo("export", "out", "--out=again").code == 0
    library.save(library.load("run"), "saved", library.load_tokenizer("run"))
    Path("other.tsv").write_text(TABLE)
    wanted, scored = odds(zoo, "run", "rows.tsv"), ("--data=other.tsv", "--json")
    loss = zoo("eval", "run", *scored).json["val_loss"]
    for name in ("out", "again", "saved"):
        assert odds(zoo, name, "rows.tsv") == pytest.approx(wanted, abs=1e-5)
        assert zoo("eval", name, *scored).json["val_loss"] == pytest.approx(loss, abs=1e-5)
        assert zoo("predict", name, "ann").refused("takes pairs of texts")
        assert zoo("predict", name, "rows.tsv", "--column=text=text").refused("text_pair")
        card = Path(name, "README.md").read_text()
        assert "takes pairs of texts" in card and "at most `10` tokens" in card
    assert transformers.AutoConfig.from_pretrained("again").zoo_inputs == {
        "format": 1,
        "data.context": 10,
        "data.text_column": "text",
        "data.pair_column": "text_pair",
        "data.columns": {"text_pair": "reply"},
    }


def test_a_template(zoo, train):
    train("--data=rows.tsv", "--template={reply} ? {text}")
    assert zoo("export", "run", "--out=out").code == 0
    assert odds(zoo, "out", "rows.tsv") == pytest.approx(odds(zoo, "run", "rows.tsv"), abs=1e-5)


def test_that_a_question_may_have_no_answer(zoo, train):
    paragraphs = squad(10)["data"][0]["paragraphs"]
    for each in paragraphs:
        each["qas"][0] |= {"answers": [], "is_impossible": True}
    Path("squad.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    train("--data=squad.json")
    assert zoo("export", "run", "--out=out").code == 0
    asked = "Who?", "--passage=Ann"
    assert (0, "(no answer)") in (found := odds(zoo, "out", *asked))
    assert found == pytest.approx(odds(zoo, "run", *asked), abs=1e-5)


def test_a_later_run_has_its_own_record(zoo, train):
    train("--data=rows.tsv", "--column=text_pair=reply")
    assert zoo("export", "run", "--out=pairs").code == 0
    train("--data=rows.tsv", "--column=text=reply", "--from=pairs", "--lora=2", out="later")
    assert zoo("export", "later", "--adapter", "--out=out").code == 0
    assert record("out/model_config.json") == {"format": 1, "data.context": 16}
    assert record("later/config.json") is None
    assert odds(zoo, "out", "ann") == pytest.approx(odds(zoo, "later", "ann"), abs=1e-5)


def test_a_record_may_be_absent_newer_or_wrong(zoo, classifier):
    assert zoo("export", classifier[0], "--out=out").code == 0
    wanted, table = odds(zoo, "out", "fine"), json.loads(Path("out/config.json").read_text())
    del table["zoo_inputs"]
    for harmless in ({}, {"zoo_inputs": {"format": 1, "task.name": "own.py:Task"}}):
        Path("out/config.json").write_text(json.dumps(table | harmless))
        assert odds(zoo, "out", "fine") == wanted
    for given, words in [
        ({"format": 2}, "Upgrade zoo"),
        ({"format": 1, "data.context": "long"}, "data.context"),
        (["pairs"], "JSON object"),
    ]:
        Path("out/config.json").write_text(json.dumps(table | {"zoo_inputs": given}))
        assert zoo("predict", "out", "fine").refused("zoo_inputs", words)
