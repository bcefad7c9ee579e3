"""A ResNet's pictures are prepared as its files say, also after an export."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import timm
import transformers
from PIL import Image

import zoo as library
from tests.zoo.text.texts import write
from zoo import hub
from zoo.data.images.loader import Framing, centre_crops

SQUARE = {"height": 32, "width": 32}


def describe(kind, settings):
    write(Path("model/config.json"), json.dumps({"model_type": "resnet"}))
    table = {"image_processor_type": f"{kind}ImageProcessor", **settings}
    write(Path("model/preprocessor_config.json"), json.dumps(table))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ConvNext", {}),
        ("ConvNext", {"size": 32, "do_normalize": False, "image_mean": [0.1, 0.2, 0.3]}),
        ("ConvNext", {"size": 32, "do_rescale": False, "image_mean": [120, 110, 100]}),
        ("ConvNext", {"size": 32, "rescale_factor": 1 / 127.5, "image_std": 1, "crop_pct": 1}),
        ("ViT", {"size": SQUARE}),
        ("DeiT", {"size": 40, "crop_size": SQUARE}),
        ("DeiT", {"size": 40, "do_center_crop": False}),
        ("Bit", {"size": {"shortest_edge": 37}, "crop_size": 32, "resample": 2}),
    ],
)
def test_a_picture_becomes_what_transformers_makes_of_it(kind, settings, rng):
    describe(kind, settings)
    shape = hub.read_config(Path("model"))
    processor = getattr(transformers, f"{kind}ImageProcessorPil").from_pretrained("model")
    picture = Image.fromarray(rng.integers(0, 256, (45, 62, 3), np.uint8))
    picture.save("a.png")
    framing = Framing(shape.image_size, shape.interpolation, shape.crop, crop_mode=shape.crop_mode)
    ours = (centre_crops(framing, ["a.png"])[0] / 255 - shape.mean) / shape.deviation
    wanted = processor(picture).pixel_values[0]
    np.testing.assert_allclose(ours.transpose(2, 0, 1), wanted, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "settings", "key"),
    [
        ("ConvNext", {"do_resize": False}, "do_resize"),
        ("ConvNext", {"do_center_crop": True, "crop_size": 200}, "crop_size"),
        ("ConvNext", {"image_mean": "grey"}, "image_mean"),
        ("ViT", {"size": {"height": 32, "width": 48}}, "size"),
        ("Bit", {"do_center_crop": False}, "do_center_crop"),
        ("MobileViT", {}, "image_processor_type"),
    ],
)
def test_other_ways_are_refused_by_name(kind, settings, key):
    describe(kind, settings)
    with pytest.raises(library.ZooError, match=f"preprocessor_config.json beside it, {key}"):
        hub.read_config(Path("model"))


def test_an_export_sees_as_its_source_does(zoo):
    config = transformers.ResNetConfig(depths=[1] * 4, hidden_sizes=[32] * 4, num_labels=3)
    transformers.ResNetForImageClassification(config).save_pretrained("model")
    transformers.ConvNextImageProcessorPil(size=32, do_rescale=False).save_pretrained("model")
    assert zoo("export", "model", "--out", "out").code == 0
    assert hub.read_config(Path("out")) == hub.read_config(Path("model"))
    before, after = (Path(p, "preprocessor_config.json").read_bytes() for p in ("model", "out"))
    assert after == before
    _, report = transformers.AutoModelForImageClassification.from_pretrained(
        "out", output_loading_info=True
    )
    assert not any(report.values())
    model = library.load("model")
    model.config = replace(model.config, image_size=64)
    library.save(model, "larger")
    assert not Path("larger/preprocessor_config.json").exists()


def test_timms_own_settings_survive(zoo):
    sizes = {"layers": [1] * 4, "channels": [8] * 4}
    model = timm.create_model("resnet18.a1_in1k", num_classes=2, **sizes)
    labels = {"label_names": ["b", "a"], "label_descriptions": {"a": "Ant", "b": "Bee"}}
    timm.models.save_for_hf(model, "model", labels, sizes, safe_serialization=True)
    assert zoo("export", "model", "--out", "out").code == 0
    before, after = (json.loads(Path(p, "config.json").read_text()) for p in ("model", "out"))
    assert before.items() <= after.items()
    assert timm.create_model("local-dir:out", pretrained=True).pretrained_cfg["tag"] == "a1_in1k"
