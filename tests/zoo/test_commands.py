"""`zoo list`, `doctor`, `eval` and `predict`, and `zoo.load`."""

import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
from typing import get_args, get_type_hints

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import typer
from PIL import Image
from safetensors.numpy import load_file, save_file

import engine
from benchmarks.reference import MnistNet
from tests.zoo import samples
from tests.zoo.language import references
from zoo import load
from zoo.base.logs import show_logs
from zoo.cli import COMMANDS, app
from zoo.cli.generating import SamplingFlags
from zoo.config.sections import FinetuneConfig, Precision
from zoo.data.images.cifar import CIFAR10
from zoo.data.images.mnist import MNIST
from zoo.data.images.pictures import read_picture
from zoo.devices.hardware import DTYPES
from zoo.quantize.kinds import KINDS

PIXELS, LABELS = samples.bars(samples.TEST_COUNT, 1)
IMAGES = ((PIXELS[:, None] / 255 - 0.1307) / 0.3081).astype(np.float32)


@pytest.fixture(scope="module")
def pytorch_logits(finished):
    model = MnistNet((4, 4, 4)).eval()
    saved = load_file(finished[0] / "model.safetensors")
    model.load_state_dict({name: torch.tensor(array) for name, array in saved.items()})
    return model(torch.tensor(IMAGES)).detach()


@pytest.mark.parametrize("argument", ["--help", "list"])
def test_help_and_list_import_nothing_heavy(argument):
    command = [sys.executable, "-X", "importtime", "-m", "zoo", argument]
    ended = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in ended.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"engine", "numpy", "rich"}
    assert "train" in ended.stdout


@pytest.mark.parametrize("name", COMMANDS)
def test_help_shows_every_flag_and_examples_that_parse(zoo, name):
    command, shown = typer.main.get_command(app).commands[name], zoo(name, "--help").out
    for each in command.params:
        assert each.help and (each.metavar or each.is_flag), each.name
        assert (each.metavar if each.param_type_name == "argument" else each.opts[0]) in shown
    examples = re.findall(rf"^    zoo {name} (.*)", shown, re.MULTILINE)
    assert examples or name == "list"
    for example in examples:
        command.make_context(name, shlex.split(example))


def test_the_list_of_commands_is_not_cut_short_and_the_version_is_shown(zoo):
    assert "...\n" not in zoo("--help").out.partition("Commands:")[2]
    assert re.fullmatch(r"zoo \d+\.\d+\.\d+\n", zoo("--version").out)


def test_list_names_the_recipes_and_a_misspelt_one_gets_an_offer(zoo):
    assert {"cifar", "mnist"} <= zoo("list", "--json").json["recipes"].keys()
    assert zoo("train", "cifar10").refused("Did you mean cifar?")


def test_a_model_or_a_run_in_the_wrong_command_gets_the_right_one(zoo, finished):
    assert zoo("train", "smollm2").refused("--from smollm2")
    assert zoo("train", finished[0]).refused("--resume --out")
    assert zoo("embed", finished[0], "a.png").refused("no published family", "zoo predict")


def test_doctor_tests_every_device_and_notices_wrong_answers(zoo, monkeypatch):
    found = zoo("doctor", "--json").json
    assert list(found["devices"]) == engine.devices()
    assert {facts["self-test"] for facts in found["devices"].values()} == {"passed"}
    assert found["missing"] == engine.missing_devices()
    monkeypatch.setattr("engine.devices", lambda: ["cpu"])
    convolve = engine.nn.functional.conv2d
    monkeypatch.setattr("engine.nn.functional.conv2d", lambda x, w: convolve(x * 1.01, w))
    outcome = zoo("doctor")
    assert outcome.code == 1
    assert "failed in fp32" in outcome.out


def test_doctor_outlives_a_driver_that_ends_its_process(zoo, monkeypatch):
    monkeypatch.setattr("engine.devices", lambda: ["cpu", "cpu:1"])
    monkeypatch.setattr("zoo.cli.doctor._APART", "import os; os._exit(70)")
    outcome = zoo("doctor")
    assert "passed" in outcome.out and "ended with the status 70" in outcome.out
    assert outcome.code == 1 and "failed on cpu:1." in outcome.err


@pytest.mark.parametrize("batch_size", [16, 1000])
def test_eval_counts_every_example_once(zoo, finished, pytorch_logits, tmp_path, batch_size):
    run = shutil.copytree(finished[0], tmp_path / "moved")
    results = zoo("eval", run, "--batch-size", batch_size, "--device", "cpu", "--json").json
    loss = F.cross_entropy(pytorch_logits, torch.tensor(LABELS).long()).item()
    assert results["examples"] == 37
    assert results["val_loss"] == pytest.approx(loss, rel=1e-4)
    assert results["accuracy"] == np.mean(pytorch_logits.argmax(1).numpy() == LABELS)
    assert results["accuracy"] == finished[1]["accuracy"]


def test_load_gives_a_model_in_eval_mode_that_agrees_with_pytorch(finished, pytorch_logits):
    model = load(finished[0], device="cpu")
    assert not model.training
    logits = model(engine.tensor(IMAGES[:16])).detach().numpy()
    np.testing.assert_allclose(logits, pytorch_logits[:16], atol=1e-4)
    assert load(finished[0], dtype="bf16").head.weight.dtype == engine.bfloat16


