"""The data sets' files, however they are packed, and what is said when they are wrong."""

import gzip
import shutil

import numpy as np
import pytest

from tests.zoo import samples
from zoo import ZooError
from zoo.data.images.cifar import CIFAR10
from zoo.data.images.mnist import MNIST

IMAGES, LABELS = "train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name,
        lambda name: name.removesuffix(".gz"),
        lambda name: name.removesuffix(".gz").replace("-idx", ".idx").upper(),
    ],
)
@pytest.mark.parametrize("unpack", [bytes, gzip.decompress])
def test_mnist_is_found_under_any_usual_name_packed_or_not(tmp_path, rename, unpack):
    files = {rename(name): unpack(content) for name, content in samples.mnist_files().items()}
    samples.write_files(tmp_path / "MNIST/raw", files)
    (train,) = MNIST.load(str(tmp_path), ["train"])
    images, labels = samples.bars(samples.TRAIN_COUNT, 0)
    np.testing.assert_array_equal(train.images, images[:, None])
    np.testing.assert_array_equal(train.labels, labels)


@pytest.mark.parametrize(
    "place",
    [
        "loose",
        "loose/cifar-10-batches-bin",
        "loose/cifar-10-batches-bin/test_batch.bin",
        "packed",
        "packed/cifar-10-binary.tar.gz",
        "other.zip",
        "other.tar",
    ],
)
def test_cifar_is_read_from_folders_and_archives(tmp_path, place):
    files = samples.cifar_files()
    samples.write_files(tmp_path / "loose/cifar-10-batches-bin", files)
    for name, form in (("packed/cifar-10-binary", "gztar"), ("other", "zip"), ("other", "tar")):
        shutil.make_archive(str(tmp_path / name), form, tmp_path / "loose")
    train, test = CIFAR10.load(str(tmp_path / place), ["train", "test"])
    assert (train.images.shape, len(test)) == ((40, 3, 32, 32), 8)
    record = files["data_batch_2.bin"][3073 : 2 * 3073]
    assert (train.labels[9], train.images[9].tobytes()) == (record[0], record[1:])


@pytest.mark.parametrize(
    ("name", "spoil", "phrase"),
    [
        (IMAGES, lambda content: content[:-100], "truncated or damaged"),
        (IMAGES, lambda content: gzip.decompress(content)[:-1], "header promises"),
        (IMAGES, lambda content: b"<html>403 Forbidden</html>", "not an IDX file of images"),
        (IMAGES, lambda content: b"", "not an IDX file"),
        (IMAGES, lambda content: samples.idx(np.zeros((160, 32, 32), np.uint8)), "28×28"),
        (LABELS, lambda content: samples.idx(np.zeros(3, np.uint8)), "has 3 labels"),
        (LABELS, lambda content: samples.idx(np.full(160, 10, np.uint8)), "the label 10"),
    ],
)
def test_a_spoilt_mnist_file_is_named_before_a_run_folder_is_made(
    zoo, tmp_path, name, spoil, phrase
):
    files = samples.mnist_files()
    folder = samples.write_files(tmp_path / "data", {**files, name: spoil(files[name])})
    assert zoo("train", "mnist", "--data", folder).refused(name, phrase)
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("kept", [0, 100, 3073])
def test_a_truncated_cifar_batch_is_named_even_if_cut_between_records(zoo, tmp_path, kept):
    files = samples.cifar_files()
    files["data_batch_3.bin"] = files["data_batch_3.bin"][:kept]
    folder = samples.write_files(tmp_path / "data", files)
    assert zoo("train", "cifar", "--data", folder).refused("data_batch_3.bin is truncated")


@pytest.mark.parametrize("form", ["gztar", "zip", "xztar"])
def test_a_truncated_archive_is_named(zoo, tmp_path, form):
    folder = samples.write_files(tmp_path / "data", samples.cifar_files())
    archive = tmp_path / shutil.make_archive("cifar", form, folder)
    archive.write_bytes(archive.read_bytes()[:60_000])
    assert zoo("train", "cifar", "--data", archive).refused(archive.name, "truncated or damaged")


def test_missing_or_wrong_data_says_what_is_wanted(zoo, tmp_path, digits):
    assert zoo("train", "cifar", "--data", "nowhere").refused("nowhere does not exist")
    assert zoo("train", "cifar", "--data", digits).refused("data_batch_1.bin", "cifar-10-binary")
    pickles = samples.write_files(tmp_path / "cifar-10-batches-py", {"test_batch": b"\x80\x02}."})
    assert zoo("train", "cifar", "--data", pickles).refused("Python version", "never loaded")


def test_a_file_that_unpacks_beyond_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("zoo.data.archives.MAX_FILE_BYTES", 1 << 20)
    samples.write_files(tmp_path, {**samples.mnist_files(), IMAGES: gzip.compress(bytes(2 << 20))})
    with pytest.raises(ZooError, match="larger than the limit of 1 MiB"):
        MNIST.load(str(tmp_path), ["train"])


def test_the_official_mnist_has_our_checksums_and_its_known_contents(real_data):
    real_mnist = real_data("mnist")
    for name, sources in MNIST.downloads.items():
        assert all(source.matches(real_mnist / name) for source in sources)
    train, test = MNIST.load(str(real_mnist), ["train", "test"])
    assert (len(train), len(test)) == (60_000, 10_000)
    assert (train.labels[:5].tolist(), test.labels[:5].tolist()) == (
        [5, 0, 4, 1, 9],
        [7, 2, 1, 0, 4],
    )
    assert train.images.mean() / 255 == pytest.approx(MNIST.mean[0], abs=1e-4)


def test_two_sets_are_joined_and_other_images_do_not_resume(zoo, recipe, digits, finished):
    other = shutil.copytree(digits, "other")
    counts = [
        zoo("train", recipe, "--data", digits, *more, "--dry-run", "--json").json["train_examples"]
        for more in ((), ("--data", other))
    ]
    assert counts[1] == 2 * counts[0]
    resume = "train", "--resume", "--out", shutil.copytree(finished[0], "run"), "--data", digits
    assert zoo(*resume, "--data", other).refused("not what this run began with")
