"""3D U-Net against PyTorch, and its data and commands, on generated volumes."""

import shutil
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

import engine
from benchmarks import reference_models
from benchmarks.phantoms import write_cases
from tests.zoo.conftest import invoke
from zoo import ZooError, hub
from zoo.data.volumes.cases import Case, find_cases, prepare_cases, split_cases
from zoo.data.volumes.patches import random_patch, window_corners
from zoo.data.volumes.scans import Preparation, read_scan, write_labels
from zoo.data.workers import shared_workers
from zoo.models import UNet3D, UNet3DConfig
from zoo.runs.folder import RunFolder
from zoo.tasks.choices import published_config
from zoo.tasks.segmentation import dice_and_cross_entropy

HOW = Preparation(3, (1.6, 1.2, 1.2), (-79, 304), 101, 76.9)
RECIPE = """
base = "unet3d"
model = { size = "tiny", widths = [8], patch = [16, 16, 16] }
data = { path = "cases", workers = 2 }
train = { steps = 120, device = "cpu" }
eval.times = 0
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("volumes")
    write_cases(folder / "cases", 5, side=30)
    (folder / "tiny.toml").write_text(RECIPE)
    return folder


@pytest.fixture(scope="module")
def trained(home):
    flags = "--out", home / "run", "--checkpoint-every", 117, "--json"
    return home / "run", invoke("train", home / "tiny.toml", *flags).json


@pytest.fixture
def case(home, tmp_path):
    return shutil.copytree(home / "cases" / "case_00000", tmp_path / "cases" / "case_00000")


def prepared(case):
    return prepare_cases(find_cases(case.parent), HOW, shared_workers(2))[0]


def test_the_loss_and_every_gradient_are_pytorchs(rng):
    torch.manual_seed(0)
    config = UNet3DConfig(widths=(3, 5), patch=(4, 8, 12))
    model, theirs = UNet3D(config), reference_models.UNet3D(config)
    model.load_state_dict({k: engine.tensor(v.numpy()) for k, v in theirs.state_dict().items()})
    images = rng.standard_normal((2, 1, 4, 8, 12), np.float32)
    labels = rng.integers(0, 3, (2, 4, 8, 12), np.uint8)
    labels[1] %= 2  # A class that a patch lacks.
    loss = dice_and_cross_entropy(model(engine.tensor(images)), engine.tensor(labels)).mean()
    gradients = engine.autograd.grad(loss, list(model.parameters()))
    engine.realize(loss, *gradients)
    (expected := theirs(torch.tensor(images), torch.tensor(labels))).backward()
    assert loss.item() == pytest.approx(expected.item(), abs=1e-5)
    for gradient, parameter in zip(gradients, theirs.parameters(), strict=True):
        np.testing.assert_allclose(gradient.numpy(), parameter.grad, atol=1e-5, rtol=1e-3)


def test_a_scan_is_prepared_as_mlperf_does(case):
    source, ours = nibabel.load(case / "imaging.nii.gz"), prepared(case).array("image")
    size = (np.array(source.header.get_zooms()) / HOW.spacing * source.shape).astype(int).tolist()
    values = torch.tensor(source.get_fdata())[None, None]
    expected = F.interpolate(values, size, mode="trilinear", align_corners=True)[0, 0]
    np.testing.assert_allclose(ours, (expected.clamp(-79, 304) - 101) / 76.9, atol=1e-4)


def test_other_axes_read_alike_and_labels_go_back_to_the_scans_grid(case):
    clean = prepared(case)
    for name in ("imaging", "segmentation"):
        turned = nibabel.load(case / f"{name}.nii.gz").as_reoriented([[1, -1], [2, 1], [0, -1]])
        nibabel.save(turned, case / f"{name}.nii")
        (case / f"{name}.nii.gz").unlink()
    assert prepared(case).digest == clean.digest
    _, source = read_scan(case / "imaging.nii", HOW)
    write_labels(clean.array("labels"), source, case / "back.nii.gz")
    back = nibabel.load(case / "back.nii.gz")
    np.testing.assert_allclose(back.affine, turned.affine, atol=1e-5)
    assert np.mean(back.get_fdata() == turned.get_fdata()) > 0.97


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (lambda labels: labels * 2, "label 4"),
        (lambda labels: labels[1:], "one grid"),
        (lambda labels: labels[0], "three axes"),
        (None, "not a whole NIfTI"),
    ],
    ids=["label", "shape", "flat", "cut"],
)
def test_a_faulty_segmentation_is_named(case, change, phrase):
    source = nibabel.load(path := case / "segmentation.nii.gz")
    if change:
        nibabel.save(nibabel.Nifti1Image(change(np.asarray(source.dataobj)), source.affine), path)
    else:
        path.write_bytes(path.read_bytes()[:-60])
    with pytest.raises(ZooError, match=f"segmentation.nii.gz .*{phrase}"):
        prepared(case)


def test_a_missing_library_or_scan_is_explained(case, monkeypatch):
    monkeypatch.setitem(sys.modules, "nibabel", None)
    with pytest.raises(ZooError, match="pip install nibabel"):
        read_scan(case / "imaging.nii.gz", HOW)
    (case / "imaging.nii.gz").unlink()
    with pytest.raises(ZooError, match="no imaging"):
        find_cases(case.parent)


def test_patches_favour_the_foreground_and_keep_their_labels(tmp_path, rng):
    labels = np.zeros((40, 40, 3), np.uint8)
    labels[30, 9, 1] = 2
    arrays = {"image": labels * np.float32(50), "labels": labels, "anchors": [[2, 30, 9, 1]]}
    for name, array in arrays.items():
        np.save(tmp_path / name, array)
    case = Case("", tmp_path, "")
    patches = [random_patch(case, (4, 4, 4), -2, rng, flip=True) for _ in range(1000)]
    assert all(((image > 50) == (labels == 2)).all() for image, labels in patches)
    assert 0.3 < np.mean([labels.any() for _, labels in patches]) < 0.5


def test_windows_cover_a_volume_and_overlap():
    corners = window_corners((33, 16, 9), (16, 16, 16), 0.5)
    assert corners == [(0, 0, 0), (6, 0, 0), (11, 0, 0), (17, 0, 0)]


def test_a_run_learns_and_its_export_slides_alike_in_pytorch(zoo, home, trained):
    run, results = trained
    assert results["dice_1"] > 0.8
    assert "case_" in (run / "report.html").read_text()
    assert zoo("export", run, "--out", "exported").code == 0
    theirs = reference_models.UNet3D(hub.read_config(Path("exported")))
    theirs.load_state_dict(safetensors.torch.load_file("exported/model.safetensors"))
    case = write_cases(Path("new").absolute(), 1, side=26, seed=1) / "case_00000"
    image, labels = (torch.tensor(prepared(case).array(name)) for name in ("image", "labels"))
    bell = torch.signal.windows.gaussian(16, std=2)
    padded = F.pad(image, (0, 16) * 3, value=HOW.air)
    sums = torch.zeros(3, *padded.shape)
    for corner in window_corners(image.shape, (16, 16, 16), 0.5):
        part = tuple(slice(start, start + 16) for start in corner)
        chances = theirs.logits(padded[part][None, None])[0].softmax(0).detach()
        sums[:, *part] += chances * torch.einsum("i,j,k->ijk", bell, bell, bell)
    guesses = sums[:, :-16, :-16, :-16].argmax(0)
    found, truth = guesses == 1, labels == 1
    dice = 2 * (found & truth).sum() / (found.sum() + truth.sum())
    scored = zoo("eval", "exported", "--data", "new", "--json").json
    assert scored["dice_1"] == pytest.approx(dice.item(), abs=2e-3)
    assert zoo("predict", run, case, "--out", "labels").code == 0
    written = nibabel.load("labels/case_00000.labels.nii.gz").get_fdata()
    assert np.mean(written == nibabel.load(case / "segmentation.nii.gz").get_fdata()) > 0.95
    assert zoo("predict", run, case, "--out", "labels").refused("overwritten")


def test_a_run_resumes_bit_for_bit(zoo, trained, tmp_path):
    run = RunFolder(shutil.copytree(trained[0], tmp_path / "run"))
    for path in (run.model, run.list_checkpoints()[0]):
        path.unlink()
    assert "Resuming at step 117" in zoo("train", "--resume", "--out", run.path).err
    assert run.model.read_bytes() == RunFolder(trained[0]).model.read_bytes()


def test_a_run_does_not_resume_on_scans_that_were_overwritten(zoo, home, trained):
    run, cases = (shutil.copytree(each, each.name) for each in (trained[0], home / "cases"))
    for path in Path(cases).glob("*/imaging.nii.gz"):
        scan = nibabel.load(path)
        nibabel.save(nibabel.Nifti1Image(scan.get_fdata() + 9, scan.affine), path)
    resume = "train", "--resume", "--out", run, "--data", cases, "--steps", 121
    assert zoo(*resume).refused("not what this run began with")


def test_splits_are_found_by_their_names_and_no_case_is_dropped(case):
    places = "set/training_set/a", "set/Testing/b", "more/c"
    a, b, c = (shutil.copytree(case, Path(place)) for place in places)
    assert split_cases(["set", "more"]) == ([a, c], [b])
    shutil.move("more", "set")
    with pytest.raises(ZooError, match="more is in none of"):
        split_cases(["set"])


def test_fine_tuning_may_change_the_classes_and_the_patch(zoo, home, trained):
    flags = "--from", trained[0], "--data", home / "cases", "--dry-run", "--json"
    facts = zoo("train", "unet3d", *flags, "--set", "model.classes=5").json
    assert facts["parameters"] == zoo("train", "unet3d", *flags).json["parameters"] + 2 * 9
    assert zoo("train", "unet3d", *flags, "--set", "model.patch=7,8,8").refused("multiples of 2")


def test_an_export_keeps_its_runs_overlap(zoo, trained):
    shutil.copytree(trained[0], "run")
    settings = Path("run/config.toml")
    settings.write_text(settings.read_text().replace("overlap = 0.5", "overlap = 0.0"))
    assert zoo("export", "run", "--out=exported").code == 0
    assert published_config(Path("exported"), "exported").eval.overlap == 0
