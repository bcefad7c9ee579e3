"""Pictures that a table holds or lists."""

import shutil
from pathlib import Path

import pytest

from tests.zoo.images.conftest import COLOURS
from tests.zoo.sources.tables import write
from zoo import ZooError
from zoo.data.images.sets import PictureSet
from zoo.data.sources import Sources
from zoo.data.workers import shared_workers


def listing(split):
    return sorted(Path("photos", split).glob("*/*.jpg"))


def held(split):
    """As the datasets library stores them."""
    return [
        {
            "image": {"bytes": f.read_bytes(), "path": f.name},
            "label": [*COLOURS].index(f.parent.name),
        }
        for f in listing(split)
    ]


def pictures(path, **settings):
    return PictureSet(Sources(path, **settings), shared_workers(2))


def contents(files):
    paths = files.paths(range(len(files)))
    return [
        (Path(p).read_bytes(), files.classes[n]) for p, n in zip(paths, files.labels, strict=True)
    ]


def expected(split):
    return [(file.read_bytes(), file.parent.name) for file in listing(split)]


def test_a_hub_data_set_of_parquet_gives_the_folders_weights(
    zoo, photo_recipe, photo_run, photos, hub_server
):
    names = {
        "train": "data/train-00000-of-00001.parquet",
        "val": "data/test-00000-of-00001.parquet",
    }
    hub_server.models["datasets/someone/photos"] = {
        name: write(name, held(split), [*COLOURS]).read_bytes() for split, name in names.items()
    }
    outcome = zoo("train", photo_recipe, "--data", "someone/photos", "--out", "run", "--json")
    assert outcome.json["val_loss"] == photo_run[1]["val_loss"]
    weights = [Path(run, "model.safetensors").read_bytes() for run in ("run", photo_run[0])]
    assert weights[0] == weights[1]
    assert "picture column  image" in outcome.err
    scores = zoo("eval", "run", "--data", "someone/photos@main", "--split", "train", "--json").json
    assert scores["examples"] == 21


@pytest.mark.parametrize(
    ("table", "row", "given"),
    [
        (
            "list.csv",
            lambda name, label: {"path": f"train\\{name}.jpg", "label": label},
            "list.csv",
        ),
        ("train.csv", lambda name, label: {"id": name, "breed": label}, ""),  # As contests have it.
        ("train/metadata.jsonl", lambda name, y: {"file_name": f"{name}.jpg", "label": y}, ""),
        (
            "a.parquet",
            lambda n, y: {"img": Path(f"set/train/{n}.jpg").read_bytes(), "label": y},
            "",
        ),
    ],
)
def test_a_table_gives_the_classes(photos, table, row, given):
    for folder in ("set/train", "set/test"):
        Path(folder).mkdir(parents=True)
        for number, file in enumerate(listing("train")):
            shutil.copy(file, f"{folder}/{number}.jpg")
    write("set/sample_submission.csv", [{"id": 0, "breed": "red"}])
    write(Path("set", table), [row(n, f.parent.name) for n, f in enumerate(listing("train"))])
    found = pictures(f"set/{given}")
    assert (contents(found.train), found.validation) == (expected("train"), None)
    assert contents(pictures(shutil.make_archive("all", "zip", "set")).train) == expected("train")


def test_a_table_beside_class_folders_repeats_them_or_is_chosen(photos):
    rows = [
        {"file": str(f.relative_to("photos")), "label": f.parent.name} for f in listing("train")
    ]
    write("photos/labels.csv", rows)
    assert contents(pictures("photos").validation) == expected("val")
    write("photos/labels.csv", [rows[0] | {"label": "red"}, *rows[1:]])
    with pytest.raises(ZooError, match=r"do not follow\. To train by the table, pass it"):
        pictures("photos").describe(0)
    Path("photos/labels.csv").rename("photos/metadata.csv")
    assert contents(pictures("photos").train)[0][1] == "red"
    write("photos/metadata.csv", [{"file": row["file"], "width": 32} for row in rows])
    assert contents(pictures("photos").train) == expected("train")


def test_folders_have_splits_by_name_and_mix_with_tables(photos):
    found = pictures("photos", split="val", validation_split="train")
    assert (contents(found.train), contents(found.validation)) == (
        expected("val"),
        expected("train"),
    )
    write("a.arrow", held("val")[::-1], [*COLOURS])
    found = pictures(("a.arrow", "photos/train"), weights=(2, 1))
    assert contents(found.train) == expected("val")[::-1] + expected("train")
    assert found.train.sources[found.mixed(found.train)].tolist() == [0] * 42 + [1] * 21


def test_a_lost_or_damaged_picture_is_named(photos, caplog):
    rows = held("train")
    rows[4]["image"]["bytes"] = b"no picture"
    assert pictures(str(write("a.parquet", rows, [*COLOURS]))).train.skipped == 1
    assert "a.parquet/row-5-4.jpg is not a picture" in caplog.text
    write("a.csv", [{"image": str(file), "label": file.parent.name} for file in listing("train")])
    for file in listing("train")[:3]:
        file.unlink()
    with pytest.raises(ZooError, match=r"3 of the 21 pictures of a\.csv cannot be read"):
        len(pictures("a.csv").train)


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"image": "lost.jpg"}, "names pictures such as lost.jpg"),
        ({"image": "https://example.org/a.jpg"}, "line 1: its image is an address"),
        ({"image": None}, "needs a column of pictures"),
        ({"label": None}, "line 1: it has no label"),
        ({"label": ["a", "b"]}, "line 1: its label is a list"),
        ({"label": 0.25}, "regression"),
        ({"labels": "b"}, "several columns that may be the labels"),
        ({"bbox": [1, 2]}, "'bbox' says where things are"),
    ],
)
def test_what_cannot_be_trained_on_is_refused(photos, changes, phrase):
    write("a.jsonl", [{"image": str(listing("val")[0]), "label": "a"} | changes])
    with pytest.raises(ZooError, match=phrase):
        len(pictures("a.jsonl").train)


def test_a_table_from_the_hub_names_no_file_of_this_machine(photos, hub_server):
    table = write("a.csv", [{"image": str(listing("val")[0].absolute()), "label": "a"}])
    hub_server.models["datasets/someone/photos"] = {"train.csv": table.read_bytes()}
    with pytest.raises(ZooError, match="leads out of the data set"):
        len(pictures("someone/photos").train)
