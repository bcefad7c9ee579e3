"""ResNet against timm, torchvision and transformers, and its commands."""

import io
import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from PIL import Image

import engine
import zoo as library
from tests.zoo.text.texts import write
from zoo import hub
from zoo.data.images import imagenet
from zoo.data.images.loader import Framing, centre_crops
from zoo.models import ResNet, ResNetConfig
from zoo.runs.folder import RunFolder
from zoo.tasks import make_task
from zoo.tasks.photos import PhotoClassification

IMAGES = np.random.default_rng(0).standard_normal((2, 3, 32, 32), np.float32)


def trained(model):
    """With statistics and scales that are not the neutral ones of a new model."""
    torch.manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1:
            tensor.uniform_(0.5, 1.0) if "var" in name or "weight" in name else tensor.normal_(
                0, 0.1
            )
    return model.eval()


def timm_model(folder):
    return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()


@pytest.mark.parametrize("size", [18, 34, 50, 101, 152])
def test_every_size_has_torchvisions_weights(size):
    with torch.device("meta"):
        theirs = getattr(torchvision.models, f"resnet{size}")().state_dict()
    shapes = {name: tuple(each.shape) for name, each in theirs.items()}
    assert ResNetConfig.from_shapes(shapes) == ResNetConfig.preset(size)
    assert ResNetConfig.preset(size).to_hub()["architecture"] == f"resnet{size}"
    model = ResNet(ResNetConfig.preset(size))
    assert {name: tuple(each.shape) for name, each in model.state_dict().items()} == shapes


@pytest.mark.parametrize("writer", ["transformers", "torchvision"])
def test_other_libraries_files_load_and_export_to_timm(zoo, tmp_path, writer):
    if writer == "transformers":
        config = transformers.ResNetConfig(depths=[1, 2, 1, 1], hidden_sizes=[32] * 4, num_labels=5)
        theirs, source = (
            trained(transformers.ResNetForImageClassification(config)),
            tmp_path / "saved",
        )
        theirs.save_pretrained(source)
        expected = theirs(torch.tensor(IMAGES)).logits.detach()
    else:  # timm's class has torchvision's names, and can be narrow.
        theirs = trained(
            timm.create_model("resnet50", layers=[1, 2, 1, 1], channels=[8] * 4, num_classes=5)
        )
        safetensors.torch.save_file(theirs.state_dict(), source := tmp_path / "weights.safetensors")
        expected = theirs(torch.tensor(IMAGES)).detach()
    with engine.no_grad():
        np.testing.assert_allclose(
            library.load(source)(engine.tensor(IMAGES)).numpy(), expected, atol=1e-4
        )
    assert zoo("export", source, "--out", "exported").code == 0
    np.testing.assert_allclose(
        timm_model("exported")(torch.tensor(IMAGES)).detach(), expected, atol=1e-5
    )


@pytest.mark.parametrize(
    ("table", "phrase"),
    [
        ({"architecture": "resnet50_gn"}, "resnet50_gn"),
        ({"architecture": "resnet18", "model_args": {"aa_layer": "blur"}}, "aa_layer"),
        ({"architecture": "resnet18", "label_names": ["one"]}, "1 labels for 1,000"),
        (
            {"architecture": "resnet18", "pretrained_cfg": {"mean": "grey"}},
            "mean must be a list of 3",
        ),
        ({"model_type": "resnet", "downsample_in_bottleneck": True}, "downsample_in_bottleneck"),
        ({"model_type": "resnet", "depths": [1, 1, 1, 10**9]}, "depths"),
    ],
)
def test_variants_are_refused_by_name(tmp_path, table, phrase):
    (tmp_path / "config.json").write_text(json.dumps(table))
    with pytest.raises(library.ZooError, match=phrase):
        hub.read_config(tmp_path)


@pytest.mark.parametrize("writer", ["transformers 32", "transformers 384", "center", "squash"])
def test_pictures_are_cropped_to_the_pixel_as_the_models_files_say(writer, rng):
    if writer.startswith("transformers"):
        size = {"shortest_edge": int(writer.split()[1])}
        processor = transformers.ConvNextImageProcessorPil(size=size, do_normalize=False)
        processor.save_pretrained("model")
        table = {"model_type": "resnet"}
        crop = lambda picture: processor(picture, do_rescale=False).pixel_values[0]  # noqa: E731
    else:
        settings = {"input_size": [3, 32, 32], "crop_pct": 0.875, "crop_mode": writer}
        table = {"architecture": "resnet18", "pretrained_cfg": settings}
        crop = timm.data.create_transform(**settings, use_prefetcher=True)
    write(Path("model/config.json"), json.dumps(table))
    shape = hub.read_config(Path("model"))
    framing = Framing(shape.image_size, shape.interpolation, shape.crop, crop_mode=shape.crop_mode)
    for width in range(36, 42):  # Every remainder of the margin by 4.
        picture = Image.fromarray(rng.integers(0, 256, (36, width, 3), np.uint8))
        picture.save("a.png")
        ours = centre_crops(framing, ["a.png"])[0].transpose(2, 0, 1)
        np.testing.assert_array_equal(ours, crop(picture))


