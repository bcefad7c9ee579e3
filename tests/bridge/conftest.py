import copy

import pytest
import torch
from torch.utils._pytree import tree_map_only

import zoo_torch
from zoo_torch import program


@pytest.fixture(autouse=True)
def _fresh(monkeypatch):
    torch._dynamo.reset()
    torch.manual_seed(0)
    monkeypatch.setattr(program, "_reported", set())


@pytest.fixture
def home(device):
    """PyTorch's device for the tensors."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield device if device.startswith("cuda") else "cpu"


@pytest.fixture
def agree(device, home):
    """Holds a compiled model to its eager twin: in outputs, gradients and buffers."""

    def check(model, *batches, call=lambda model, batch: model(batch), tolerance=1e-4, **options):
        twin = copy.deepcopy(model.to(home))
        options.setdefault("options", {"device": device})
        compiled = torch.compile(model, backend=zoo_torch.backend, **options)
        for batch in tree_map_only(torch.Tensor, lambda x: x.to(home), batches):
            found = []
            for module, function in ((model, compiled), (twin, twin)):
                module.zero_grad()
                output = call(function, copy.deepcopy(batch))
                output.float().sin().sum().backward()
                gradients = {name: each.grad for name, each in module.named_parameters()}
                found.append({"output": output, **gradients, **dict(module.named_buffers())})
            ours, theirs = found
            largest = max(x.abs().max().item() for x in gradients.values() if x is not None)
            for name, expected in theirs.items():
                if expected is None:
                    assert ours[name] is None, name
                    continue
                scale = largest if name in gradients else expected.abs().max().item()
                close = {"rtol": tolerance, "atol": tolerance * max(scale, 1e-3)}
                torch.testing.assert_close(
                    ours[name], expected, **close, msg=f"{name}: {{}}".format
                )

    return check
