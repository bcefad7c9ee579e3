"""Which folders are classes and which are splits, and pictures as cameras and editors save them."""

import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from zoo import ZooError
from zoo.data.images.class_folders import image_folders
from zoo.data.images.folders import list_images
from zoo.data.images.loader import Framing, centre_crops
from zoo.data.images.pictures import fault_of
from zoo.data.workers import shared_workers

RAMP = np.tile(np.linspace(0, 1, 32), (32, 1))


def write(folders):
    for folder in folders.split():
        Path("set", folder).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(Path("set", folder, "0.png"))


def within(outer, inner="a b"):
    return " ".join(f"{each}/{name}" for each in outer.split() for name in inner.split())


def found(paths="set", top="auto"):
    root = Path("set").absolute()
    splits = image_folders(paths, top)
    return [" ".join(f.path.relative_to(root).as_posix() for f in folders) for folders in splits]


def listed(paths="set", white=0):
    return list_images(image_folders(paths)[0], shared_workers(2), white)


@pytest.mark.parametrize(
    ("train", "validation", "unused"),
    [
        (within("training_set"), within("test_set"), "single_prediction"),
        (within("Training"), within("Validation"), within("Testing")),
        (within("seg_train/seg_train"), within("seg_test/seg_test"), "seg_pred/seg_pred"),
        (within("TrainData2017"), within("val2017"), ""),
        (within("train train2"), "", "test"),
        ("a/train b/train", "a/val b/val", ""),
        ("a b", within("test"), ""),
        ("bus car train", "", ""),
        ("bullet_train test_tube", "", ""),
        ("invalid valid", "", ""),
        (within("train"), "", "val/images test/unknown"),
        ("bus plane train", "test/bus test/train", ""),
    ],
)
def test_classes_are_told_from_splits(train, validation, unused, caplog):
    write(f"{train} {validation} {unused}")
    caplog.set_level("INFO")
    assert found() == [train, validation]
    assert all(name.split("/")[0] in caplog.text for name in unused.split())


def test_a_class_named_train_may_have_folders():
    write("bus car train/steam train/electric")
    assert listed().classes == ("bus", "car", "train")


@pytest.mark.parametrize(
    "folders",
    [
        within("first second"),
        within("train val extra"),
        "car train/a train/b",
        "a b test",
        "a b validation",
        "a b unlabeled",
        "a b copy/a copy/b",
        "images masks",
    ],
)
def test_folders_that_may_be_either_are_asked_about(folders):
    write(folders)
    with pytest.raises(ZooError, match=r"data\.top_folders=classes"):
        found()
    assert set(found(top="classes")[0].split()) == {each.split("/")[0] for each in folders.split()}


def test_a_folder_of_notes_beside_the_images_is_no_class():
    write(within("images"))
    Path("set/meta").mkdir()
    Path("set/meta/classes.txt").touch()
    assert found() == [within("images"), ""]


def test_masks_are_never_pictures_of_a_class():
    write(within("ill well", "images masks"))
    with pytest.raises(ZooError, match="masks seems to hold masks"):
        found(top="classes")


def test_several_paths_are_joined_by_the_classes_names():
    write("first/Cat first/dog second/cat second/bird")
    files = listed(["set/first", "set/second"])
    assert (files.classes, files.labels.tolist()) == (("Cat", "bird", "dog"), [0, 2, 1, 0])
    assert all(Path(path).is_file() for path in files.paths(range(4)))


@pytest.mark.parametrize(("ending", "phrase"), [("heic", "not read"), ("png", "the class 'c'")])
def test_a_class_is_not_lost_to_pictures_that_cannot_be_read(ending, phrase):
    write("a b c")
    Path("set/c/0.png").rename(f"set/c/0.{ending}").write_text("<html>")
    with pytest.raises(ZooError, match=phrase):
        listed()


def test_a_hot_pixel_does_not_hide_that_pictures_are_nearly_black():
    Path("set/a").mkdir(parents=True)
    values = (RAMP * 4095).astype(np.uint16)
    values[0, 0] = 65535
    Image.fromarray(values).save("set/a/0.png")
    with pytest.raises(ZooError, match="nearly black"):
        listed()
    assert len(listed(white=4095)) == 1
    for name in "12":  # One dark picture among sound ones is only dark.
        Image.fromarray((RAMP * 65535).astype(np.uint16)).save(f"set/a/{name}.png")
    assert len(listed()) == 3


def shown(path, white=0):
    return centre_crops(Framing(32, white=white), [path])[0, :, :, 0]


@pytest.mark.parametrize(
    ("name", "dtype", "most", "is_told"),
    [
        ("16.png", np.uint16, 65535, True),
        ("16.tif", np.int32, 65535, True),
        ("unit.tif", np.float32, 1, True),
        ("12.png", np.uint16, 4095, False),
        ("8.tif", np.int32, 255, False),
        ("31.tif", np.int32, 2**31 - 1, False),
        ("bytes.tif", np.float32, 255, False),
    ],
)
def test_a_deep_picture_is_read_in_its_range_or_refused(name, dtype, most, is_told):
    Path("set/a").mkdir(parents=True)
    Image.fromarray((RAMP * most).astype(dtype)).save(path := f"set/a/{name}")
    if not is_told:
        with pytest.raises(ZooError, match=f"white_level={most}"):
            listed()
        assert f"white_level={most}" in str(fault_of(path, 0))
    white = 0 if is_told else most
    assert len(listed(white=white)) == 1
    np.testing.assert_allclose(shown(path, white), RAMP * 255, atol=1)


@pytest.mark.parametrize("most", [4095, 65535])
def test_colours_of_12_bits_in_16_are_refused(most):
    lines = (RAMP * most).astype(">u2").repeat(3, axis=1)
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", 32, 32, 16, 2, 0, 0, 0),
        b"IDAT": zlib.compress(b"".join(b"\0" + line.tobytes() for line in lines)),
        b"IEND": b"",
    }
    with open("deep.png", "wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        for kind, content in chunks.items():
            PngImagePlugin.putchunk(file, kind, content)
    assert ("nearly black" in str(fault_of("deep.png", 0))) == (most == 4095)


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_may_lack_its_end_marker_but_no_more(rng, progressive):
    picture = Image.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8))
    picture.save(saved := io.BytesIO(), "JPEG", progressive=progressive)
    for name, end in {"whole.jpg": None, "open.jpg": -2, "cut.jpg": -40}.items():
        Path(name).write_bytes(saved.getvalue()[:end])
    np.testing.assert_array_equal(shown("open.jpg"), shown("whole.jpg"))
    assert "truncated" in str(fault_of("cut.jpg", 0))


def test_avif_and_a_png_with_megabytes_of_metadata_are_read():
    picture, notes = Image.fromarray((RAMP * 255).astype(np.uint8)), PngImagePlugin.PngInfo()
    notes.add_itxt("XML:com.adobe.xmp", "history " * 300_000, zip=True)
    Path("set/a").mkdir(parents=True)
    picture.save("set/a/0.png", pnginfo=notes)
    picture.save("set/a/1.avif")
    for path in listed().paths([0, 1]):
        np.testing.assert_allclose(shown(path), RAMP * 255, atol=5)