def test_imagenets_classes_have_names():
    ids = imagenet.class_ids((), 1000)
    assert list(ids) == timm.data.ImageNetInfo().label_names()
    names = imagenet.class_names(ids)
    assert (names[1], names[134], len(set(names))) == ("goldfish", "crane (134)", 1000)


def test_a_run_learns_and_eval_and_predict_agree_with_its_export_in_timm(zoo, photo_run, photos):
    run, results = photo_run
    assert (results["accuracy"], results["top5_accuracy"]) == (1, 1)
    assert "green &lt;b&gt;" in (run / "report.html").read_text()
    assert zoo("export", run, "--out", "exported").code == 0
    theirs, paths = timm_model("exported"), sorted(photos.glob("val/*/*.jpg"))
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    logits = theirs(torch.stack([transform(Image.open(path)) for path in paths])).detach()
    loss = F.cross_entropy(logits, torch.arange(9) // 3).item()
    scored = zoo("eval", run, "--json").json
    assert (scored["val_loss"], scored["examples"]) == (pytest.approx(loss, abs=1e-5), 9)
    for model in (run, "exported"):
        best = zoo("predict", model, *paths[-4:], "--json").json["predictions"][-1]["top"][0]
        assert best == {
            "class": "red",
            "probability": pytest.approx(logits[-1].softmax(0)[2].item(), abs=1e-5),
        }
    assert theirs.pretrained_cfg["label_names"][2] == "red"


def test_mixups_loss_is_pytorchs(photo_run):
    run = photo_run[0]
    task, theirs = make_task(RunFolder(run).read_config(), run), timm_model(run)
    batch = task.batch(0, 1) | {"shares": engine.full((8,), 0.3)}
    pixels, labels = (torch.tensor(batch[name].numpy()) for name in ("pixels", "labels"))
    normalize = torchvision.transforms.Normalize(
        timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD
    )
    images = normalize(pixels.permute(0, 3, 1, 2) / 255)
    targets = timm.data.mixup.mixup_target(labels, 3, lam=0.3, smoothing=0.1)
    expected = F.cross_entropy(theirs(0.3 * images + 0.7 * images.flip(0)), targets).item()
    with engine.no_grad():
        total, count = task.loss(library.load(run), batch)
    assert total.item() / count == pytest.approx(expected, abs=1e-5)


def test_a_moved_run_resumes_mid_epoch_bit_for_bit(zoo, photo_run, photos, tmp_path):
    run = shutil.copytree(photo_run[0], tmp_path / "run")
    for path in (run / "model.safetensors", run / "checkpoints" / "step-00000030.safetensors"):
        path.unlink()
    resume = "train", "--resume", "--out", run, "--data", photos
    (photos / "train/red/0.jpg").rename(photos / "train/blue/moved.jpg")
    assert zoo(*resume).refused("not what this run began with")
    shutil.copy(photos / "train/red/1.jpg", photos / "train/red/0.jpg")
    (photos / "train/blue/moved.jpg").rename("moved.jpg")
    assert zoo(*resume).refused("not what this run began with")  # The names are as they were.
    shutil.move("moved.jpg", photos / "train/red/0.jpg")
    (photos / "val/red/0.jpg").rename("moved.jpg")
    shutil.copy(photos / "val/blue/0.jpg", photos / "val/red/0.jpg")
    assert zoo(*resume).refused("to validate on is not what")
    shutil.copytree(run, "other")
    assert zoo("train", "--resume", "--out=other", "--set=data.validation_path=photos").code == 0
    shutil.move("moved.jpg", photos / "val/red/0.jpg")
    assert "Resuming at step 20" in zoo(*resume, "--set", "data.workers=1").err
    assert (run / "model.safetensors").read_bytes() == (
        photo_run[0] / "model.safetensors"
    ).read_bytes()


def test_a_picture_that_vanishes_costs_no_step(zoo, photo_recipe, monkeypatch):
    """It fails halfway through a step, whose first batch has moved batch norm's statistics."""
    command = (
        "train",
        photo_recipe,
        "--steps=4",
        "--accumulate=2",
        "--set=train.checkpoint_seconds=0",
    )
    assert zoo(*command, "--out=whole").code == 0
    batch, calls = PhotoClassification.batch, itertools.count()

    def failing(task, *position):
        if next(calls) == 5:
            raise OSError("the disk has gone")
        return batch(task, *position)

    monkeypatch.setattr(PhotoClassification, "batch", failing)
    assert zoo(*command, "--out=run").refused("the disk has gone", "checkpoint of step 2")
    assert "Resuming at step 2" in zoo(*command, "--out=run", "--resume").err
    for name in ("model.safetensors", "metrics.jsonl"):
        assert Path("run", name).read_bytes() == Path("whole", name).read_bytes()


def test_the_first_release_knew_pictures_by_their_names(photo_run):
    """Its checkpoints hold this digest, and must still resume."""
    config = RunFolder(photo_run[0]).read_config()
    digest = make_task(config, photo_run[0]).dataset_info(True).former_digest
    assert digest == "dc8c91be6d77df3b0163efcf714c40f1005fdc5676de376a4eef820c689a5028"


def test_a_damaged_picture_leaves_the_others_their_results(zoo, photo_run, photos, monkeypatch):
    (photos / "val/red/1.jpg").write_text("<html>")
    outcome = zoo("predict", photo_run[0], photos / "val/red", "--json")
    first, damaged, last = json.loads(outcome.out)["predictions"]
    assert (first["top"][0]["class"], last["top"][0]["class"]) == ("red", "red")
    assert (outcome.code, "1.jpg is not a picture" in damaged["error"]) == (1, True)
    for piped in ((picture := photos / "val/blue/0.jpg").read_bytes(), bytes(picture)):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(piped)))
        assert ": blue " in zoo("predict", photo_run[0], "-").out


