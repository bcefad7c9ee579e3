"""A LoRA run's folder, its adapter and its card."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file

import zoo as library
from tests.zoo.adapters.conftest import Base, peft_adapter
from tests.zoo.agreement import assert_close
from tests.zoo.conftest import invoke
from tests.zoo.images.conftest import write_photos
from zoo.runs import base_model
from zoo.runs.folder import RunFolder

LLAMA = Base("llama")
CARD = "---\nlicense: mit\nlanguage: [en]\nbase_model: another/one\n---\n# The base"
LABELS = "good", "<img src=x>", "[a](b)`|"


def train_on_text(source, out, *more):
    Path("book.txt").write_text("The river runs down to the sea. " * 12)
    flags = "--data=book.txt --steps=2 --context=16 --batch-size=2 --set=eval.samples=0 --lr=0.05"
    outcome = invoke("train", "sft", "--from", source, "--out", out, *flags.split(), *more)
    assert outcome.code == 0, outcome.err


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A folder with `base`, in bfloat16, and a `run` over it. Tests must not change them."""
    folder = tmp_path_factory.mktemp("lora")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        LLAMA.save("base")
        LLAMA.theirs("base").to(torch.bfloat16).save_pretrained("base")
        Path("base/README.md").write_text(CARD)
        settings = "lora_dropout=0.1", "lora_rslora=true", 'lora_layers=["q_proj","down_proj"]'
        train_on_text("base", "run", "--lora=2", *(f"--set=finetune.{each}" for each in settings))
    return folder


def test_a_runs_adapter_gives_its_logits_in_peft(zoo, trained):
    result = zoo("export", trained / "run", "--adapter", "--out", "adapter", "--json").json
    expected = LLAMA.outputs(library.load(trained / "run"))
    assert abs(expected - LLAMA.outputs(library.load(trained / "base"))).max() > 0.1
    assert_close(LLAMA.under_peft(trained / "base", "adapter"), expected)
    assert_close(LLAMA.outputs(library.load("adapter")), expected)
    settings = json.loads(Path("adapter/adapter_config.json").read_text())
    assert (settings["lora_dropout"], settings["use_rslora"]) == (0.1, True)
    assert settings["target_modules"] == ["q_proj", "down_proj"]
    tensors = load_file("adapter/adapter_model.safetensors").values()
    assert result["weights"] == sum(each.numel() for each in tensors)
    assert zoo("export", trained / "base", "--adapter", "--out", "x").refused("--lora")


def test_an_adapter_includes_those_that_its_run_began_with(zoo, trained):
    shutil.copytree(trained / "run", "first")
    train_on_text("first", "second", "--lora=3", '--set=finetune.lora_layers=["q_proj","up_proj"]')
    assert zoo("export", "second", "--adapter", "--out", "both").code == 0
    expected = LLAMA.outputs(library.load("second"))
    assert abs(expected - LLAMA.outputs(library.load("first"))).max() > 0.1
    assert_close(LLAMA.under_peft(trained / "base", "both"), expected)
    settings = json.loads(Path("both/adapter_config.json").read_text())
    assert settings["base_model_name_or_path"] == str(trained / "base")

    assert zoo("train", "--resume", "--out", "first", "--steps", 3).code == 0
    assert zoo("export", "second", "--adapter", "--out", "x").refused("has changed since")
    shutil.rmtree("first")
    assert zoo("export", "second", "--adapter", "--out", "x").refused("Leave out --adapter")


@pytest.mark.exhaustive
def test_three_stages_make_one_adapter(zoo):
    LLAMA.save("base")
    train_on_text("base", "first", "--lora=2")
    assert zoo("export", "first", "--adapter", "--out", "adapter").code == 0
    train_on_text("adapter", "second", "--lora=2")
    train_on_text("second", "third", "--lora=1")
    assert zoo("export", "third", "--adapter", "--out", "all").code == 0
    assert_close(LLAMA.under_peft("base", "all"), LLAMA.outputs(library.load("third")))


def test_a_run_keeps_its_base_as_it_came_and_apart_from_changes(trained):
    kept, source = (trained / each / "model.safetensors" for each in ("run/base", "base"))
    assert kept.read_bytes() == source.read_bytes()
    assert not kept.samefile(source)


@pytest.mark.parametrize("place", ["snapshots/0123", "read-only"])
def test_files_that_never_change_are_shared(trained, place):
    source = shutil.copytree(trained / "base", Path(place))
    if place == "read-only":
        (source / "model.safetensors").chmod(0o444)
    base_model.keep(source, Path("kept"))
    assert Path("kept/model.safetensors").samefile(source / "model.safetensors")


