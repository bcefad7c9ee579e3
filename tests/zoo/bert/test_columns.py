"""Which columns are the texts and the labels, which labels are one class, and pairs of texts."""

import itertools
from pathlib import Path

import pytest
import tokenizers

from zoo import ZooError
from zoo.data.text.columns import Columns
from zoo.data.text.labelled import read_labelled
from zoo.data.text.padding import marked_row, pad_rows
from zoo.tokenizer.pairs import PairTokenizer

PROSE = "it rained all day long"


def read(*lines, columns=None, case="auto"):
    Path("a.csv").write_text("\n".join(lines), "utf-8")
    return read_labelled([Path("a.csv")], columns or Columns(), case=case)


def classes(labels, case="auto"):
    return read("text,label", *(f'a,"{label}"' for label in labels.split()), case=case).classes


@pytest.mark.parametrize(
    ("header", "row", "taken"),
    [
        ("id,date,review,sentiment,url", "1,2020,a,x,b", ("review", "sentiment")),
        ("text,label,category", "a,x,y", ("text", "label", "'category'")),
        ("text,user_location,target", f"a,{PROSE},x", ("text", "target", "'user_location'")),
        ("text,comment,topic,intent", "a,,,x", ("text", "intent")),
        ("index,question,sentence,label", "0,a,b,x", ("question", "sentence", "label")),
        ("hypothesis,premise,label", "b,a,x", ("premise", "hypothesis", "label")),
    ],
)
def test_the_columns_are_found_and_said(header, row, taken):
    found = read(header, row)
    assert tuple(found.taken.values()) == taken
    assert (list(found.texts), found.classes) == (["a"], ("x",))
    assert list(found.seconds) == (["b"] if "pair_column" in found.taken else [])


@pytest.mark.parametrize(
    ("header", "row", "phrase"),
    [
        ("text,category,sentiment", "a,x,y", "'category', 'sentiment'.*--column label="),
        ("text,topic,stars", "a,x,5", "'topic', 'stars'"),
        ("title,content,label", "a,b,x", "'content', 'title'.*--column text="),
        ("text,remark,label", f"a,{PROSE},x", "'text', 'remark'"),
        ("text,label,weight", "a,x,0.5", "line 2: its field 'weight'"),
        ("text,label,split", "a,x,train\nb,y,test", "line 3: its field 'split'"),
        ("text,label", "a,1\nb,3.8", "line 3: the label 3.8 is a decimal.*regression"),
        ("text,label", "\n".join(f"a,{n * 7}" for n in range(30)), "seldom repeat.*regression"),
        ("text,label", "a,x\nb,y\nc,x|y", "line 4: .* several classes"),
        ("text,label", "a,0\nb,1\nc,2\n" * 9 + "d,-1", "line 29: .* no label"),
        ("text,label", "a,0\nb,0 2", "line 3: .* several classes"),
        ("text,label", "\n".join(f"a,${n}.50" for n in range(30)), "seldom repeat.*regression"),
        ("text,label", "a,good\nb,bad\nc,-1", "line 4: .* no label"),
        ("text;label", "a;1\nb;3,8", "the label 3,8 is a decimal"),
        ("text,label", "a,\"['x', 'y']\"", "not a list"),
    ],
)
def test_what_is_unclear_or_not_honoured_is_refused_by_name(header, row, phrase):
    with pytest.raises(ZooError, match=phrase):
        read(header, row)


def test_named_columns_settle_it():
    lines = "title,content,category,sentiment", "a,b,x,y"
    found = read(*lines, columns=Columns("Title", "sentiment", "content"))
    assert (list(found.texts), list(found.seconds), found.classes) == (["a"], ["b"], ("y",))
    assert found.taken["unused_columns"] == "'category'"


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ("good Good good bad bad", ("bad", "good")),
        ("Yes Yes yes yes No No no no", ("No", "Yes")),
        ("Y y N n", ("N", "Y")),
        ("1 1.0 1,000", ("1", "1,000")),
    ],
)
def test_slips_of_spelling_are_one_class(labels, expected):
    assert classes(labels) == expected


@pytest.mark.parametrize("labels", ["M m k", "Mb MB kB", "Polish polish Polish polish dust"])
def test_case_that_may_matter_is_asked_about(labels):
    with pytest.raises(ZooError, match="differ only in case"):
        classes(labels)
    assert set(classes(labels, "distinct")) == set(labels.split())
    assert len(classes(labels, "merged")) == 2


def test_a_pair_is_marked_and_cut_as_the_tokenizers_library_does():
    ours = PairTokenizer.byte_level()
    theirs = tokenizers.Tokenizer.from_str(ours.definition)
    for context, first, second in itertools.product((11, 12), range(1, 12), range(1, 12)):
        theirs.enable_truncation(context)
        expected = theirs.encode("a" * first, "b" * second)
        sides = [list(b"a" * first), list(b"b" * second)]
        row, is_cut = marked_row(sides, ours.opening, ours.separator, context)
        segments = pad_rows([row], 1, context)["segments"][0, : len(row.tokens)]
        assert (row.tokens.tolist(), segments.tolist()) == (expected.ids, expected.type_ids)
        assert is_cut == (first + second + 3 > context)


def test_marks_that_a_text_has_are_not_doubled():
    assert marked_row([[1, 7, 2, 8, 2]], 1, 2, 16)[0].tokens.tolist() == [1, 7, 2, 8, 2]


@pytest.mark.parametrize("hidden", ["id,text\n1,a", "text,label\na,-1\nb,-1", "text,label\na,"])
def test_a_contests_test_rows_have_no_labels_to_validate_on(zoo, hidden):
    Path("set").mkdir()
    Path("set/train.csv").write_text("text,label\n" + "a,0\nb,1\n" * 10)
    Path("set/test.csv").write_text(hidden)
    Path("set/unsupervised.csv").write_text(hidden)
    outcome = zoo("train", "bert", "--data=set", "--dry-run", "--json")
    assert (outcome.json["train_examples"], outcome.json["test_examples"]) == (18, 2)
    assert "Not using unsupervised.csv, test.csv" in outcome.err


@pytest.mark.parametrize("folders", [("pos", "neg"), ("train/sport", "train/tech")])
def test_texts_sorted_into_classes_are_not_pretrained_on_unasked(zoo, folders):
    for folder in folders:
        Path("set", folder).mkdir(parents=True)
        Path("set", folder, "1.txt").write_text(PROSE * 50)
    command = "train", "bert", "--data=set", "--dry-run"
    assert zoo(*command).refused("may be the classes", "task.name=masked_text")
    assert zoo(*command, "--set=task.name=masked_text").code == 0


@pytest.mark.parametrize("line", ["{text};{label}", "{label}\t{text}", "__label__{label} {text}"])
def test_labelled_lines_with_no_header_are_not_pretrained_on_unasked(zoo, line):
    lines = [line.format(text=PROSE, label=label) for label in ("joy", "fear") * 9]
    Path("a.txt").write_text("\n".join(lines))
    assert zoo("train", "bert", "--data=a.txt", "--dry-run").refused("such as fear, joy")


@pytest.mark.parametrize("recipe", ["bert", "gpt2"])
def test_validation_data_within_the_training_folder_is_not_trained_on(zoo, recipe):
    Path("set").mkdir()
    for name in ("a", "b"):
        Path(f"set/{name}.txt").write_text(PROSE * 50)
    flags = "--data=set", "--set=data.validation_path=set/b.txt", "--dry-run", "--json"
    assert zoo("train", recipe, *flags).json["splits"] == "a.txt to train on, b.txt to validate on"
