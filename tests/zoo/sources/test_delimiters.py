"""A table's delimiter is found whatever its columns are named."""

from pathlib import Path

import pytest

from zoo.data.images.tables import table_rows
from zoo.data.sources import DataFile, Sources
from zoo.data.text.columns import Columns
from zoo.data.text.detection import detect_kind, with_score_column


@pytest.mark.parametrize("title", ["", "Reviews of May\n"])
@pytest.mark.parametrize("delimiter", ",;\t|")
def test_named_columns_are_found_between_any_delimiter(delimiter, title):
    rows = "Body|Verdict\n" + '"good, fine"|pos\nbad|neg\n' * 4
    Path("a.csv").write_text(title + rows.replace("|", delimiter))
    files = Sources("a.csv", columns={"text": "Body", "label": "Verdict"}).find().train
    assert with_score_column(Columns(), files[0]) == Columns()
    assert detect_kind(files, Columns()) == "labelled_text"


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_an_ignored_column_is_no_label(delimiter):
    Path("a.csv").write_text("text|mood\ngood|calm\n".replace("|", delimiter))
    files = Sources("a.csv", ignore_columns=("mood",)).find().train
    assert detect_kind(files, Columns()) == "masked_text"


@pytest.mark.parametrize(
    ("table", "wanted"),
    [
        ("image;Price, EUR;label\na;1,5;b\n", {"image": "a", "price, eur": "1,5", "label": "b"}),
        ('image,"a;b;c"\na,b\n', {"image": "a", "a;b;c": "b"}),
    ],
)
def test_a_name_may_hold_another_delimiter(table, wanted):
    Path("a.csv").write_text(table)
    assert list(table_rows(DataFile(Path("a.csv")))) == [(2, wanted)]
