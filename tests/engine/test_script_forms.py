"""What scripts written for PyTorch import and call around their models."""

import copy
import importlib
import pickle

import einops
import pytest
import torch

import engine
import engine.einops
from engine import distributed, nn
from engine.utils.data import DistributedSampler


def test_pytorchs_import_paths():
    for path in ("nn.parallel", "backends.cudnn", "onnx", "utils.data.distributed"):
        importlib.import_module(f"engine.{path}")
    from engine.nn.modules.batchnorm import _BatchNorm
    from engine.nn.modules.loss import _Loss
    from engine.nn.modules.utils import _pair

    assert isinstance(nn.BatchNorm2d(1), _BatchNorm) and isinstance(nn.MSELoss(), _Loss)
    assert not isinstance(nn.InstanceNorm2d(1), _BatchNorm)
    assert _pair(3) == (3, 3)
    assert engine.FloatTensor | None == None | engine.LongTensor == engine.Tensor | None
    with pytest.raises(NotImplementedError, match="state_dict"):
        engine.onnx.export(nn.ReLU())


def test_a_job_of_one_process(monkeypatch):
    distributed.init_process_group("nccl")
    assert distributed.is_available() and distributed.is_initialized()
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1), find_unused_parameters=True)
    assert list(model.state_dict()) == ["module.weight", "module.bias"]
    assert model(engine.zeros(2)).tolist() == model.module.bias.tolist()
    distributed.destroy_process_group()
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(engine.DeviceError, match="one process, not 2"):
        distributed.init_process_group()
    with pytest.raises(engine.DeviceError, match="shard"):
        nn.DataParallel(model, [0, 1])


@pytest.mark.parametrize("drop_last", [False, True])
def test_distributed_sampler(drop_last):
    for rank in range(3):
        settings = range(7), 3, rank, False, 0, drop_last
        theirs = torch.utils.data.DistributedSampler(*settings)
        assert list(DistributedSampler(*settings)) == list(theirs)


def test_buffers_by_assignment():
    module = nn.Module()
    module.kept = nn.Buffer(engine.ones(1))
    module.scratch = nn.Buffer(engine.ones(1), persistent=False)
    module = copy.deepcopy(module)
    assert (list(module.state_dict()), len(list(module.buffers()))) == (["kept"], 2)


def test_a_module_on_meta_has_no_values_until_it_is_loaded():
    with engine.device("meta"):
        huge = nn.Sequential(*(nn.Linear(2**20, 2**20) for _ in range(300)))
        small = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
        assert huge[:3](engine.tensor([[1.0]]).expand(4, 2**20)).shape == (4, 2**20)
    assert huge[0].weight.is_meta and "meta" in repr(huge[0].weight)
    for read in (huge[0].bias.tolist, huge[0].bias.cpu):
        with pytest.raises(engine.DeviceError, match="no values"):
            read()
    assert not copy.deepcopy(small).to_empty(device="cpu")[0].weight.is_meta
    real = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    with pytest.raises(engine.DeviceError, match="assign=True"):
        small.load_state_dict(real.state_dict())
    small.load_state_dict(real.state_dict(), assign=True)
    assert small[0].weight.tolist() == real[0].weight.tolist()


def test_out_and_lists():
    def program(lib):
        x, grid, grown = lib.arange(3.0), lib.zeros(2, 3), lib.empty(0)
        assert lib.add(x, 1, out=(row := grid[1])) is row
        lib.cat([x, x], out=grown)
        assert lib.ones(2, out=lib.empty(0, dtype=lib.long)).tolist() == [1, 1]
        best = lib.max(grid, 0, out=(lib.empty(3), lib.empty(3, dtype=lib.long)))
        lists = [x.clone(), grown.clone()]
        lib._foreach_mul_(lists, [2, 3])
        lib._foreach_addcmul_(lists, [x, grown], [x, grown], 0.5)
        lib._foreach_lerp_(lists, lib._foreach_neg(lists), 0.25)
        return [t.tolist() for t in (grid, grown, *best, *lists, *lib._foreach_norm(lists, 1))]

    assert program(engine) == program(torch)
    with pytest.raises(engine.GradientError, match="out="):
        engine.exp(engine.ones(1, requires_grad=True), out=engine.ones(1))
    assert pickle.loads(pickle.dumps(engine.tanh)) is engine.tanh


def test_einops():
    def program(x):
        y = einops.repeat(einops.rearrange(x, "(a b) c -> b a c", a=2), "b a c -> b (a 2) c")
        return einops.pack([einops.reduce(y, "b a c -> c b", "max"), x.T], "c *")[0].tolist()

    assert program(engine.arange(12.0).view(4, 3)) == program(torch.arange(12.0).view(4, 3))
    assert engine.einops.Rearrange("a b -> (b a)")(engine.eye(2)).tolist() == [1, 0, 0, 1]
