"""Which columns of a table become an embedder's anchor, positive and negatives."""

import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from zoo.base.errors import ZooError
from zoo.data.sources import DataFile, Row
from zoo.data.text.matches import NEEDS, NEGATIVE, MatchReader, read_texts


def table(header, row, name="rows.csv"):
    Path(name).write_text("\n".join([header, *(row.replace("#", str(n)) for n in range(9))]))
    return DataFile(Path(name))


def texts(row):
    names = [*NEEDS, *filter(NEGATIVE.fullmatch, row.fields)]
    return "".join(row.fields[name][0] for name in names)


@pytest.mark.parametrize(
    ("header", "row", "wanted"),
    [
        ("question,answer", "a #,p #", "ap"),
        ("Query;Passage", "a #;p", "ap"),
        (",sentence1,sentence2,sentence3", "#,a #,p #,n #", "apn"),
        ("qid,query,passage,passage_id,source", "#,a #,p #,d#,web", "ap"),
        ("Export,\n,\nquestion,answer", "a #,p #", "ap"),
        ("source,target", "a #,p #", "ap"),
        ("Answer,Question", "p #,a #", "ap"),
        ("context,query", "p #,a #", "ap"),
        ("passage,title", "p #,a #", "ap"),
        ("wrong,answer,question", "n #,p #,a #", "apn"),
        ("question,best_answer,answer", "a #,p #,n #", "apn"),
        ("question,right,wrong_answer", "a #,p #,n #", "apn"),
        ("positive,query", "p #,a #", "ap"),
        ("query,neg,pos", "a #,n #,p #", "apn"),
        ("query,document,negative_1,hard_neg", "a #,p #,n #,m #", "apnm"),
        ("Pairs,Bob\nanchor,positive,remark", "a #,p #,r #", "ap"),
    ],
)
def test_columns_are_taken_by_their_names_or_in_order(header, row, wanted):
    assert [texts(each) for each in MatchReader().rows([table(header, row)])] == [wanted] * 9


@pytest.mark.parametrize(
    ("header", "row", "phrase"),
    [
        ("sentence1,sentence2,score", "a #,p #,0.#", "'score' seems to grade"),
        ("sentence1,sentence2,gold", "a #,p #,0.#", "'gold' seems to hold"),
        ("question,answer,ticket", "a #,p #,T-#", "'ticket' seems to hold"),
        ("question,answer,area", "a #,p #,billing", "'area' seems to hold"),
        ("row,question,answer", "#,a #,p #", "'row' seems to hold"),
        ("context,question,answer", "c #,a #,p #", "with 'context'"),
        ("one,two,three,four", "a #,b #,c #,d #", "not two or three"),
        ("id,text", "#,a #", "not two or three"),
        ("who is it,it is me", "a #,p #", "needs a header"),
    ],
)
def test_an_order_that_may_mislead_is_refused(header, row, phrase):
    with pytest.raises(ZooError, match=f"{phrase}.*--column"):
        list(MatchReader().rows([table(header, row)]))


@pytest.mark.parametrize(
    ("index", "wanted"), [(["English"], "ef"), ([{"kind": "range"}], "fe"), (None, "fe")]
)
def test_the_index_of_pandas_comes_first(index, wanted):
    note = {"pandas": json.dumps({"index_columns": index})}
    stored = pyarrow.table({"French": ["f"], "English": ["e"]}, metadata=note)
    pyarrow.parquet.write_table(stored, "a.parquet")
    assert list(map(texts, MatchReader().rows([DataFile(Path("a.parquet"))]))) == [wanted]


def test_a_later_file_keeps_the_parts_of_its_columns():
    files = [table("query,passage", "a,p"), table("passage,query", "p,a", "held.csv")]
    assert set(map(texts, MatchReader().rows(files))) == {"ap"}


@pytest.mark.parametrize("cell", [["a", "", "b", None], "['a', 'b']", '["a", "b"]'])
def test_a_cell_may_list_negatives(cell):
    assert read_texts(Row(DataFile(Path("a.csv")), 1, {"neg": cell}), "neg") == ["a", "b"]


@pytest.mark.parametrize(("name", "cell"), [("a.csv", "[1] A note"), ("a.jsonl", '["a", "b"]')])
def test_a_text_in_brackets_stays_whole(name, cell):
    assert read_texts(Row(DataFile(Path(name)), 1, {"neg": cell}), "neg") == [cell]
