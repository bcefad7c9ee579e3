"""Saving and loading safetensors, and what happens to files that are not sound."""

import os
import pickle
import signal

import numpy as np
import pytest
import safetensors.torch
import torch

import engine
from engine import nn
from engine.base import dtypes
from engine.base.errors import EngineError, JitError


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.safetensors"


def test_every_dtype_goes_to_pytorch_and_back(device, path):
    numbers = np.array([[0, 1, 2], [3, 100, 127]])
    state = {dtype.name: engine.tensor(numbers, dtype=dtype, device=device) for dtype in dtypes.ALL}
    engine.save(state, path)
    theirs = safetensors.torch.load_file(path)
    safetensors.torch.save_file(theirs, other := path.with_name("theirs"))
    loaded = engine.load(other, device)
    assert set(loaded) == set(state)
    for name, tensor in state.items():
        assert theirs[name].dtype is getattr(torch, name)
        assert (loaded[name].dtype, loaded[name].device) == (tensor.dtype, tensor.device)
        assert loaded[name].tolist() == theirs[name].tolist() == tensor.tolist()


def test_views_scalars_empty_and_uncomputed_tensors(device, path):
    base = engine.arange(6.0, device=device).reshape(2, 3).requires_grad_()
    state = {
        "transposed": base.t(),
        "row": base[1],
        "expanded": base[:1].expand(2, 3),
        "scalar": base.sum(),
        "empty": base[:0],
        "special/ü": engine.tensor([np.nan, -np.inf, -0.0], device=device).bfloat16(),
    }
    engine.save(state, str(path), metadata={"step": "7"})
    loaded = engine.load(str(path))
    assert safetensors.safe_open(path, "numpy").metadata() == {"step": "7"}
    for name, tensor in state.items():
        assert loaded[name].shape == tensor.shape and not loaded[name].requires_grad
        assert loaded[name].numpy().tobytes() == tensor.detach().numpy().tobytes()


def test_an_empty_state(path):
    engine.save({}, path)
    assert engine.load(path) == {}


def tied_model(device):
    model = nn.ModuleDict({"embedding": nn.Embedding(5, 3), "head": nn.Linear(3, 5, bias=False)})
    model.head.weight = model.embedding.weight
    return model.to(device)


def test_tied_weights_are_stored_once_and_stay_tied(device, path):
    source, model = tied_model(device), tied_model(device)
    engine.save(source.state_dict(), path)
    assert list(safetensors.torch.load_file(path)) == ["embedding.weight"]
    loaded = engine.load(path)
    assert loaded["head.weight"] is loaded["embedding.weight"]
    model.load_state_dict(loaded)
    assert model.head.weight is model.embedding.weight
    assert model.head.weight.tolist() == source.head.weight.tolist()


def test_clones_are_not_taken_for_ties(path):
    x = engine.ones(3)
    engine.save({"x": x, "clone": x.clone()}, path)
    loaded = engine.load(path)
    loaded["x"].zero_()
    assert loaded["clone"].tolist() == [1, 1, 1]


def test_loaded_tensors_outlive_their_file(path):
    engine.save({"x": engine.ones(5000)}, path)
    loaded = engine.load(path)
    path.write_bytes(b"")
    assert loaded["x"].tolist() == [1] * 5000


def test_a_full_disk_leaves_the_old_file(path):
    resource = pytest.importorskip("resource")
    engine.save({"x": engine.ones(3)}, path)
    large = {"x": engine.zeros(1 << 20).realize()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(EngineError, match=r"cannot write .*weights\.safetensors"):
            engine.save(large, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert os.listdir(path.parent) == [path.name] and engine.load(path)["x"].tolist() == [1, 1, 1]


def test_a_saved_file_has_the_usual_permissions(path):
    engine.save({}, path)
    (usual := path.with_name("usual")).touch()
    assert path.stat().st_mode == usual.stat().st_mode


@pytest.mark.parametrize("keep", [0, 5, 20, -1])
def test_a_truncated_file_is_named(path, keep):
    engine.save({"x": engine.ones(3)}, path)
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(EngineError, match=r"weights\.safetensors is truncated"):
        engine.load(path)


def test_a_truncated_file_is_no_pickle_though_its_length_starts_like_one(path):
    path.write_bytes((0x280).to_bytes(8, "little") + b'{"x":')
    with pytest.raises(EngineError, match="is truncated"):
        engine.load(path)


def test_missing_files_and_folders_are_named(path):
    with pytest.raises(EngineError, match=r"cannot read .*weights\.safetensors"):
        engine.load(path)
    with pytest.raises(EngineError, match="give the path of a"):
        engine.load(path.parent)
    with pytest.raises(EngineError, match="check that its folder exists"):
        engine.save({}, path / "inner")


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(
    "write", [torch.save, lambda value, path: path.write_bytes(pickle.dumps(value))]
)
def test_a_pickle_is_refused_and_not_run(path, write):
    write(MakesFolder(witness := path.with_name("witness")), path)
    with pytest.raises(EngineError, match="is a pickle"):
        engine.load(path)
    assert not witness.exists()


def test_a_foreign_dtype_and_a_broken_tie_are_named(path):
    safetensors.torch.save_file({"x": torch.zeros(2, dtype=torch.complex64)}, path)
    with pytest.raises(EngineError, match=r"x in .* has the dtype C64"):
        engine.load(path)
    safetensors.torch.save_file({"x": torch.zeros(2)}, path, {"engine.tied.v1": '{"y": "z"}'})
    with pytest.raises(EngineError, match="tied tensors"):
        engine.load(path)


def test_a_checkpoint_with_an_optimizer_and_numbers_comes_back(path):
    state = {"w": engine.ones(2), "optimizer": {"state": {0: {"m": engine.zeros(1)}}}}
    engine.save({**state, "groups": [{"betas": (0.9, 1e-8), "name": None}], "epoch": 3}, path)
    found = engine.load(path, map_location="cpu", weights_only=False)
    assert (found["w"].tolist(), found["optimizer"]["state"][0]["m"].tolist()) == ([1, 1], [0])
    assert (found["groups"], found["epoch"]) == ([{"betas": (0.9, 1e-8), "name": None}], 3)
    safetensors.torch.save_file({"x": torch.zeros(2)}, path, {"engine.nested.v2": "{}"})
    with pytest.raises(engine.EngineError, match="newer version"):
        engine.load(path)


def test_what_cannot_be_saved_is_named(path):
    with pytest.raises(TypeError, match=r"a\.0 is a set"):
        engine.save({"a": [set()]}, path)
    with pytest.raises(TypeError, match="the state is a set"):
        engine.save(set(), path)
    with pytest.raises(TypeError, match="the metadata"):
        engine.save({}, path, {"step": 3})
    with pytest.raises(JitError, match="saving tensors"):
        engine.jit(lambda x: engine.save({"x": x}, path))(engine.ones(1))
    assert not os.listdir(path.parent)


def test_equal_states_give_equal_bytes(path):
    metadata = {f"key {number}": 'é "\\ \n \x01 \x7f \u2028 😀' for number in range(8)}
    contents = set()
    for _ in range(4):
        engine.save({"a": (ones := engine.ones(3)), "tied": ones, "b": ones + 1}, path, metadata)
        contents.add(path.read_bytes())
    assert len(contents) == 1
    with safetensors.safe_open(path, "pt") as file:
        assert file.metadata().items() >= metadata.items()
        assert file.get_tensor("b").tolist() == [2, 2, 2]
