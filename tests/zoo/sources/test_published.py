"""Subsets and splits, of a data set's folder and of one on a stand-in for the hub."""

import tomllib
from pathlib import Path

import pytest
from huggingface_hub import constants

from tests.zoo.mock_hub import commit_of
from tests.zoo.sources.tables import fields, write
from zoo import ZooError
from zoo.data.sources import Sources, read_rows

CARD = """---
configs:
- config_name: en
  default: true
  data_files:
  - {split: train_sft, path: en/a-*}
  - {split: test_gen, path: en/b.jsonl}
  - {split: test_sft, path: ["en/c.*"]}
- {config_name: fr, data_dir: fr}
- {config_name: one, data_files: "**/c.jsonl"}
---
# A data set
"""
CARDED = "en/a-0 en/a-1 en/b en/c fr/dev fr/train"
SHARDS = " ".join(f"data/{x}-00000-of-00001" for x in ("train", "test", "unsupervised", "extra"))


def publish(names, card=""):
    """Each file has one row, whose text is the file's name."""
    for name in names.split():
        write(f"set/{name}.jsonl", [{"text": name.replace("-00000-of-00001", "")}])
    Path("set/README.md").write_text(card or "# No YAML")
    files = (file for file in Path("set").rglob("*") if file.is_file())
    return {file.relative_to("set").as_posix(): file.read_bytes() for file in files}


def chosen(path, **settings):
    found = Sources(path, **settings).find()
    sides = found.train, found.validation
    return tuple(" ".join(row.fields["text"] for row in read_rows(x, ["text"])) for x in sides)


@pytest.mark.parametrize("path", ["set", "someone/set"])
@pytest.mark.parametrize(
    ("names", "card", "settings", "expected"),
    [
        (CARDED, CARD, {}, ("en/a-0 en/a-1", "en/c")),
        (CARDED, CARD.replace("\n", "\r\n"), {"subset": "fr"}, ("fr/train", "fr/dev")),
        (CARDED, CARD, {"subset": "one"}, ("en/c", "")),
        (CARDED, CARD, {"subset": ("en", "fr")}, ("en/a-0 en/a-1 fr/train", "en/c fr/dev")),
        (CARDED, CARD, {"split": "test_sft", "validation_split": "test_gen"}, ("en/c", "en/b")),
        ("fr/train", CARD, {}, ("fr/train", "")),  # A copy of one subset.
        (SHARDS, "", {}, ("data/train", "data/test")),
        (SHARDS, "", {"split": "train+extra"}, ("data/train data/extra", "data/test")),
        ("a/train/0 a/test/0 b/train/0", "", {"subset": "a"}, ("a/train/0", "a/test/0")),
        ("train dev test", "", {"validation_split": "test"}, ("train", "test")),
        ("train_1 train_2 valid", "", {"split": "train"}, ("train_1 train_2", "valid")),
        ("easy hard", "", {"split": "hard"}, ("hard", "")),
        ("train dev", "", {}, ("train", "dev")),
    ],
)
def test_the_files_of_a_subset_and_its_splits(hub_server, path, names, card, settings, expected):
    hub_server.models["datasets/someone/set"] = publish(names, card)
    assert chosen(path, **settings) == expected


@pytest.mark.parametrize(
    ("card", "settings", "phrase"),
    [
        (CARD.replace("true", "false"), {}, "several subsets. Choose one with --subset: en, fr"),
        (CARD, {"subset": "de"}, "no subset 'de'"),
        (CARD, {"split": "dev"}, "no split 'dev', only train_sft, test_gen, test_sft"),
        (CARD, {"split": "train_sft[:10%]"}, "data.train_limit"),
        (CARD, {"split": "test_sft", "validation_split": "test_sft"}, "both"),
        (CARD.replace("test_gen", "train_gen"), {}, "Choose one to train on with --split"),
        (CARD.replace("default: true", "default: true\n  field: data"), {}, "option field"),
        (CARD.replace("{split", "{{split"), {}, "README.md: its configs cannot be read"),
        ("", {"subset": "de"}, "no subset 'de'. Its folders are en, fr"),
    ],
)
def test_an_open_or_a_wrong_choice_is_refused(card, settings, phrase):
    publish(CARDED, card)
    with pytest.raises(ZooError, match=phrase):
        chosen("set", **settings)


def test_what_is_left_out_is_named(caplog):
    publish(f"{CARDED} en/a-2-00000-of-00009 mine", CARD)
    chosen("set")
    assert all(x in caplog.text for x in ("subset en", "mine.jsonl", "splits of set: test_gen"))


def test_a_column_may_give_the_splits(caplog):
    rows = [
        {"text": text, "Split": split}
        for text, split in zip("abc", ["train", "Test"] * 2, strict=False)
    ]
    write("a.csv", rows)
    assert chosen("a.csv", validation_split="test") == ("a c", "b")
    assert chosen("a.csv", split="test") == ("b", "")
    assert "Not using the rows of other splits in a.csv: 2 of 'train'" in caplog.text
    with pytest.raises(ZooError, match="no row of the split 'dev', only 'train', 'test'"):
        chosen("a.csv", split="dev")


