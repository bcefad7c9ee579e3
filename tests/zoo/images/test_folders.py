"""Folders of pictures as people have them, and the loader that reads them."""

import hashlib
import io
import os
import random
import shutil
import signal
import subprocess
import sys
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import timm.data
import torch
import torchvision.transforms
from PIL import Image

from tests.zoo.images.conftest import COLOURS, write_photos
from zoo import ZooError
from zoo.data.download import Source
from zoo.data.images import imagenet
from zoo.data.images.class_folders import image_folders
from zoo.data.images.folders import list_images
from zoo.data.images.loader import (
    Framing,
    TrainingImages,
    centre_crops,
    random_box,
    random_crops,
    scoring_images,
)
from zoo.data.order import stratified
from zoo.data.workers import Workers, shared_workers

FRAMING = Framing(16, least_area=0.08, flip=True)
QUARTERS = np.kron([[0, 80], [160, 255]], np.ones((32, 32))).astype(np.uint8)
TINTED = np.stack([QUARTERS, 255 - QUARTERS, QUARTERS.T], axis=2)


def listed(folder):
    return list_images(folder, shared_workers(2))


def dry_run(zoo, photo_recipe, *arguments):
    return zoo("train", photo_recipe, "--dry-run", "--json", *arguments)


def test_clutter_is_ignored_and_is_never_a_class(photos, caplog):
    clean = listed(photos / "train")
    picture = (photos / "train/red/0.jpg").read_bytes()
    for name in (".ipynb_checkpoints/0.jpg", "red/.ipynb_checkpoints/0.jpg", "__MACOSX/red/0.jpg"):
        (photos / "train" / name).parent.mkdir(parents=True)
        (photos / "train" / name).write_bytes(picture)
    for name in (".DS_Store", "red/.DS_Store", "red/._0.jpg", "red/Thumbs.db"):
        (photos / "train" / name).write_bytes(b"\0\5\x16\7")
    files = listed(photos / "train")
    assert (files.classes, files.digest, files.skipped) == (tuple(COLOURS), clean.digest, 0)
    assert not caplog.text


def turned(orientation, transposition):
    exif = Image.Exif()
    exif[274] = orientation
    return Image.fromarray(TINTED).transpose(transposition), {"exif": exif}, TINTED


