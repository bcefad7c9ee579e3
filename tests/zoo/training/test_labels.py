"""Several labels, amounts and tags, as people save them."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from zoo import ZooError
from zoo.data.sources import DataFile
from zoo.data.text.columns import Columns
from zoo.data.text.detection import label_kind
from zoo.data.text.labelled import read_labelled, read_multilabel, read_scored
from zoo.data.text.tagged import read_tagged


def saved(content, name="a.csv"):
    if not isinstance(content, str):
        content, name = "".join(json.dumps(row) + "\n" for row in content), "a.jsonl"
    Path(name).write_text(content, "utf-8")
    return DataFile(Path(name))


def labelled(*labels):
    return [{"text": "t", "label": label} for label in labels]


@pytest.mark.parametrize(
    ("content", "ticked"),
    [
        (labelled(["a"], ["b", "a"], [], ["b"]), ()),
        (labelled([0], [1, 0], [], [1]), ()),
        (labelled([1, 0], [1.0, 1.0], [0, 0], [0, 1]), ()),
        ("text,label\nt,a\nt,b|a\nt,\nt,b\n", ()),
        ('text,label\nt,a\nt,"b, a"\nt,\nt,b\n', ()),
        ("text,labels\nt,['a']\nt,\"['b', 'a']\"\nt,[]\nt,['b']\n", ()),
        ("text,labels\nt,[0]\nt,[1 0]\nt,[]\nt,[1]\n", ()),
        ("text,A,b\nt,1,0\nt,TRUE,1.0\nt,0,no\nt,0,1\n", ("A", "b")),
    ],
)
def test_several_labels_read_alike(content, ticked):
    file = saved(content)
    assert label_kind(file, Columns(label="".join(ticked[:1])), ticked) == "multilabel_text"
    found = read_multilabel([file], Columns(), ticked, (), "auto")
    assert found.labels.tolist() == [[1, 0], [1, 1], [0, 0], [0, 1]]
    assert found.numbered_as(found.classes[::-1]).labels[0].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (labelled(1, 2.0, 5, 5), "labelled_text"),
        (labelled(1, 2.5, 5), "scored_text"),
        (labelled(*range(100, 130)), "scored_text"),
        (labelled([0.5, 1], [2, 1]), "scored_text"),
        (labelled(0.5, 1.5, "oops"), "scored_text"),
        ("text,score\nt,1\nt,2\n", "scored_text"),
        ("text,score,label\nt,0.3,a\nt,0.1,b\n", "labelled_text"),
        (labelled("Home, garden", "Toys"), "labelled_text"),
        ([{"tokens": ["a"], "tags": [0]}], "tagged_text"),
    ],
)
def test_the_labels_tell_the_task(content, kind):
    assert label_kind(saved(content), Columns()) == kind


def test_amounts():
    file = saved("text;label\nt;\N{MINUS SIGN}1,5\nt;2e3\nt; 4 \n")
    assert read_scored([file], Columns(), ()).labels.tolist() == [[-1.5], [2000], [4]]
    found = read_scored([saved("text,joy,Fear\nt,0.5,1\n")], Columns(), ("joy", "Fear"))
    assert (found.classes, found.labels.tolist()) == (("joy", "Fear"), [[0.5, 1]])


@pytest.mark.parametrize(
    ("labels", "phrase"),
    [
        ((1, None), "it has no label"),
        ((1, "high"), "a plain number"),
        ((1, "1,000"), "a plain number"),
        ((1, 1e30), "a plain number"),
        (([1, 2], [1]), "1 numbers, and not 2"),
    ],
)
def test_a_bad_amount_is_refused_with_its_line(labels, phrase):
    with pytest.raises(ZooError, match=f"a.jsonl, line 2: .*{phrase}"):
        read_scored([saved(labelled(*labels))], Columns(), ())


WORDS, TAGS = [["Ann's", "café", ","], ["Go"]], [["B-PER", "O", "O"], ["O"]]


def tag_file(form):
    rows = [{"tokens": words, "ner_tags": tags} for words, tags in zip(WORDS, TAGS, strict=True)]
    if form == "json":
        return saved(rows)
    if form == "conll":
        lines = (
            "".join(f"{w} X {t}\r\n" for w, t in zip(*row.values(), strict=True)) for row in rows
        )
        return saved("-DOCSTART- -X- O\n\n" + "\n\n# id = 2\n".join(lines), "train.txt")
    if form == "parquet":
        kind = {"_type": "List", "feature": {"_type": "ClassLabel", "names": ["B-PER", "O"]}}
        note = {"huggingface": json.dumps({"info": {"features": {"ner_tags": kind}}})}
        table = pa.table({"tokens": WORDS, "ner_tags": [[0, 1, 1], [1]]}, metadata=note)
        pq.write_table(table, "a.parquet")
        return DataFile(Path("a.parquet"))
    spell = {"python": str, "numpy": lambda items: str(np.array(items))}[form]
    cells = ([spell(each).replace('"', '""') for each in row.values()] for row in rows)
    return saved("tokens,ner_tags\n" + "".join(f'"{a}","{b}"\n' for a, b in cells))


@pytest.mark.parametrize("form", ["json", "conll", "parquet", "python", "numpy"])
def test_tags_read_alike(form):
    file = tag_file(form)
    assert label_kind(file, Columns()) == "tagged_text"
    found = read_tagged([file], "", "", (), "auto")
    assert list(found.words) == WORDS
    assert [[found.classes[n] for n in found.tags(row)] for row in range(2)] == TAGS


@pytest.mark.parametrize(
    ("row", "phrase"),
    [
        ({"tokens": ["a", "b"], "tags": ["O"]}, "line 1: it has 2 tokens, but 1 tags"),
        ({"tokens": ["a"], "tags": [None]}, "line 1: it has no tag"),
        ({"tokens": ["a"], "pos_tags": [1], "ner_tags": [1]}, "--column label=NAME"),
        ({"tokens": [], "tags": []}, "no sentences"),
    ],
)
def test_bad_tags_are_refused(row, phrase):
    with pytest.raises(ZooError, match=phrase):
        read_tagged([saved([row])], "", "", (), "auto")


def test_a_tables_texts_are_not_held_in_memory():
    file = saved("text,label\n" + f"{'word ' * 2000},a\n{'more ' * 2000},b\n" * 500)
    tracemalloc.start()
    found = read_labelled([file], Columns())
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < file.path.stat().st_size / 10
    assert found.take(np.array([999])).texts[0] == ("more " * 2000).strip()
