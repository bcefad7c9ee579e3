"""Parquet and Arrow, beside JSON lines and CSV."""

import datetime
import decimal
import sys
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.zoo.sources.tables import FORMATS, fields, write
from tests.zoo.text import texts
from zoo import ZooError
from zoo.data.sources import DataFile, Sources
from zoo.data.text.columns import Columns
from zoo.data.text.labelled import read_labelled, read_multilabel, read_scored
from zoo.data.text.questions import read_questions

ALPACA = [dict(zip(("instruction", "input", "output"), row, strict=True)) for row in texts.ROWS] * 9


def test_the_same_rows_give_the_same_weights(train):
    for kind in FORMATS:
        assert train("--data", write(f"rows.{kind}", ALPACA), "--out", kind).code == 0
    assert len({Path(kind, "model.safetensors").read_bytes() for kind in FORMATS}) == 1
    assert (
        train(
            "--data",
            write("other.arrow", [row | {"output": "No."} for row in ALPACA]),
            "--out",
            "other",
        ).code
        == 0
    )
    assert len({Path(run, "model.safetensors").read_bytes() for run in ("csv", "other")}) == 2


@pytest.mark.parametrize(
    ("labels", "read"),
    [
        ([3, 10], read_labelled),
        ([True, False], read_labelled),
        ([["a", "b"], []], partial(read_multilabel, ticked=(), classes=(), case="auto")),
        ([0.1, 2.0], partial(read_scored, several_columns=())),
    ],
)
def test_the_same_labels_are_read_from_every_format(labels, read):
    rows = [{"text": f"{n},\r\n07", "label": labels[n % 2]} for n in range(8)]
    assert len({read([write(f"a.{kind}", rows)], Columns()).digest for kind in FORMATS}) == 1


@pytest.mark.parametrize("kind", FORMATS[2:])
def test_objects_do_not_gain_each_others_keys(kind):
    def calling(**arguments):
        call = {"function": {"name": "look", "arguments": arguments}}
        return {"messages": [{"role": "user", "content": "?"}, {"tool_calls": [call]}]}

    rows = [calling(city="Oslo"), calling(day=3)] * 200
    assert fields(write(f"a.{kind}", rows)) == rows


@pytest.mark.parametrize("kind", FORMATS[1:])
def test_questions_are_read_from_any_table(kind):
    row = {
        "question": "?",
        "context": "a red door",
        "answers": {"text": ["red"], "answer_start": [2]},
    }
    (question,) = read_questions([write(f"a.{kind}", [row])])
    assert (question.answers, question.start) == (("red",), 2)


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_every_type_is_what_json_would_hold(kind):
    columns = {
        "Text": (pa.array(["a"], pa.large_string()), "a"),
        "category": (pa.array(["b"]).dictionary_encode(), "b"),
        "nan": (pa.array([float("nan")]), None),
        "price": (pa.array([decimal.Decimal("1.50")]), 1.5),
        "day": (pa.array([datetime.date(2026, 1, 31)]), "2026-01-31"),
        "time": (pa.array([1], pa.timestamp("ns", "Mars/Base")), "1970-01-01 00:00:00"),
        "map": (pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8())), {"k": 1}),
        "json": (pa.array(['{"a": [1]}'], pa.json_()), {"a": [1]}),
    }
    table = pa.table({name: array for name, (array, _) in columns.items()})
    assert fields(write(f"a.{kind}", table)) == [{k.lower(): v for k, (_, v) in columns.items()}]


def test_numbered_classes_have_their_names():
    file = write("a.parquet", [{"label": n} for n in (1, 0, -1)], classes=["neg", "pos"])
    assert [row["label"] for row in fields(file)] == ["pos", "neg", -1]
    assert DataFile(file).classes("label") == ("neg", "pos")


def test_folders_named_for_a_column_give_it():
    rows = [{"text": "a", "label": "x/y"}, {"text": "b", "label": "z"}]
    pq.write_to_dataset(pa.Table.from_pylist(rows), "set.parquet", partition_cols=["label"])
    Path("set.parquet/_SUCCESS").touch()
    assert fields("set.parquet", ["text", "label"]) == rows


@pytest.mark.parametrize("kind", FORMATS[2:])
def test_a_damaged_file_is_named_and_never_read_in_part(kind):
    whole = write(f"set/b.{kind}", [{"text": f"row {n}"} for n in range(700)]).read_bytes()
    write(f"set/a.{kind}", [{"text": "sound"}])
    ends = {0, 3, 99, len(whole) // 2, len(whole) - 8}
    for content in (*(whole[:end] for end in ends), b"<html>Not found", bytes(len(whole))):
        Path(f"set/b.{kind}").write_bytes(content)
        with pytest.raises(ZooError, match=f"set/b.{kind} is truncated or damaged"):
            fields("set")


def test_faults_inside_a_file_are_found():
    whole = write("a.parquet", [{"text": "some words"}]).read_bytes()
    Path("a.parquet").write_bytes(whole.replace(b"some", b"same", 1))
    with pytest.raises(ZooError, match=r"a\.parquet is truncated or damaged.*checksum"):
        fields("a.parquet")
    whole = write("a.arrow", [{"texts": ["abc"] * 77}] * 2).read_bytes()
    for offset in (77, 3 * 77):  # Of the second list, and of a text.
        wrong = whole.replace(offset.to_bytes(4, "little"), b"\xff\xff\xff\x7f", 1)
        Path("a.arrow").write_bytes(wrong)
        with pytest.raises(ZooError, match=r"a\.arrow is truncated or damaged"):
            fields("a.arrow")


@pytest.mark.parametrize("kind", FORMATS)
def test_a_missing_column_is_named(train, kind):
    file = write(f"a.{kind}", [{"prompt": "a", "reply": "b"}])
    assert train("--data", file).refused(file.name, "reply", "completion", "--column")
    flags = "--column", "completion=replies"
    assert train("--data", file, *flags).refused(file.name, "no column 'replies'", "mean reply?")


def test_a_bad_row_has_its_number(train):
    file = write("a.parquet", [{"id": n, "text": None if n == 9 else "a"} for n in range(12)])
    assert train("--data", file).refused("a.parquet, row 10: text must be text")


def test_without_pyarrow_the_message_gives_the_command(train, monkeypatch):
    write("a.parquet", ALPACA)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert train("--data", "a.parquet").refused("a.parquet is Parquet", "`pip install pyarrow`")


@pytest.mark.exhaustive
def test_what_the_datasets_library_saves_is_read_as_it_reads_it():
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(
        text=datasets.Value("string"), tags=datasets.List(datasets.ClassLabel(names=["O", "PER"]))
    )
    rows = datasets.Dataset.from_dict({"text": list("abcd"), "tags": [[1, 0]] * 4}, features)
    datasets.DatasetDict(train=rows, test=rows.take(2)).save_to_disk("set", num_shards={"train": 2})
    datasets.load_from_disk("set").map(lambda row: {"text": "changed"})  # It leaves a cache there.
    rows.to_parquet("a.parquet")
    for path in ("set", "set/train", "a.parquet"):
        assert fields(path) == [{"text": text, "tags": ["PER", "O"]} for text in "abcd"]
    assert [file.path.parent.name for file in Sources("set").held_out()] == ["test"]