def test_predict_ranks_the_classes_of_each_picture(zoo, finished, pytorch_logits):
    Image.fromarray(PIXELS[0]).save("light on dark.png")
    Image.fromarray(255 - PIXELS[1]).convert("RGB").save("ink.bmp")
    arguments = ["predict", finished[0], "light on dark.png", "ink.bmp", "--device", "cpu"]
    predictions = zoo(*arguments, "--top", 2, "--json").json["predictions"]
    for prediction, logits in zip(predictions, pytorch_logits[:2], strict=True):
        shares, classes = logits.softmax(0).topk(2)
        assert [each["class"] for each in prediction["top"]] == list(map(str, classes.tolist()))
        assert [each["probability"] for each in prediction["top"]] == pytest.approx(
            shares, abs=1e-4
        )
    assert zoo(*arguments).out.startswith(f"light on dark.png: {pytorch_logits[0].argmax()} ")


def test_pictures_are_read_as_a_viewer_shows_them(tmp_path):
    plain = Image.fromarray(PIXELS[0])
    orientation = Image.Exif()
    orientation[0x0112] = 6
    plain.rotate(90).save("turned.png", exif=orientation)
    Image.fromarray(PIXELS[0].astype(np.uint16) * 257).save("deep.png")
    Image.merge("LA", [Image.new("L", plain.size), plain]).save("transparent ink.png")
    plain.convert("P").save("palette.GIF")
    plain.convert("CMYK").save("print.tiff")
    Image.fromarray(np.pad(PIXELS[0], ((0, 0), (9, 9)))).save("wide.webp", lossless=True)
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(read_picture(path, MNIST), PIXELS[:1], path.name)
    Image.new("RGB", (300, 200), (250, 120, 10)).save("photo.png")
    photo = read_picture(tmp_path / "photo.png", CIFAR10)
    assert (photo.shape, photo[:, 5, 5].tolist()) == ((3, 32, 32), [250, 120, 10])


def test_what_is_not_a_picture_is_named(zoo, finished, tmp_path):
    (tmp_path / "notes.png").write_text("hello")
    Image.fromarray(PIXELS[0]).save("cut.png")
    os.truncate("cut.png", 200)
    Image.new("1", (9000, 9000)).save("vast.png")
    for name, phrase in {
        "notes.png": "not a picture",
        "cut.png": "truncated",
        "absent.png": "No such file",
        "vast.png": "more than 80,000,000 pixels",
    }.items():
        assert zoo("predict", finished[0], name).refused(name, phrase)


def test_what_is_not_a_run_is_named(zoo, tmp_path):
    assert zoo("eval", "absent").refused("absent is not a run folder")
    assert zoo("eval", "cifar").refused("`zoo train cifar`")
    assert zoo("eval", tmp_path).refused("no config.toml")


def test_weights_that_do_not_fit_are_never_used(zoo, finished, tmp_path):
    run = shutil.copytree(finished[0], tmp_path / "copy")
    path = run / "model.safetensors"
    saved = {name: np.array(array) for name, array in load_file(path).items()}
    save_file(saved, path, {"zoo": '{"format": 2}'})
    assert zoo("eval", run).refused("format 2", "Upgrade zoo")
    saved["extra"], saved["head.weight"] = saved.pop("head.bias"), np.zeros(3, np.float32)
    save_file(saved, path)
    assert zoo("eval", run).refused("head.bias is missing", "extra is not", "shape (3,)")
    torch.save({"head.bias": torch.zeros(10)}, path)
    assert zoo("eval", run).refused("model.safetensors", "not a safetensors file")


def test_a_classifier_does_not_generate(zoo, finished):
    assert zoo("generate", finished[0], "Hello").refused("not a language model", "zoo predict")


def test_a_logged_failure_has_its_cause(capsys):
    with show_logs():
        logging.getLogger("zoo.serve").error("It failed.", exc_info=TypeError("the cause"))
    assert capsys.readouterr().err == "It failed.\nTypeError: the cause\n"


def test_help_offers_the_dtypes_and_quantizations_that_a_command_takes():
    def offered(command, flag):
        options = typer.main.get_command(app).commands[command].params
        return {*next(each.metavar for each in options if each.name == flag).split("|")}

    assert offered("train", "dtype") == {*get_args(Precision)}
    assert offered("train", "quantize") == {
        *get_args(get_type_hints(FinetuneConfig)["quantize"])
    } - {"none"}
    for command in ("generate", "chat", "eval", "embed", "serve"):
        assert offered(command, "dtype") == {"auto", *DTYPES}
        assert offered(command, "quantize") == {*KINDS, "none"}


def test_a_text_ends_before_its_first_stop(zoo):
    references.save(references.llama_config(), "model")
    command = "generate", "model", "Hello", "--seed=1", "--max-tokens=30", "--json"
    text = zoo(*command).json["text"]
    stop = re.findall("[A-Za-z]", text)[2]
    found = zoo(*command, "--stop=never said", "--stop", stop).json
    assert (found["text"], found["finish_reason"]) == (text.partition(stop)[0], "stop")
    assert SamplingFlags(*[None] * 6, False, [r"\nQ:"]).resolve(None).stops == ("\nQ:",)
    assert zoo(*command, "--stop=").refused("--stop is empty")
