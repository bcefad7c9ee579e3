"""Tables of texts and labels as spreadsheets and scripts save them, and SQuAD's files."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest

from tests.zoo.bert.conftest import squad
from zoo import ZooError
from zoo.data.sources import Sources
from zoo.data.text.columns import Columns
from zoo.data.text.detection import detect_kind
from zoo.data.text.labelled import read_labelled
from zoo.data.text.masking import masked_batch
from zoo.data.text.padding import padded_length, training_batches
from zoo.data.text.questions import Question, read_questions
from zoo.data.text.sequences import IGNORED, Windows
from zoo.data.text.spans import make_windows, score_answer
from zoo.data.text.token_cache import Corpus
from zoo.tokenizer.pairs import PairTokenizer

ROWS = [('"Fine," she said; café', 10), ("two\nlines\tand a tab", 2), ("1984", 10)]


def table(rows=ROWS, header=("text", "label"), **manner):
    csv.writer(text := io.StringIO(), **manner).writerows([header, *rows])
    return text.getvalue()


def read(name, content, *arguments):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    assert detect_kind(Sources(name).find().train, Columns()) not in ("masked_text", "questions")
    return read_labelled([Path(name)], *(arguments or [Columns()]))


SAVED = {
    "excel-utf8.csv": table().encode("utf-8-sig"),
    "excel-windows.csv": table().encode("cp1252"),
    "excel-german.csv": "sep=;\r\n" + table([(t, f"{n},0") for t, n in ROWS], delimiter=";"),
    "excel-unicode.txt": table(delimiter="\t").encode("utf-16"),
    "old-mac.csv": table(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "title-and-empty-cells.csv": "Reviews,,\n,,\n"
    + table([(*row, "") for row in ROWS], (" Text", "LABEL ", ""))
    + ",,\n,,\n",
    "pandas.csv": table(
        [(i, n * 1.0, t) for i, (t, n) in enumerate(ROWS)], ("", "label", "sentence")
    ),
    "quoted.tsv": table(delimiter="\t"),
    "rows.jsonl": "\n\n".join(json.dumps({"Text": t, "label": n}) for t, n in ROWS),
    "array.json": json.dumps([{"text": t, "label": str(n)} for t, n in ROWS], indent=1),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_reads_like_the_clean_one(name):
    found = read(name, SAVED[name])
    assert (list(found.texts), found.classes) == ([text for text, _ in ROWS], ("2", "10"))
    assert found.labels.tolist() == [1, 0, 1]


def test_quotes_in_an_unquoted_tsv_are_text():
    found = read("glue.tsv", 'text\tlabel\n"open\tYes\nshut"\tno\n"a" b\t yes\n"""c"""\tNO\n')
    assert list(found.texts) == ['"open', 'shut"', '"a" b', '"c"']
    assert (found.classes, found.labels.tolist()) == (("no", "Yes"), [1, 0, 1, 0])


def test_rows_of_units_and_totals_are_not_silently_classes(caplog):
    found = read("a.csv", "text,label\n,(stars)\na,1\nb,１\nTotal,2\n")
    assert (list(found.texts), found.labels.tolist()) == (["a", "b", "Total"], [0, 0, 1])
    assert "no text: 1, from line 2" in caplog.text
    assert "line 5: no other row has the label '2'" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "phrase"),
    [
        ("a.csv", "text,label\ngood,1\nbad,\n", "line 3: it has no label"),
        ("a.csv", "text,label\ngood,1\nbad,#DIV/0!\n", "line 3: it has no label"),
        ("a.csv", "text,label\ngood, really,1\n", "line 2: it has 3 cells"),
        ("a.csv", "text,stars\ngood,5\n", "--column label="),
        ("a.csv", "text,label\n", "no rows"),
        ("a.jsonl", '{"text": "a", "label": [1, 2]}', "line 1: its label must be text"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "b"}', "line 2: it needs"),
    ],
)
def test_a_faulty_row_is_named(name, content, phrase):
    with pytest.raises(ZooError, match=phrase):
        read(name, content)


def test_other_columns_and_a_models_own_classes():
    columns, content = Columns("Words", "stars"), "words,stars\na,pos\nb,0\n"
    assert read("a.csv", content, columns, ["NEG", "POS"]).labels.tolist() == [1, 0]
    with pytest.raises(ZooError, match="line 3: its label '0' is not among"):
        read("a.csv", content, columns, ["1", "pos"])


def test_the_data_tells_the_task():
    flat = {
        "context": "Ann is in",
        "question": "Who?",
        "answers": {"text": ["Ann"], "answer_start": [2]},
    }
    files = {
        "book.txt": ("A text, and a label.\n", "masked_text"),
        "documents.jsonl": ('{"text": "A book."}', "masked_text"),
        "squad.json": (json.dumps(squad(1), indent=2), "questions"),
        "flat.jsonl": (json.dumps(flat), "questions"),
    }
    for name, (content, kind) in files.items():
        Path(name).write_text(content, "utf-16")
        assert detect_kind(Sources(name).find().train, Columns()) == kind
    assert list(read_questions([Path("flat.jsonl")])) == [
        Question("Who?", "Ann is in", ("Ann",), 0)
    ]
    Path("flat.jsonl").write_text(json.dumps(flat | {"context": "Bob is in"}))
    with pytest.raises(ZooError, match="line 1: its answer 'Ann' is not in its context"):
        read_questions([Path("flat.jsonl")])


def test_windows_cover_a_long_passage_and_point_at_the_answer(tiny_bert):
    passage = "the film . " * 6 + "Bobs is in Oslo" + " ." * 9
    question = Question("Who?", passage, ("Bobs is",), passage.index("Bobs"))
    windows = make_windows([question], PairTokenizer.from_folder(tiny_bert), 16)
    assert max(len(each.row.tokens) for each in windows) == 16
    assert (windows[0].spans[0, 0], windows[-1].spans[-1, 1]) == (0, len(passage))
    spans = [w.spans[np.subtract(w.answer, w.row.second)] for w in windows if w.answer != (0, 0)]
    assert {passage[first[0] : last[1]] for first, last in spans} == {"Bobs is"}
    assert windows[0].answer == (0, 0)


@pytest.mark.parametrize(("context", "rules", "kept"), [(384, 2, 100), (384, 1, 64), (103, 2, 50)])
def test_a_question_is_whole_or_its_cut_is_counted(monkeypatch, context, rules, kept):
    monkeypatch.setattr("zoo.data.text.spans.log.warning", (said := []).append)
    (window,) = make_windows([Question("?" * 100, "a")], PairTokenizer.byte_level(), context, rules)
    assert window.row.second == kept + 2
    assert [f"cut to {kept} tokens" in each for each in said] == [True] * (kept < 100)


@pytest.mark.parametrize(
    ("guess", "exact", "precision", "recall"),
    [("The cat's hat!", True, 1, 1), ("a hat hat, old", False, 2 / 3, 1), ("dog", False, 0, 0)],
)
def test_scores_are_squads(guess, exact, precision, recall):
    f1 = precision and 2 * precision * recall / (precision + recall)
    assert score_answer(guess, ["cats hat", "an old hat"]) == (exact, pytest.approx(f1))


def test_masking_follows_the_paper(rng):
    tokenizer, text = PairTokenizer.byte_level(), rng.integers(0, 256, 509 * 64 + 1)
    windows = Windows(Corpus(text, np.array([0, len(text)]), False, ""), 0, len(text), 509, False)
    batch = masked_batch(windows, range(64), (65, 512), tokenizer, [0])
    shown, targets = np.take_along_axis(batch["tokens"], batch["chosen"], 1)[:64], batch["targets"]
    assert targets.shape == (65, 76) and (targets[64] == IGNORED).all()
    assert targets[0].tolist() == text[batch["chosen"][0] - 1].tolist()
    shares = [np.mean(shown == tokenizer.mask), np.mean(shown == targets[:64])]
    assert shares == pytest.approx([0.8, 0.1], abs=0.02)


def test_batches_hold_every_row_and_little_padding(rng):
    lengths = rng.integers(3, 129, 1000)
    batches = training_batches(lengths, 8, 2, 0, 0)
    assert (batches.shape, len(np.unique(batches))) == ((126, 8), 1000)
    padded = sum(8 * padded_length(int(lengths[batch].max()), 128) for batch in batches)
    assert padded < 1.25 * lengths.sum()
