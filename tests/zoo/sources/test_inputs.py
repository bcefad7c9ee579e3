"""The inputs of `zoo predict` and `zoo embed` line up with the rows, lines and files given."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.zoo.encoders import samples
from tests.zoo.sources.tables import write
from zoo.cli.inputs import Reading, read_inputs
from zoo.cli.outputs import Destination
from zoo.data.sources import DataFile
from zoo.data.text.columns import Columns

GAPS = ["good film", None, "", "bad film", "   ", "123", "NA"]


def read(name, kind="texts", **settings):
    flags = {f"data.{key}": value for key, value in settings.items()}
    return read_inputs([str(name)], Reading.by_flags(kind, flags), Path())


def shown(inputs):
    return [None if each.fault else each.shown for each in inputs]


def as_csv(inputs):
    Destination("csv", Path("out.csv")).write(inputs, [], [{}] * len(inputs))
    return Path("out.csv").read_text()


def picture(path):
    Path(path).parent.mkdir(exist_ok=True)
    Image.new("RGB", (8, 8)).save(path, "PNG")
    return Path(path).read_bytes()


@pytest.mark.parametrize(
    ("table", "wanted"),
    [
        ('text\na\n""\n\nb\n   \n" "\nNA\n""\n', ["a", None, "b", None, "NA", None]),
        ("text\na\n\ntext\nb\n", ["a", "text", "b"]),
        ("id,text,x\n,,\n1,a,\n,,\n\n,\n2,b,\n", [None, "a", None, None, "b"]),
        ("id\ttext\n1\ta\n\t\n2\tb\n", ["a", None, "b"]),
        ('id, text\n1, "a\n\nb"\n \n"", ""\n', ["a\n\nb", None]),
    ],
)
def test_a_csv_has_the_rows_that_pandas_reads(table, wanted):
    Path("a.csv").write_text(table)
    assert shown(read("a.csv")) == wanted


def test_excels_last_rows_are_none_and_training_passes_over_the_empty_ones():
    Path("a.csv").write_text("Id;Text\n1;a\n;\nId;Text\n2;b\n;\n\n;\n")
    assert shown(inputs := read("a.csv")) == ["a", None, "Text", "b"]
    assert str(inputs[1].fault) == "a.csv, line 3: it has no text."
    assert shown(read("a.csv", template={"text": "Q: {Text}"}))[:2] == ["Q: a", None]
    trained = list(Columns(labelled=False).read(DataFile(Path("a.csv"))))
    assert trained == [(2, {"id": "1", "text": "a"}), (5, {"id": "2", "text": "b"})]


@pytest.mark.parametrize("kind", ["parquet", "arrow", "jsonl"])
def test_a_null_keeps_its_place(kind):
    table = write(f"a.{kind}", [{"text": each} for each in [*GAPS, None]])
    assert shown(read(table)) == ["good film", None, None, "bad film", None, "123", "NA", None]


def test_a_blank_line_keeps_its_place_where_vectors_name_no_input(zoo):
    samples.save("model", "distilbert", "none")
    first, last = zoo("embed", "model", "ann", "film", "--json").json["embeddings"]
    Path("a.txt").write_text("\nann\n \nfilm\n\n \n")
    outcome = zoo("embed", "model", "a.txt", "--out=a.npy")
    assert outcome.code == 1 and "a.txt, line 1: it is blank." in outcome.err
    np.testing.assert_array_equal(np.load("a.npy"), [[np.nan] * 16, first, [np.nan] * 16, last])
    outcome = zoo("embed", "model", "a.txt", "--json", "--out=a.csv")
    assert json.loads(outcome.out)["embeddings"] == [None, first, None, last]
    outcome = zoo("embed", "model", "a.txt", "--format=jsonl")
    assert (outcome.code, [json.loads(x)["line"] for x in outcome.out.splitlines()]) == (0, [2, 4])


def test_a_picture_needs_no_ending_and_other_files_are_named(caplog):
    picture("photos/a.png"), picture("photos/b"), picture("photos/c.bak")
    Path("photos/README").write_text("Photos.")
    assert shown(read("photos", "pictures")) == ["photos/a.png", "photos/b"]
    (said,) = caplog.messages
    assert "2 files" in said and "photos/README" in said and "photos/c.bak" in said


def test_a_table_of_pictures_keeps_its_own_columns_and_its_empty_rows():
    picture("flat/001.png"), picture("flat/002.png")
    Path("a.csv").write_text(table := "Id,Breed\n001,cat\n,\n002,dog\n")
    settings = {"template": {"image": "flat/{Id}.png"}, "columns": {"label": "Breed"}}
    inputs = read("a.csv", "pictures", **settings)
    assert shown(inputs) == ["flat/001.png", None, "flat/002.png"]
    assert as_csv(inputs) == table


def test_a_missing_picture_in_parquet_leaves_the_others_their_places():
    content = picture("a.png")
    rows = [{"Id": 1, "Scan": None}, {"Id": None, "Scan": None}, {"Id": 3, "Scan": content}]
    inputs = read(write("a.parquet", rows), "pictures", columns={"image": "Scan"})
    assert shown(inputs) == [None, None, "row 3"]
    assert Path(inputs[2].value).read_bytes() == content
    assert as_csv(inputs) == "Id,Scan\n1,\n,\n3,row 3\n"


def test_a_table_of_texts_keeps_the_spelling_of_its_columns():
    Path("a.csv").write_text(table := "Review Title,Body\nFine,a good film\n")
    assert as_csv(read("a.csv", columns={"text": "body"})) == table