HALF_CLEAR = np.dstack([TINTED, np.where(QUARTERS == 0, 0, 255).astype(np.uint8)])
SAVED = {
    "upper.JPEG": (Image.fromarray(TINTED), {}, TINTED),
    "upper.PNG": (Image.fromarray(TINTED), {}, TINTED),
    "lossless.webp": (Image.fromarray(TINTED), {"lossless": True}, TINTED),
    "grey.jpg": (Image.fromarray(QUARTERS), {}, np.dstack([QUARTERS] * 3)),
    "palette.png": (Image.fromarray(TINTED).quantize(4), {}, TINTED),
    "rgba.png": (Image.fromarray(HALF_CLEAR), {}, np.where(HALF_CLEAR[:, :, 3:], TINTED, 255)),
    "cmyk.jpg": (Image.fromarray(TINTED).convert("CMYK"), {}, TINTED),
    "16-bit.png": (Image.fromarray(QUARTERS * np.uint16(257)), {}, np.dstack([QUARTERS] * 3)),
    "turned.jpg": turned(6, Image.Transpose.ROTATE_90),
    "turned.png": turned(8, Image.Transpose.ROTATE_270),
    "turned.tiff": turned(6, Image.Transpose.ROTATE_90),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_picture_is_what_a_viewer_shows(tmp_path, name):
    picture, options, shown = SAVED[name]
    (tmp_path / "class").mkdir()
    picture.resize((96, 64), Image.Resampling.NEAREST).save(tmp_path / "class" / name, **options)
    (path,) = listed(tmp_path).paths([0])
    for pixels in (centre_crops(Framing(16), [path]), random_crops(Framing(16), [(path, "0")])):
        np.testing.assert_allclose(pixels[0, 3::9, 3::9], shown[::63, ::63], atol=10)


def test_a_class_that_val_lacks_keeps_the_numbering(zoo, photo_run, photos):
    shutil.rmtree(photos / "val" / "blue")
    files = listed(photos / "val").numbered_as(tuple(COLOURS))
    assert files.labels.tolist() == [1, 1, 1, 2, 2, 2]
    result = zoo("eval", photo_run[0], "--data", photos, "--json").json
    assert (result["examples"], result["accuracy"]) == (6, 1)


def test_a_class_that_only_val_has_is_refused(zoo, photo_recipe, photos):
    (photos / "val" / "red").rename(photos / "val" / "redd")
    assert dry_run(zoo, photo_recipe, "--data", photos).refused("redd", "Did you mean red?")


def test_with_no_val_a_seeded_stratified_share_is_held_out(zoo, photo_recipe, tmp_path):
    outcome = dry_run(
        zoo, photo_recipe, "--data", write_photos(tmp_path / "all" / "inner", 20).parent
    )
    assert (outcome.json["train_examples"], outcome.json["test_examples"]) == (54, 6)
    assert "6 of 60 pictures are held out" in outcome.err
    labels = np.repeat([0, 1, 2, 3], [100, 30, 2, 1])
    kept, held = stratified(labels, 0.1)
    assert np.bincount(labels[held], minlength=4).tolist() == [10, 3, 1, 0]
    assert sorted([*kept, *held]) == list(range(133))
    assert held.tolist() == stratified(labels, 0.1)[1].tolist() != list(range(14))


def test_corrupt_pictures_are_named_skipped_and_counted(zoo, photo_recipe, photos):
    cut = photos / "train/red/0.jpg"
    cut.write_bytes(cut.read_bytes()[:-200])
    (photos / "val/blue/page.png").write_text("<html>")
    for _ in ("checked", "from the cache"):
        outcome = dry_run(zoo, photo_recipe, "--data", photos)
        counts = [
            outcome.json[key] for key in ("train_examples", "test_examples", "skipped_images")
        ]
        assert counts == [20, 9, 2]
        assert str(cut) in outcome.err and "page.png" in outcome.err
    shutil.copy(photos / "train/red/1.jpg", cut)
    assert dry_run(zoo, photo_recipe, "--data", photos).json["train_examples"] == 21


@pytest.mark.parametrize(
    ("path", "phrase"),
    [
        ("train/red", "no class folder"),
        ("nowhere", "does not exist"),
        ("train/red/0.jpg", "not a folder"),
    ],
)
def test_other_layouts_are_refused(zoo, photo_recipe, photos, path, phrase):
    assert dry_run(zoo, photo_recipe, "--data", photos / path).refused(phrase, "for each class")


@pytest.mark.parametrize("size", [(57, 40), (33, 91), (20, 20)])
def test_the_centre_is_timms_to_the_pixel(tmp_path, rng, size):
    picture = Image.fromarray(rng.integers(0, 256, (*size, 3), np.uint8))
    picture.save("picture.png")
    theirs = timm.data.create_transform(
        32, interpolation="bicubic", crop_pct=0.875, normalize=False
    )
    ours = centre_crops(Framing(32, "bicubic", 0.875), ["picture.png"])[0]
    np.testing.assert_array_equal(ours, theirs(picture).permute(1, 2, 0))


def test_random_crops_are_spread_as_torchvisions():
    torch.manual_seed(0)
    picture, chance = Image.new("L", (500, 300)), random.Random(0)
    draw = partial(
        torchvision.transforms.RandomResizedCrop.get_params, picture, (0.08, 1), (3 / 4, 4 / 3)
    )
    theirs = [(left, top, left + w, top + h) for top, left, h, w in (draw() for _ in range(3000))]
    ours = [random_box(500, 300, 0.08, chance) for _ in range(3000)]
    levels = [0.1, 0.5, 0.9]
    np.testing.assert_allclose(
        np.quantile(ours, levels, 0), np.quantile(theirs, levels, 0), atol=12
    )


def test_batches_depend_on_neither_the_workers_nor_what_came_before(photos):
    files = listed(photos / "train")
    unbroken = TrainingImages(files, FRAMING, shared_workers(2), 5, 8)
    batches = [unbroken.batch(epoch, index) for epoch in range(2) for index in range(3)]
    pixels, labels = TrainingImages(files, FRAMING, shared_workers(1), 5, 8).batch(1, 1)
    np.testing.assert_array_equal(pixels, batches[4][0])
    assert pixels.mean((1, 2)).argmax(1).tolist() == (2 - labels).tolist()  # Blue is class 0.
    first_epoch = np.concatenate([labels for _, labels in batches[:3]])
    assert np.bincount(first_epoch[:21]).tolist() == [7, 7, 7]
    assert not np.array_equal(batches[0][0], batches[3][0])
    sizes = [len(each) for each in scoring_images(files, FRAMING, shared_workers(2), 5)]
    assert sizes == [5, 5, 5, 5, 1]


def test_a_picture_that_goes_missing_is_named(photos):
    files = listed(photos / "train")
    (photos / "train/red/3.jpg").unlink()
    with pytest.raises(ZooError, match=r"3\.jpg: No such file"):
        list(scoring_images(files, FRAMING, shared_workers(2), 8))


def test_a_worker_that_dies_is_reported_and_replaced():
    workers = Workers(1)
    with pytest.raises(ZooError, match="ended with status 3"):
        workers.submit(os._exit, 3).result()
    assert workers.submit(abs, -2).result() == 2
    workers.close()


def test_workers_need_no_main_guard_and_end_with_a_killed_parent(tmp_path):
    """The pipe that they inherit closes only when all of them have gone."""
    (tmp_path / "script.py").write_text(
        "import os, signal\nfrom zoo.data.workers import shared_workers\n"
        "print(list(shared_workers(2).map(abs, range(-3, 0))), flush=True)\n"
        f"os.kill(os.getpid(), {int(getattr(signal, 'SIGKILL', signal.SIGTERM))})\n"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    ended = subprocess.run([sys.executable, "script.py"], capture_output=True, env=environment)
    assert (ended.stdout.strip(), ended.stderr) == (b"[3, 2, 1]", b"")


@pytest.fixture
def archive(photos, tmp_path):
    (tmp_path / "served").mkdir()
    with tarfile.open(path := tmp_path / "served" / imagenet.IMAGENETTE_FILE, "w:gz") as tar:
        tar.add(photos, "imagenette2-320")
        tar.addfile(tarfile.TarInfo("../outside.jpg"), io.BytesIO())
    return path


def test_an_archive_is_unpacked_into_the_cache_and_nowhere_else(archive, tmp_path):
    train, held_out = image_folders(archive)
    assert (len(listed(train)), len(listed(held_out))) == (21, 9)
    assert not list(tmp_path.rglob("outside.jpg"))


def test_imagenette_is_fetched_once_from_a_local_server(archive, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with pytest.raises(ZooError, match=r"put it in .*imagenette"):
        imagenet.fetch_imagenette()
    handler = partial(SimpleHTTPRequestHandler, directory=archive.parent)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        url = f"http://127.0.0.1:{server.server_port}/{archive.name}"
        source = Source(url, f"md5:{hashlib.md5(archive.read_bytes()).hexdigest()}")
        monkeypatch.setattr(imagenet, "IMAGENETTE_SOURCES", (source,))
        thread = threading.Thread(target=server.handle_request, daemon=True)
        thread.start()
        folder = imagenet.fetch_imagenette()
        thread.join()
    assert imagenet.fetch_imagenette() == folder
    assert len(listed(image_folders(folder)[0])) == 21
