"""Every encoder and image model in FAMILIES through every command, as the decoders go."""

import dataclasses
import json
import math
from pathlib import Path

import numpy as np
import pytest
import transformers
from PIL import Image

from tests.zoo.agreement import usually
from tests.zoo.conftest import invoke
from tests.zoo.images.conftest import write_photos
from zoo.models import FAMILIES, families_of

SMALL = {
    **{"layers": 1, "heads": 2, "width": 16, "hidden": 32, "patch_size": 4, "trained_size": 16},
    **{"depths": [1] * 4, "widths": [8] * 4},
}
ROWS = [("a fine film", "good"), ("a dull film", "bad")] * 10


def train(out, *flags, steps=3):
    data = ["--data=rows.jsonl"] if Path("rows.jsonl").exists() else ["--data=photos"]
    flags = *data, "--batch-size=4", "--set=eval.times=0", "--json", *flags
    results = invoke("train", "classify", "--out", out, "--steps", steps, *flags).json
    assert math.isfinite(results["val_loss"])
    return results


def example():
    return ROWS[0][0] if Path("rows.jsonl").exists() else "photos/red/0.jpg"


def probabilities(model):
    top = invoke("predict", model, example(), "--json").json["predictions"][0]["top"]
    return {each["class"]: each["probability"] for each in top}


def assert_transformers_agrees(run, folder):
    if Path("rows.jsonl").exists():
        found = transformers.pipeline("text-classification", str(folder), top_k=None)(example())[0]
    else:
        options = {"image_processor": str(folder)}
        if Path(folder, "preprocessor_config.json").exists():
            processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
            options = {"image_processor": processor}
        pipeline = transformers.pipeline("image-classification", str(folder), **options)
        found = pipeline(Image.open(example()))
    assert probabilities(run) == pytest.approx({x["label"]: x["score"] for x in found}, abs=1e-4)


@pytest.fixture(scope="module", params=usually(families_of("encoder", "image")))
def trained(request, tmp_path_factory):
    """A folder with the data, a run from scratch on it, and that run's export."""
    home, family = tmp_path_factory.mktemp("family"), FAMILIES[request.param]
    own = {field.name for field in dataclasses.fields(family.config)}
    settings = [f"--set=model.{key}={value}" for key, value in SMALL.items() if key in own]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        if family.kind == "image":
            write_photos(Path("photos"), 10)
            settings.append("--set=data.image_size=32")
        else:
            rows = (json.dumps({"text": text, "label": label}) + "\n" for text, label in ROWS)
            Path("rows.jsonl").write_text("".join(rows))
        train("run", f"--set=model.name={family.name}", *settings, "--lr=3e-3", steps=10)
        assert invoke("export", "run", "--out", "model").code == 0
    return home


@pytest.fixture(autouse=True)
def _at_home(private_cache, trained, monkeypatch):
    monkeypatch.chdir(trained)


def test_a_run_from_scratch_predicts_as_its_export_does_in_transformers():
    assert_transformers_agrees("run", "model")


@pytest.mark.exhaustive
def test_it_evaluates_and_embeds():
    data = "rows.jsonl" if Path("rows.jsonl").exists() else "photos"
    assert invoke("eval", "model", "--data", data, "--json").json["examples"] >= 20
    vectors = [invoke("embed", x, example(), "--json").json["embeddings"] for x in ("run", "model")]
    np.testing.assert_allclose(*vectors, atol=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("flags", ["--dtype=bf16", "--lora=2 --set=finetune.lora_dropout=0.1"])
def test_it_fine_tunes(flags, tmp_path):
    train(run := tmp_path / "run", "--from=model", "--lr=3e-3", *flags.split())
    assert probabilities(run) != pytest.approx(probabilities("model"), abs=1e-5)
    assert invoke("export", run, "--out", tmp_path / "out").code == 0
    assert_transformers_agrees(run, tmp_path / "out")
    if "lora" in flags:
        assert invoke("export", run, "--adapter", "--out", tmp_path / "adapter").code == 0
        assert probabilities(tmp_path / "adapter") == pytest.approx(probabilities(run), abs=1e-5)


@pytest.mark.exhaustive
def test_two_devices_train_as_one_does(tmp_path):
    flags = "--from=model", "--lora=2", "--lr=1e-3"
    one = train(tmp_path / "one", *flags)
    two = train(tmp_path / "two", *flags, "--devices=2", "--strategy=fsdp")
    assert two["val_loss"] == pytest.approx(one["val_loss"], abs=1e-3)
