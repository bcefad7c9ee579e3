"""`load` reads what torch.save writes, and both `save` and `load` take open files."""

import argparse
import io

import numpy as np
import pytest
import torch

import engine


def saved(state, is_zip=True):
    torch.save(state, file := io.BytesIO(), _use_new_zipfile_serialization=is_zip)
    return file.getvalue()


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_checkpoint_of_pytorch_comes_back(is_zip, tmp_path):
    base = torch.arange(12.0).view(3, 4)
    tensors = {"base": base, "tied": base.detach(), "view": base.t()[1:, ::2], "none": base[:0]}
    tensors |= {"wide": base[0].expand(2, 4), "number": base[1, 1], "mask": base > 3}
    tensors |= {"bfloat16": base.bfloat16(), "long": base.long(), "p": torch.nn.Parameter(base)}
    tensors |= {"uint16": base.to(torch.uint16)} if is_zip else {}
    plain = {
        "epoch": 3,
        "best": np.float64(0.5),
        "args": argparse.Namespace(lr=0.1),
        "b": (1, None),
    }
    state = {"tensors": tensors, "model": torch.nn.BatchNorm1d(2).state_dict(), **plain}
    (path := tmp_path / "model.pt").write_bytes(saved(state, is_zip))
    found = engine.load(path, map_location="cpu")
    assert {key: found[key] for key in plain} == plain
    for name, tensor in tensors.items():
        ours = found["tensors"][name]
        assert (ours.tolist(), ours.shape) == (tensor.tolist(), tensor.shape), name
        assert ours.dtype is getattr(engine, str(tensor.dtype).removeprefix("torch."))
        assert ours.requires_grad == tensor.requires_grad
    assert found["tensors"]["tied"] is found["tensors"]["base"]
    engine.nn.BatchNorm1d(2).load_state_dict(found["model"])


@pytest.mark.parametrize("is_zip", [True, False])
def test_every_truncation_is_an_error(is_zip):
    content = saved({"x": torch.ones(40)}, is_zip)
    for length in range(0, len(content), 29):
        with pytest.raises(engine.EngineError):
            engine.load(io.BytesIO(content[:length]))


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_file_with_a_wrong_shape_is_an_error(is_zip):
    content = saved({"x": torch.ones(40)[30:37]}, is_zip)
    assert content.count(b"K\x07\x85") == 1  # the shape, (7,)
    with pytest.raises(engine.EngineError, match="damaged"):
        engine.load(io.BytesIO(content.replace(b"K\x07\x85", b"K\x11\x85")))


def test_a_whole_module_and_a_circle_are_refused():
    with pytest.raises(engine.EngineError, match=r"needs torch\.nn\.modules\.linear\.Linear"):
        engine.load(io.BytesIO(saved(torch.nn.Linear(1, 1))))
    (circle := []).append(circle)
    with pytest.raises(engine.EngineError, match="nest more than 64"):
        engine.load(io.BytesIO(saved(circle)))


def test_open_files():
    engine.save({"x": engine.ones(2), "step": 3}, file := io.BytesIO())
    file.seek(0)
    found = engine.load(file)
    assert (found["x"].tolist(), found["step"]) == ([1, 1], 3)
