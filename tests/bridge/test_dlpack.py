"""Tensors cross to PyTorch and back in place, and each library sees the other's writes in order."""

import numpy as np
import pytest
import torch

import engine

VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.permute(2, 0, 1),
    "misaligned": lambda x: x[1],
    "with gaps": lambda x: x[:, 1:, ::2].transpose(0, 2),
    "one element": lambda x: x[1, 2, 3],
}


def block(home):
    return torch.arange(30.0, device=home).view(2, 3, 5)


@pytest.mark.parametrize("name", ["float32", "bfloat16", "bool", "float8_e5m2"])
def test_memory_is_shared_both_ways(name, home):
    theirs = torch.zeros(2, 3, device=home).to(getattr(torch, name)).t()
    ours = engine.from_dlpack(theirs)
    before = ours.float() * 1
    theirs[0] = 1
    ours[2] = 1
    assert ours.dtype.name == name and not before.any()
    assert ours.float().tolist() == theirs.float().tolist() == [[1, 1], [0, 0], [1, 1]]
    back = torch.from_dlpack(ours)
    assert (back.data_ptr(), back.stride(), back.dtype) == (theirs.data_ptr(), (1, 3), theirs.dtype)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_view_crosses_in_either_direction(view, home):
    view(expected := block(home)).neg_()
    ours = engine.from_dlpack(view(theirs := block(home)))
    ours.neg_()
    assert theirs.equal(expected) and ours.tolist() == view(expected).tolist()
    ours = engine.tensor(block("cpu").tolist(), device=home)
    torch.from_dlpack(view(ours)).neg_()
    assert ours.tolist() == expected.tolist()


def test_expanded_and_empty_tensors_cross(home):
    for theirs in (block(home)[:, :1].expand(2, 4, 5), block(home)[:0]):
        assert torch.from_dlpack(engine.from_dlpack(theirs)).equal(theirs)


def test_nothing_is_copied(home):
    theirs, ours = torch.ones(1 << 20, device=home), engine.ones(1 << 20, device=home)
    engine.realize(ours)
    with engine.profile() as profile:
        shared = engine.from_dlpack(theirs)
        assert shared.sum() == engine.jit(engine.sum)(shared) == 1 << 20
        assert torch.from_dlpack(ours.detach().view(2, -1)).sum() == 1 << 20
    assert profile.peak_bytes < theirs.nbytes // 4


def test_what_was_made_earlier_keeps_its_values(home):
    ours, kept = engine.tensor([1.0, 2.0], device=home), engine.zeros(2, device=home)
    made = [ours.clone(), ours + 0]
    theirs, tail = torch.from_dlpack(ours), ours[1:]
    made += [ours.clone(), ours.flip(0).flip(0), engine.jit(engine.clone)(ours), kept.copy_(ours)]
    assert tail.tolist() == [2]
    theirs.zero_()
    assert [x.tolist() for x in made] == [[1, 2]] * 6 and tail.tolist() == [0]


def test_a_shared_weight_trains(home):
    weight = engine.nn.Parameter(engine.from_dlpack(theirs := torch.ones(2, device=home)))
    optimizer = engine.optim.SGD([weight], 0.25)

    def step():
        optimizer.zero_grad()
        (weight * weight).sum().backward()
        optimizer.step()

    for run in (step, *[engine.jit(step)] * 2):
        theirs.mul_(4)
        run()
    assert theirs.tolist() == weight.tolist() == [8, 8]


def test_a_tensor_is_lazy_again_once_the_other_is_gone(home):
    torch.from_dlpack(ours := engine.zeros(2, device=home)).add_(1)
    with engine.profile() as profile:
        result = ours + 1
    assert (profile.kernels, result.tolist()) == (0, [2, 2])


def test_numpy_shares_it_too():
    array = np.arange(6.0)
    ours = engine.from_dlpack(array[1:])
    ours.numpy()[0], np.from_dlpack(ours)[1] = 7, 8
    np.from_dlpack(ours, copy=True)[2] = 9
    assert array.tolist() == [0, 7, 8, 3, 4, 5]
    with pytest.raises(BufferError, match="reversed"):
        engine.from_dlpack(array[::-1])


@pytest.mark.parametrize("is_aside", [False, True])
def test_each_waits_for_the_others_stream(is_aside, home):
    if home == "cpu":
        pytest.skip("only a GPU has streams")
    with torch.cuda.stream(torch.cuda.Stream() if is_aside else None):
        for value in range(3):  # The first has its kernels to compile, which is a wait too.
            torch.cuda._sleep(10**8)
            ours = engine.from_dlpack(torch.full((4096, 4096), float(value), device=home))
            assert (torch.from_dlpack(ours @ ours) == value**2 * 4096).all()