@pytest.mark.exhaustive
def test_a_damaged_base_is_found_and_written_again(zoo, trained):
    run, expected = shutil.copytree(trained / "run", Path("run")), library.load(trained / "run")
    with (run / "base/model.safetensors").open("r+b") as file:
        file.seek(-2, 2)
        file.write(b"\1\1")
    assert zoo("generate", run, "Hi").refused("checksums", "--resume")
    shutil.rmtree(run / "base")
    assert zoo("train", "--resume", "--out", run).code == 0
    assert_close(LLAMA.outputs(library.load(run)), LLAMA.outputs(expected), 0)


def test_a_card_names_the_licence_and_no_path(zoo, trained):
    for flags, name in (([], "transformers"), (["--adapter"], "peft")):
        assert zoo("export", trained / "run", "--out", name, *flags).code == 0
        card = ModelCard.load(Path(name, "README.md"))
        assert card.data.to_dict().items() >= {"library_name": name, "license": "mit"}.items()
        assert card.data.base_model is None
        assert "`book.txt`" in card.text
        assert "`val_loss`" in card.text
        assert "`lr`" not in card.text
        assert str(trained) not in card.content
        assert Path(name, "BASE_MODEL_CARD.md").read_text() == CARD


def test_a_card_credits_a_published_data_set_and_gives_the_template(zoo, trained):
    folder = RunFolder(Path(shutil.copytree(trained / "run", "run")))
    config = folder.read_config()
    data = replace(config.data, path="hf://datasets/me/films@abc", template="{title}: {plot}")
    folder.write_config(replace(config, data=data))
    assert zoo("export", "run", "--adapter", "--out=adapter").code == 0
    card = ModelCard.load(Path("adapter/README.md"))
    assert card.data.datasets == ["me/films"]
    assert "`me/films@abc`" in card.text
    assert "{title}: {plot}" in card.text


def test_a_published_base_is_named_by_its_id(trained):
    library.save(library.load(trained / "run"), "adapter", adapter_of="smollm2@v1")
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    settings = json.loads(Path("adapter/adapter_config.json").read_text())
    assert (settings["base_model_name_or_path"], settings["revision"]) == (name, "v1")
    assert ModelCard.load(Path("adapter/README.md")).data.base_model == name


@pytest.mark.exhaustive
@pytest.mark.parametrize("flags", [[], ["--lora=2"], ["--lora=2", "--quantize=int8"]])
def test_a_run_starts_from_an_adapter(flags):
    expected = peft_adapter(LLAMA)
    train_on_text("adapter", "run", "--lr=0", *flags)
    shutil.rmtree("base")
    assert_close(LLAMA.outputs(library.load("run")), expected, 0.05 if flags[1:] else 1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["distilbert", "vit", "resnet"])
def test_a_classifier_trains_its_head_beside_its_adapters(zoo, kind):
    (base := Base(kind)).save("base")
    rows = (json.dumps({"text": "a film", "label": label}) + "\n" for label in LABELS * 4)
    Path("rows.jsonl").write_text("".join(rows))
    data = "rows.jsonl" if kind == "distilbert" else write_photos(Path("photos"), 4)
    flags = "--lora=2", "--steps=2", "--batch-size=4", "--lr=0.02", "--out=run"
    outcome = zoo("train", "classify", "--from=base", "--data", data, *flags)
    assert outcome.code == 0, outcome.err
    model = library.load("run")
    shutil.rmtree("base")
    assert "is gone" in zoo("export", "run", "--adapter", "--out", "adapter").err
    classes = len(model.config.labels)
    assert_close(base.under_peft("run/base", "adapter", classes), base.outputs(model))
    given = "a film" if kind == "distilbert" else next(data.rglob("*.jpg"))
    found = [zoo("predict", name, given, "--json").json for name in ("run", "adapter")]
    assert found[0] == found[1]
    if kind == "distilbert":
        assert "`<img src=x>`, `` [a](b)`| ``, `good`" in Path("adapter/README.md").read_text()


@pytest.mark.exhaustive
def test_from_the_hub_to_an_adapter_on_the_hub(zoo, hub_server):
    def publish(name, folder):
        hub_server.models[name] = {file.name: file.read_bytes() for file in Path(folder).iterdir()}

    LLAMA.save("base")
    publish("me/base", "base")
    train_on_text("me/base", "run", "--lora=2")
    assert Path("run/base/model.safetensors").stat().st_nlink == 2
    assert zoo("export", "run", "--adapter", "--out", "adapter").code == 0
    assert ModelCard.load(Path("adapter/README.md")).data.base_model == "me/base"
    publish("me/adapter", "adapter")
    hub_server.models["me/base@old"] = hub_server.models["me/base"]
    hub_server.models["me/base"] = {"config.json": b"{}"}  # The adapter keeps to its commit.
    assert_close(LLAMA.outputs(library.load("me/adapter")), LLAMA.outputs(library.load("run")))
