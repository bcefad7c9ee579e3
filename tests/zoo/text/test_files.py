"""Which of a folder's files are trained on, validated on, passed over or refused."""

from pathlib import Path

import pytest

from zoo import ZooError
from zoo.data.sources import Sources
from zoo.data.text.fields import Ledger
from zoo.data.text.rows import RowError, json_rows

CONTENTS = {
    ".db": b"SQLite format 3\0",
    ".parquet": b"PAR1\x15\x04",
    ".pdf": b"%PDF-1.7",
    ".jsonl": b'{"text": "a"}',
}


def write(names):
    for path in (Path("set", name) for name in names.split()):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(CONTENTS.get(path.suffix, b"Some words."))


def found(paths="set", patterns=("*",)):
    found = Sources(paths, files=patterns).find()
    sides = found.train, found.validation
    return tuple(" ".join(f.path.relative_to("set").as_posix() for f in side) for side in sides)


@pytest.mark.parametrize(
    ("train", "validation", "unused"),
    [
        ("book.txt", "", "README.md LICENSE"),
        ("index.md guide/README.md", "", "README.md"),
        ("data/train-00.jsonl", "data/eval-00.jsonl", "README.md dataset_infos.json"),
        ("training_set/a.txt", "TestSet/a.txt", ""),
        ("en/train/0.jsonl", "en/validation/0.jsonl", "en/test/0.jsonl"),
        ("chats.jsonl", "test.jsonl", ""),
        ("blood_test.jsonl chats.jsonl", "", ""),
        ("test.jsonl", "", ""),
        ("license-texts.jsonl readme_corpus.jsonl", "", "README.zh-CN.md LICENSE-MIT"),
        ("train.jsonl", "", "train.parquet"),
        ("a.txt b.txt", "", "paper.pdf"),
        ("book.txt", "", "README.dataset.txt readme.html LICENSE.APACHE CONTRIBUTING.md"),
        ("train.jsonl", "", "prepare.py labels.txt"),
        ("test.py train.py", "", ""),
        ("Bullet_train.txt Paris.txt Turing_test.txt", "", ""),
        ("more.txt wiki.train.raw", "wiki.valid.raw", ""),
    ],
)
def test_each_file_has_its_place_or_is_named(train, validation, unused, caplog):
    write(f"{train} {validation} {unused}")
    assert found() == (train, validation)
    assert all(Path(name).name in caplog.text for name in unused.split())


@pytest.mark.parametrize(
    ("names", "phrase"),
    [
        ("README.md data/train-00.db", "train-00.db is not text but an SQLite database"),
        ("load.py notes.txt train.parquet", r"both rows \(train.parquet"),
        ("README.md notes.txt a.pdf b.pdf", "a.pdf is not text but a PDF"),
        ("README.md", "only README.md"),
    ],
)
def test_data_that_cannot_be_read_is_refused_and_never_replaced(names, phrase):
    write(names)
    with pytest.raises(ZooError, match=phrase):
        found()


def test_a_readme_that_is_asked_for_is_read():
    write("README.md a.md")
    assert found(patterns=["*", "README*"]) == ("README.md a.md", "")


def test_links_to_folders_are_followed_once():
    write("a.txt inner/b.txt ../elsewhere/c.txt")
    for name, target in {"again": "inner", "far": "../elsewhere", "inner/up": "../.."}.items():
        Path("set", name).symlink_to(target, target_is_directory=True)
    assert found() == ("a.txt inner/b.txt far/c.txt", "")


def test_several_paths_are_all_used():
    write("a.jsonl more/b.jsonl train.jsonl valid.jsonl c.txt")
    assert found(("set/a.jsonl", "set/more", "set/a.jsonl")) == ("a.jsonl more/b.jsonl", "")
    assert found(["set/train.jsonl", "set/valid.jsonl"]) == ("train.jsonl", "valid.jsonl")
    assert found(["set/a.jsonl", "set/c.txt"]) == ("a.jsonl c.txt", "")
    write("train/a.jsonl test/a.jsonl")
    assert found(["set/train", "set/test"]) == ("train/a.jsonl", "test/a.jsonl")


def test_a_field_is_used_refused_harmless_or_named():
    ledger = Ledger({"label": "rates the row"})
    ledger.enter({"text": "a", "id": 1, "source_url": "b", "mood": "c", "label": None}, ["text"])
    assert (ledger.used, ledger.unknown) == ("'text'", "'mood'")
    with pytest.raises(RowError, match="'label' rates the row"):
        ledger.enter({"text": "a", "label": False}, ["text"])
    ledger.enter({"split": "train"}, [])
    with pytest.raises(RowError, match="'split' sets rows"):
        ledger.enter({"split": "test"}, [])


def test_nan_from_pandas_is_a_missing_value():
    Path("a.jsonl").write_text('{"input": NaN}')
    assert list(json_rows(Path("a.jsonl"))) == [(1, {"input": None})]
