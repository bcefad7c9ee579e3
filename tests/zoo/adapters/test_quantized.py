"""An adapter that was trained over quantized weights is loaded over those."""

import json
import shutil
import warnings
from pathlib import Path

import pytest

import engine
import zoo as library
from tests.zoo.adapters.test_runs import LLAMA, train_on_text
from tests.zoo.agreement import assert_close, usually
from tests.zoo.conftest import invoke
from tests.zoo.language import references
from zoo import ZooError, hub, lora
from zoo.devices.placement import Placement
from zoo.loading import load_language
from zoo.loading.switched import read_switched
from zoo.quantize.models import packed_matrices

NOTE = "base_quantization.json"


def logits(name, **how):
    return LLAMA.outputs(library.load(name, **how))


def export(source, out):
    outcome = invoke("export", source, "--adapter", "--out", out)
    assert outcome.code == 0, outcome.err
    return outcome


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """A folder with a `base`, a `run` over it in NF4, and that run's `adapter`."""
    folder = tmp_path_factory.mktemp("qlora")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16}
        references.save(references.llama_config(num_hidden_layers=1, **sizes), "base")
        train_on_text("base", "run", "--lora=2", "--quantize=nf4")
        export("run", "adapter")
    return folder


def test_an_adapter_gives_its_runs_logits(zoo, shared):
    adapter, expected = shared / "adapter", logits(shared / "run")
    assert json.loads((adapter / NOTE).read_text()) == {"format": 1, "quantize": "nf4"}
    assert "zoo's `nf4`" in (adapter / "README.md").read_text()
    model = load_language(adapter)[0]
    assert packed_matrices(model)
    assert_close(LLAMA.outputs(model), expected)
    export(adapter, "again")
    assert zoo("export", adapter, "--out=whole").code == 0
    library.save(model, "saved", adapter_of=shared / "base")
    for name in (adapter, "again", "whole", "saved"):
        assert_close(logits(name), expected)


def test_peft_and_a_folder_with_no_note_take_the_base_as_it_is(shared):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Unexpected keyword")
        theirs = LLAMA.under_peft(shared / "base", shared / "adapter")
    assert abs(theirs - logits(shared / "run")).max() > 0.5
    shutil.copytree(shared / "adapter", "older", ignore=shutil.ignore_patterns(NOTE))
    assert_close(logits("older"), theirs)
    assert_close(logits(shared / "adapter", quantize="none"), theirs)
    assert_close(logits(shared / "adapter", quantize="int8"), logits("older", quantize="int8"), 0)


@pytest.mark.parametrize(
    ("note", "words"),
    [({"format": 2}, "Upgrade zoo"), ({"format": 1, "quantize": ["nf3"]}, "must be one of")],
)
def test_a_note_that_is_not_understood_is_refused(shared, note, words):
    shutil.copytree(shared / "adapter", "adapter")
    Path("adapter", NOTE).write_text(json.dumps(note))
    with pytest.raises(ZooError, match=words):
        library.load("adapter")


def test_an_adapter_that_was_made_in_code_has_its_packing(shared):
    model = lora.adapt(library.load(shared / "base", quantize="nf4"), 2, 4)
    library.save(model, "adapter", adapter_of=shared / "base")
    assert_close(logits("adapter"), LLAMA.outputs(model))


def test_from_the_hub_a_base_needs_room_only_as_it_is_packed(shared, hub_server, monkeypatch):
    shutil.copytree(shared / "adapter", "adapter")
    references.edit_json(Path("adapter/adapter_config.json"), base_model_name_or_path="me/whole")
    for name, folder in {"me/q": Path("adapter"), "me/whole": shared / "base"}.items():
        hub_server.models[name] = {x.name: x.read_bytes() for x in folder.iterdir()}
    room = hub.count_bytes(hub.read_config(shared / "base"), engine.float32, "nf4")
    monkeypatch.setattr(Placement, "memory", lambda self: (room, room))
    assert_close(logits("me/q"), logits(shared / "run"))


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["int8", "int4", "q4_0"])
def test_every_kind_is_rounded_as_in_the_run(shared, kind):
    train_on_text(shared / "base", "run", "--lora=2", f"--quantize={kind}")
    export("run", "adapter")
    assert_close(LLAMA.outputs(load_language("adapter")[0]), logits("run"))


@pytest.mark.parametrize("source", usually(["run", "adapter"], "run"))
def test_later_stages_keep_the_packing_and_what_was_learnt(shared, source):
    train_on_text(shared / source, "second", "--lora=1", "--quantize=nf4")
    export("second", "both")
    model, expected = library.load("both"), logits("second")
    assert packed_matrices(model)
    assert_close(LLAMA.outputs(model), expected)
    train_on_text("second", "still", "--lora=1", "--quantize=nf4", "--lr=0")
    assert_close(logits("still"), expected)
    train_on_text("second", "still", "--lora=1", "--quantize=nf4", "--lr=0", "--resume")


@pytest.mark.exhaustive
@pytest.mark.parametrize("source", ["first", "adapter"])
def test_a_run_that_quantized_earlier_adapters_adapts_their_model(shared, source):
    train_on_text(shared / "base", "first", "--lora=2")
    export("first", "adapter")
    train_on_text(source, "second", "--lora=2", "--quantize=nf4")
    assert "needs it" in export("second", "last").err
    assert_close(logits("last"), logits("second"))


@pytest.mark.parametrize("source", ["run", "adapter"])
def test_a_server_says_when_its_base_is_not_the_adapters(shared, source, caplog):
    given = "mine", str(shared / source), str(shared / "base")
    read_switched(*given, "nf4")
    assert not caplog.text
    read_switched(*given)
    assert "only if that has --quantize nf4" in caplog.text


def test_a_run_starts_from_the_adapter_in_another_kind(shared):
    train_on_text(shared / "adapter", "run", "--lora=1", "--quantize=int8", "--lr=0")
    assert_close(logits("run"), logits(shared / "run", quantize="int8"))


@pytest.mark.parametrize("name", ["run", "adapter"])
def test_a_merged_export_counts_no_adapter_among_its_weights(zoo, shared, name):
    counted = zoo("export", shared / name, "--out=whole", "--json").json["weights"]
    assert counted == sum(each.numel() for each in library.load("whole").parameters())