@pytest.mark.parametrize("same_classes", [True, False])
def test_fine_tuning_keeps_the_head_only_for_the_same_classes(
    zoo, photo_recipe, photo_run, photos, same_classes
):
    for folder in photos.glob("*/red") if not same_classes else ():
        folder.rename(folder.with_name("rose"))
    optimizer = "name=sgd", "momentum=0.9", "nesterov=true", "weight_decay=5e-4"
    as_before = [f"--set=optimizer.all.{each}" for each in optimizer] + ["--set=data.mixup=0.2"]
    start = "--from", photo_run[0], "--data", photos, "--steps", 1, "--lr", 0, *as_before
    result = zoo("train", photo_recipe, *start, "--out", "tuned", "--json").json
    before, after = (
        safetensors.numpy.load_file(f"{run}/model.safetensors") for run in (photo_run[0], "tuned")
    )
    np.testing.assert_array_equal(before["layer4.0.conv2.weight"], after["layer4.0.conv2.weight"])
    assert np.array_equal(before["fc.weight"], after["fc.weight"]) == same_classes
    assert ("initial_val_loss" in result) == same_classes


def test_what_is_for_other_models_is_refused(zoo, photo_run, photos):
    run = photo_run[0]
    assert zoo("generate", run, "Hello").refused("not a language model")
    assert zoo("export", run, "--out", "model.gguf").refused("only language models")
    assert zoo("train", "bert", "--from", run, "--dry-run").refused(
        "is a ResNet", "trains encoders"
    )
    assert zoo("predict", run, photos / "val/red/0.jpg", "--passage", "x").refused("--passage")


@pytest.mark.usefixtures("with_hub")
@pytest.mark.parametrize(
    "name", ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k", "microsoft/resnet-50"]
)
def test_published_models(zoo, real_data, name):
    """imagenet-sample/ holds photos, each named for its class's WordNet id and then anything."""
    paths, folder = sorted(real_data("imagenet-sample").glob("*.JPEG")), hub.resolve(name)
    pictures = [Image.open(path).convert("RGB") for path in paths]
    if name.startswith("timm"):
        theirs = timm_model(folder)
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
        images = torch.stack([transform(picture) for picture in pictures])
    else:
        whole = transformers.ResNetForImageClassification.from_pretrained(folder)
        processor = transformers.AutoImageProcessor.from_pretrained(folder)
        images = processor(pictures, return_tensors="pt").pixel_values
        theirs = lambda batch: whole(batch).logits  # noqa: E731
    model, parts = engine.jit(library.load(name)), images.split(10)
    with torch.no_grad(), engine.no_grad():
        expected = torch.cat([theirs(part) for part in parts]).numpy()
        logits = np.concatenate([model(engine.tensor(part.numpy())).numpy() for part in parts])
    ids = imagenet.class_ids((), 1000)
    found = zoo("predict", name, *paths, "--json").json["predictions"]
    names, guesses = imagenet.class_names(ids), expected.argmax(1)
    same = sum(each["top"][0]["class"] == names[n] for each, n in zip(found, guesses, strict=True))
    right = sum(path.name.startswith(ids[n]) for path, n in zip(paths, guesses, strict=True))
    error = np.abs(logits - expected).max()
    print(f"{name}: logits within {error:.1e}; of {len(paths)}, {same} the same, {right} right")
    assert error < 1e-3
    assert logits.argmax(1).tolist() == guesses.tolist()
    assert same == len(paths)


def test_an_export_keeps_its_runs_white_level(zoo, photo_run):
    shutil.copytree(photo_run[0], "run")
    settings = Path("run/config.toml")
    settings.write_text(settings.read_text().replace("white_level = 0.0", "white_level = 4095.0"))
    Image.fromarray(np.full((32, 32), 3000, np.uint16)).save("deep.png")
    assert zoo("export", "run", "--out=exported").code == 0
    ours, wanted = (zoo("predict", name, "deep.png", "--json").json for name in ("exported", "run"))
    assert ours == wanted
    assert timm_model("exported").num_classes == len(library.load("run").config.labels)
