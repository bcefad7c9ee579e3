"""The optimizers against PyTorch's, step by step."""

import copy

import numpy as np
import pytest
import timm.optim
import torch

import engine
from engine import optim

CASES = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01, "nesterov": True}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "dampening": 0.3, "maximize": True}),
    ("Adam", {"lr": 0.01, "weight_decay": 0.1}),
    ("Adam", {"lr": 0.01, "betas": (0.0, 0.9), "amsgrad": True, "maximize": True}),
    ("AdamW", {"lr": 0.01, "fused": True}),
    ("RMSprop", {"momentum": 0.5, "centered": True, "weight_decay": 0.1}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5}),
    ("Adadelta", {"lr": 10.0, "maximize": True}),
    ("Muon", {"lr": 0.02}),
    ("Muon", {"lr": 0.02, "nesterov": False, "ns_steps": 3, "adjust_lr_fn": "match_rms_adamw"}),
]
START, *GRADIENTS = np.random.default_rng(0).standard_normal((6, 12, 8), np.float32)


def make(name, arguments, start=START):
    weight = engine.nn.Parameter(engine.tensor(start))
    optimizer = getattr(optim, name)([weight], **arguments)

    def step(gradient, skip=None):
        weight.grad = gradient
        optimizer.step(skip=skip)
        optimizer.zero_grad()

    return weight, optimizer, step


def values(tensor):
    return np.array(tensor.detach().float().numpy())


@pytest.mark.parametrize("jitted", [False, True])
@pytest.mark.parametrize(("name", "arguments"), CASES)
def test_follows_pytorch_while_the_rate_changes(name, arguments, jitted):
    weight, optimizer, step = make(name, arguments)
    step = engine.jit(step) if jitted else step
    expected = torch.nn.Parameter(torch.tensor(START))
    oracle = getattr(torch.optim, name)([expected], **arguments)
    for gradient in GRADIENTS:
        step(engine.tensor(gradient))
        expected.grad = torch.tensor(gradient)
        oracle.step()
        for each in (optimizer, oracle):
            each.param_groups[0]["lr"] *= 0.7
        moved = values(expected) - START
        tolerance = (0.06 if name == "Muon" else 1e-4) * np.abs(moved).max()  # Muon is bf16.
        np.testing.assert_allclose(values(weight) - START, moved, atol=tolerance)


@pytest.mark.parametrize("start", [START, 0 * START], ids=["random", "zeros"])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("LARS", {"lr": 2.0, "momentum": 0.9, "weight_decay": 0.01}),
        ("LARS", {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
        ("LAMB", {"lr": 0.01}),
        ("LAMB", {"lr": 0.01, "weight_decay": 0.0, "always_adapt": True}),
    ],
)
def test_layerwise_optimizers_follow_timm(name, arguments, start):
    weight, _, step = make(name, arguments, start)
    step, expected = engine.jit(step), torch.nn.Parameter(torch.tensor(start))
    unclipped = {"max_grad_norm": None} if name == "LAMB" else {}
    oracle = getattr(timm.optim, name.capitalize())([expected], **arguments, **unclipped)
    for gradient in GRADIENTS:
        step(engine.tensor(gradient))
        expected.grad = torch.tensor(gradient)
        oracle.step()
        moved = values(expected) - start
        np.testing.assert_allclose(values(weight) - start, moved, atol=2e-4 * np.abs(moved).max())


@pytest.mark.usefixtures("cold")
def test_new_settings_take_effect_under_jit_and_only_switches_compile():
    weight, optimizer, step = make("SGD", {"lr": 0.5})
    step, ones = engine.jit(step), engine.tensor(np.ones_like(START))
    step(ones)
    step(ones)
    optimizer.param_groups[0]["lr"] = 0.25
    with engine.profile() as profile:
        step(ones)
    assert profile.compiled == 0
    np.testing.assert_allclose(values(weight), START - 1.25, atol=1e-6)
    optimizer.param_groups[0]["momentum"] = 0.5
    for _ in range(3):
        step(ones)
    np.testing.assert_allclose(values(weight), START - 1.25 - 0.25 * (1 + 1.5 + 1.75), atol=1e-6)


def test_a_skipped_step_leaves_no_trace():
    weight, _, step = make("AdamW", {"lr": 0.01})
    step = engine.jit(step)
    step(engine.tensor(START * np.inf), engine.tensor(True))
    np.testing.assert_array_equal(values(weight), START)
    step(engine.tensor(GRADIENTS[0]), engine.tensor(False))
    plain, _, plain_step = make("AdamW", {"lr": 0.01})
    plain_step(engine.tensor(GRADIENTS[0]))
    np.testing.assert_allclose(values(weight), values(plain), atol=1e-6)


def test_state_dict_continues_in_an_optimizer_that_is_already_jitted():
    weight, optimizer, step = make("AdamW", {"lr": 0.01})
    for gradient in GRADIENTS[:2]:
        step(engine.tensor(gradient))
    other, other_optimizer, other_step = make("AdamW", {"lr": 5.0})
    other_step = engine.jit(other_step)
    other_step(engine.tensor(GRADIENTS[4]))
    other_optimizer.load_state_dict(optimizer.state_dict())
    with engine.no_grad():
        other.copy_(weight)
    for each in (step, other_step):
        each(engine.tensor(GRADIENTS[2]))
    np.testing.assert_allclose(values(other), values(weight), atol=1e-6)


