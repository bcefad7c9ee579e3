"""ViT, DINOv2, ConvNeXt and ResNet's variants, against transformers and timm."""

import json
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image

import engine
import zoo as library
from tests.zoo.agreement import assert_close, assert_same_gradients, usually
from tests.zoo.images import samples
from zoo import hub
from zoo.data.images.loader import Framing, centre_crops
from zoo.models import FAMILIES, families_of
from zoo.models.images import convnext, resnet, vit_settings

KINDS = [*samples.TRANSFORMERS, *samples.TIMM]
TIMM_CLASSES = {
    "ResNet": resnet._TIMM,
    "ConvNext": convnext._TIMM,
    "ViT": vit_settings.ViTConfig.TIMM_CLASS,
    "Dinov2": vit_settings.Dinov2Config.TIMM_CLASS,
}


def images(size=samples.SIZE):
    return np.random.default_rng(0).normal(size=(2, 3, size, size)).astype(np.float32)


def pixels_for(config, paths):
    framing = Framing(config.image_size, config.interpolation, config.crop)
    crops = centre_crops(replace(framing, crop_mode=config.crop_mode), paths) / 255
    return ((crops - config.mean) / config.deviation).transpose(0, 3, 1, 2).astype(np.float32)


def check_outputs_and_export(zoo, kind, classes, size=samples.SIZE, **changes):
    expected = samples.outputs_of(samples.save("saved", kind, classes, **changes), images(size))
    with engine.no_grad():
        assert_close(library.load("saved")(engine.tensor(images(size))), expected)
    assert zoo("export", "saved", "--out", "out").code == 0
    assert_close(samples.outputs_of(samples.load("out", kind, classes), images(size)), expected)


@pytest.mark.parametrize(
    ("kind", "classes"),
    usually(product(KINDS, [3, 0]), ("vit", 3)),
)
def test_a_model_gives_its_librarys_outputs_and_goes_back(zoo, kind, classes):
    check_outputs_and_export(zoo, kind, classes, 20 if kind == "resnet18d" else samples.SIZE)


@pytest.mark.exhaustive
def test_dinov2s_gated_layer(zoo):
    check_outputs_and_export(zoo, "dinov2", 3, use_swiglu_ffn=True)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["vit", "dinov2", "convnext", "resnet18d"])
def test_gradients_are_the_librarys(kind):
    reference, model = samples.save("saved", kind), library.load("saved")
    expected = samples.outputs_of(reference, images())
    assert_same_gradients(model, model(engine.tensor(images())), reference, expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["vit", "dinov2", "vit_small_patch16_224", "convnext_tiny"])
def test_an_export_with_new_classes_and_size_computes_and_sees_alike(kind, rng):
    samples.save("saved", kind)
    source = library.load("saved")
    config = source.config.with_image_size(40).with_classes(("cat", "dog", "eel"))
    source.config = config
    library.save(source, "out")
    Image.fromarray(rng.integers(0, 256, (45, 62, 3), np.uint8)).save("a.png")
    reference, ours = samples.load("out", kind), pixels_for(config, ["a.png"] * 2)
    if kind in samples.TIMM:
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(reference))
        theirs = transform(Image.open("a.png"))
    else:
        processor = transformers.AutoImageProcessor.from_pretrained("out", backend="pil")
        theirs = processor(Image.open("a.png")).pixel_values[0]
    assert_close(ours[0], theirs)
    with engine.no_grad():
        assert_close(source(engine.tensor(ours)), samples.outputs_of(reference, ours))
    assert hub.read_config(Path("out")).labels == config.labels


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", families_of("image"))
def test_each_of_timms_architectures_has_its_weights_shapes(family):
    for name in TIMM_CLASSES[family].architectures:
        with torch.device("meta"):
            theirs = timm.create_model(name)
        table = {"architecture": name, "pretrained_cfg": theirs.pretrained_cfg}
        config = FAMILIES[family].config.from_hub(json.loads(json.dumps(table)))
        names = FAMILIES[family].weight_names(config)
        ours = {names.tensor(n): t.shape for n, t in hub.outline(config).state_dict().items()}
        assert ours == {n: tuple(t.shape) for n, t in theirs.state_dict().items()}, name
        assert config.to_hub()["architecture"] == name


@pytest.mark.exhaustive
def test_stochastic_depth_drops_whole_examples():
    samples.save("saved", "dinov2", 0, drop_path_rate=0.5)
    engine.manual_seed(0)
    with engine.no_grad():
        found = library.load("saved").train()(engine.tensor(images()[:1].repeat(64, 0))).numpy()
    assert len(np.unique(found.round(4), axis=0)) == 4  # Either of two branches, or both, or none.


@pytest.mark.parametrize(
    ("table", "key"),
    [
        ({"model_type": "vit", "image_size": [32, 48]}, "image_size"),
        ({"model_type": "vit", "head_dim": 8}, "head_dim"),
        ({"model_type": "vit", "architectures": ["ViTForMaskedImageModeling"]}, "architectures"),
        ({"model_type": "dinov2", "mlp_ratio": "4"}, "mlp_ratio"),
        ({"model_type": "convnext", "num_channels": 1}, "num_channels"),
        ({"model_type": "convnext", "num_stages": 3}, "num_stages"),
        ({"architecture": "vit_base_patch16_clip_224"}, "vit_base_patch16_clip_224"),
        ({"architecture": "vit_base_patch16_224", "model_args": {"qk_norm": True}}, "qk_norm"),
        ({"architecture": "vit_base_patch16_224", "global_pool": "map"}, "global_pool"),
        ({"architecture": "convnext_tiny", "model_args": {"use_grn": True}}, "use_grn"),
    ],
)
def test_other_settings_are_refused_by_name(tmp_path, table, key):
    (tmp_path / "config.json").write_text(json.dumps(table))
    with pytest.raises(library.ZooError, match=key):
        library.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "auto"),
    [
        ("google/vit-base-patch16-224", transformers.AutoModelForImageClassification),
        ("facebook/dinov2-small", transformers.AutoModel),
    ],
)
def test_published_models_see_and_compute_as_in_transformers(with_hub, real_data, name, auto):
    paths = sorted(map(str, real_data("imagenet-sample").rglob("*.JPEG")))[:4]
    model, reference = library.load(name), auto.from_pretrained(name)
    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    theirs = np.stack(processor([Image.open(path).convert("RGB") for path in paths]).pixel_values)
    assert_close(ours := pixels_for(model.config, paths), theirs)
    with engine.no_grad(), torch.no_grad():
        outputs, expected = model(engine.tensor(ours)), samples.outputs_of(reference, theirs)
    print(f"{name}: within {abs(outputs.numpy() - expected.numpy()).max():.1e}")
    assert_close(outputs, expected)