def test_only_the_chosen_files_are_downloaded_and_only_once(hub_server, monkeypatch):
    hub_server.models["datasets/someone/set"] = publish(CARDED, CARD)
    expected = chosen("someone/set")
    asked = {name for name in hub_server.requests if "." in name}
    assert asked == {"README.md", "en/a-0.jsonl", "en/a-1.jsonl", "en/c.jsonl"}
    hub_server.requests.clear()
    assert chosen("https://huggingface.co/datasets/someone/set") == expected
    assert len(hub_server.requests) == 1
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert chosen("someone/set") == expected
    with pytest.raises(ZooError, match="someone/set does not exist here, and cannot be downloaded"):
        chosen("someone/set", subset="fr")


def test_a_run_keeps_to_its_commit_and_eval_takes_any_split(zoo, train, hub_server):
    def version(word):
        names = (f"data/{split}-00000-of-00001.parquet" for split in ("train", "dev", "test"))
        files = [write(name, [{"q": f"{word} " * 40 * n}] * 3) for n, name in enumerate(names, 1)]
        return {str(file): file.read_bytes() for file in files}

    hub_server.models["datasets/someone/set"] = first = version("old")
    flags = "--data", "someone/set", "--column", "text=q", "--out", "run"
    results = train(*flags).json
    stored = tomllib.loads(Path("run/config.toml").read_text())["data"]["path"]
    assert stored == f"hf://datasets/someone/set@{commit_of(first)}"
    hub_server.models |= {
        "datasets/someone/set@v1": first,
        "datasets/someone/set": version("newer"),
    }
    assert zoo("eval", "run", "--json").json["val_loss"] == pytest.approx(results["val_loss"])
    assert train(*flags, "--resume", "--steps", 4).json["steps"] == 4
    tokens = [
        zoo("eval", "run", "--json", *more).json["tokens"]
        for more in ([], ["--split", "test"], ["--data", "someone/set@main", "--split", "test"])
    ]
    assert tokens == [3 * 320, 3 * 480, 3 * 720]
    assert fields("someone/set@v1")[0]["q"].startswith("old")


def test_what_the_hub_refuses_is_explained(train, hub_server):
    hub_server.models["datasets/someone/script"] = {"README.md": b"", "script.py": b"1/0"}
    for name, phrase in {
        "someone/lost": "no data set on the hub",
        "someone/gated": "hf auth login",
        "someone/script@v2": "no revision v2",
        "someone/script": "someone/script@refs/convert/parquet",
    }.items():
        assert train("--data", name, "--out", "run").refused(phrase)
    assert not Path("run").exists()


def test_a_mistyped_path_is_not_sent_to_the_hub(train, hub_server):
    Path("mine").mkdir()
    for name in ("mine/secret", "other/secret.csv", "data/secret", "./other/secret", "secret"):
        assert train("--data", name).refused("secret", "does not exist")
    assert not hub_server.requests


def test_a_split_with_no_labels_is_not_scored_on_other_rows(zoo):
    for split, labels in {"train": [0, 1] * 5, "test": [-1] * 4}.items():
        rows = [{"text": "ab"[label], "label": label} for label in labels]
        write(f"set/{split}-00000-of-00001.parquet", rows, classes=["no", "maybe", "yes"])
    flags = "--data", "set", "--set", "model.size=tiny", "--dry-run", "--json"
    facts = zoo("train", "bert", *flags).json
    assert (facts["class_names"], facts["test_examples"]) == (["no", "maybe", "yes"], 2)
    refusal = "test-00000-of-00001.parquet, row 1", "'-1'"
    assert zoo("train", "bert", *flags, "--validation-split", "test").refused(*refusal)


CLASSES = """---
dataset_info:
- config_name: other
  features: [{name: label, dtype: {class_label: {names: [a, b]}}}]
- config_name: default
  features:
  - {name: text, dtype: string}
  - {name: label, dtype: {class_label: {names: {'1': no, '0': yes}}}}
  - {name: tags, sequence: {class_label: {names: [O, B-PER]}}}
configs: [{config_name: default, data_files: "train.*"}]
---
"""


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
def test_the_classes_that_only_the_card_names(kind):
    rows = [{"text": "a", "label": 1, "tags": [1, 0]}, {"text": "b", "label": 0, "tags": [0]}]
    write(f"set/train.{kind}", rows)
    Path("set/README.md").write_text(CLASSES)
    files = Sources("set").find().train
    found = [(row.fields["label"], row.fields["tags"]) for row in read_rows(files, ["label"])]
    assert found == [("no", ["B-PER", "O"]), ("yes", ["O"])]
    assert files[0].classes("label") == ("yes", "no")
    write(f"set/train.{kind}", [rows[0] | {"label": 2}])
    with pytest.raises(ZooError, match="its label is 2, but the card's classes end at 1"):
        list(read_rows(files, ["label"]))