def test_groups_have_their_own_settings_and_a_weight_listed_twice_moves_twice():
    tied, other, unused = (engine.nn.Parameter(engine.tensor(START)) for _ in range(3))
    groups = [{"params": [tied, tied]}, {"params": [other, unused], "lr": 1.0}]
    with pytest.warns(UserWarning, match="twice"):
        optimizer = optim.SGD(groups, lr=0.1)
    (tied.sum() + tied.sum() + other.sum()).backward()
    optimizer.step()
    for weight, moved in ((tied, 0.4), (other, 1.0), (unused, 0.0)):
        np.testing.assert_allclose(values(weight), START - moved, atol=1e-6)


def test_gradients_are_zeroed_in_place():
    weight, flat = engine.ones(2, requires_grad=True), engine.ones(3)
    weight.grad = flat[:2]
    optim.SGD([weight]).zero_grad(set_to_none=False)
    (3 * weight).sum().backward()
    assert flat.tolist() == [3, 3, 1]


def test_a_weight_frozen_since_the_forward_pass_gets_no_gradient():
    loss = (weight := engine.ones(1, requires_grad=True)).sum()
    weight.requires_grad_(False)
    loss.backward()
    assert weight.grad is None


def test_a_subclass_with_its_own_step_has_its_own_state():
    class Own(optim.Adam):
        def step(self):
            pass

    optimizer = Own([weight := engine.ones(1, requires_grad=True)])
    assert not optimizer.state[weight]
    optimizer.load_state_dict({**optimizer.state_dict(), "state": {0: {"count": 3}}})
    assert optimizer.state[weight] == {"count": 3}


def test_pytorchs_momentum_is_damped_when_loaded_and_widens_with_the_weight():
    model = engine.nn.PReLU(init=0)
    optimizer = optim.SGD(model.parameters(), lr=1, momentum=0.5, dampening=0.5)
    state = {0: {"momentum_buffer": engine.ones(1)}}
    optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
    model.double().weight.sum().backward()
    optimizer.step()
    assert model.weight.item() == -1
    assert optimizer.state[model.weight]["momentum_buffer"].dtype is engine.float64


def test_state_is_float32_for_bf16_weights():
    optimizer = optim.AdamW([engine.nn.Parameter(engine.tensor(START).bfloat16())])
    assert {each.dtype for each in optimizer.state_dict()["state"][0].values()} == {engine.float32}


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("SGD", {"lr": -1}, "lr must be at least 0"),
        ("SGD", {"nesterov": True}, "nesterov needs a momentum"),
        ("Adam", {"betas": (0.9, 1.0)}, "betas must be"),
        ("Muon", {}, r"not a tensor of shape \(8,\)"),
    ],
)
def test_senseless_settings_are_refused(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        make(name, arguments, START[0])


def test_moments_in_16_bits_follow_those_in_32(device):
    """Rounded to the nearest, a square that moves by a thousandth of itself would never fall."""
    found = []
    for state_dtype in (None, engine.bfloat16):
        weight = engine.zeros(4096, device=device, requires_grad=True)
        optimizer = engine.optim.AdamW([weight], state_dtype=state_dtype)
        for step in range(200):
            weight.grad = engine.full_like(weight, 1.0 if step < 10 else 0.01)
            optimizer.step()
        square = optimizer.state[weight]["exp_avg_sq"]
        assert square.dtype == (state_dtype or engine.float32)
        found.append([square.float().mean().item(), weight.mean().item()])
    assert found[1] == pytest.approx(found[0], 0.01)


def started_afresh(library, weight, optimizer, step):
    start = optimizer.state_dict()
    step()
    optimizer.load_state_dict(start)


def swapped_and_back(library, weight, optimizer, step):
    step()
    early = copy.deepcopy(optimizer.state_dict())
    step()
    late = optimizer.state_dict()
    optimizer.load_state_dict(early)
    step()
    optimizer.load_state_dict(late)


def loaded_with_plain_values(library, weight, optimizer, step):
    step()
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][0].update(step=7, visits=3)
    saved["param_groups"][0]["decoupled_weight_decay"] = False
    optimizer.load_state_dict(saved)
    assert optimizer.state[weight]["visits"] == 3


def resized(library, weight, optimizer, step):
    weight.data = library.tensor(START)


@pytest.mark.parametrize("jits", [False, True])
@pytest.mark.parametrize(
    "handle", [started_afresh, swapped_and_back, loaded_with_plain_values, resized]
)
def test_state_that_a_program_handles_itself(handle, jits):
    def trained(library):
        weight = library.nn.Parameter(library.tensor(START[:1]))
        optimizer = library.optim.AdamW([("weight", weight)], lr=0.3, weight_decay=0.5)

        def step():
            optimizer.zero_grad()
            weight.square().sum().backward()
            optimizer.step()

        step = engine.jit(step) if jits and library is engine else step
        handle(library, weight, optimizer, step)
        for _ in range(2):
            step()
        assert optimizer.param_groups[0]["param_names"] == ["weight"]
        return weight.detach().numpy()

    np.testing.assert_allclose(trained(engine), trained(torch), atol=1e-5)


def test_the_state_of_another_kind_of_optimizer_is_refused():
    saved = make("SGD", {"momentum": 0.9})[1].state_dict()
    with pytest.raises(ValueError, match="saved with momentum_buffer"):
        make("Adam", {})[1].load_state_dict(saved)


def test_an_own_optimizer_has_its_own_settings_and_may_extend_setstate():
    class Own(optim.Optimizer):
        def __setstate__(self, state):
            super().__setstate__(state)

    settings = {"lr": None, "betas": (0.9, 0.9, 0.9), "eps": (1e-30, 1e-3)}
    assert copy.deepcopy(Own([engine.ones(1)], settings)).defaults == settings
