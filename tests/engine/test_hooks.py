"""Hooks on tensors and modules see and change real gradients, in every step of a loop."""

import pytest
import torch
import torch.utils.checkpoint

import engine
from engine import nn


def same_in_both(program):
    ours, theirs = program(engine), program(torch)
    assert len(ours) == len(theirs)
    for mine, expected in zip(ours, theirs, strict=True):
        assert mine == (expected if expected is None else pytest.approx(expected, rel=1e-5))


def listed(x):
    return None if x is None else x.flatten().tolist()


def test_tensor_hooks_come_and_go_in_a_loop_whose_plan_is_looked_up():
    def program(lib):
        w, seen = lib.tensor([1.0, 2.0], requires_grad=True), []
        for step in range(8):
            hidden = (w * w).sigmoid()
            view = hidden.view(2)
            if step == 3:
                handle = w.register_hook(lambda g: g * 2)
                after = w.register_post_accumulate_grad_hook(lambda x: seen.append(listed(x.grad)))
            if step in (4, 6):
                hidden.register_hook(lambda g: seen.append(listed(g)))
                hidden.register_hook(lambda g: g + 1)
                view.register_hook(lambda g: g * 3)
            if step == 5:
                handle.remove()
                after.remove()
            loss = (hidden * w + view * view).sum()
            seen.append(loss.item())
            loss.backward()
            seen.append(listed(w.grad))
            with lib.no_grad():
                w -= w.grad / 16
            w.grad = None
        return seen

    same_in_both(program)


def test_a_hook_on_a_view_sees_what_flows_through_further_views():
    def program(lib):
        w, seen = lib.arange(6.0).requires_grad_(), []
        for make in (lambda x: x.view(2, 3), lambda x: x.view(2, 3).t(), lambda x: x[1:5]):
            for use in (lambda x: x.reshape(-1), lambda x: x.transpose(0, -1), lambda x: x[1:]):
                view = make(w * 2)
                view.register_hook(lambda g: seen.append(listed(g)))
                use(view).sum().backward()
        return seen

    same_in_both(program)


def test_hooks_run_once_under_checkpoint_and_grad():
    def program(lib):
        w, seen = lib.tensor([1.0, 2.0], requires_grad=True), []

        def block(x):
            (inner := x * x).register_hook(lambda g: g * 3)
            return inner * x

        (x := w * 2).register_hook(lambda g: seen.append(listed(g)))
        w.register_hook(lambda g: -g)
        y = lib.utils.checkpoint.checkpoint(block, x, use_reentrant=False)
        return [listed(lib.autograd.grad(y.sum(), w)[0]), *seen]

    same_in_both(program)


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_module_hooks():
    def program(lib):
        model = lib.nn.Sequential(lib.nn.Linear(2, 2), lib.nn.Tanh(), lib.nn.Linear(2, 1))
        for parameter in model.parameters():
            lib.nn.init.constant_(parameter, 0.25)
        seen = []
        for layer in model:
            layer.register_full_backward_hook(lambda _, i, o: seen.extend(map(listed, i + o)))
        model[1].register_full_backward_hook(lambda _, inputs, outputs: (inputs[0] * 2,))
        model[2].register_full_backward_pre_hook(lambda _, outputs: (outputs[0] + 1,))
        for _ in range(4):
            model(lib.ones(1, 2)).sum().backward()
        return [*seen, listed(model[0].weight.grad)]

    same_in_both(program)


@pytest.mark.parametrize("as_argument", [False, True])
def test_jit_follows_a_leafs_hooks(as_argument):
    w = nn.Parameter(engine.ones(2))

    @engine.jit
    def step(*given):
        return engine.autograd.grad(((x := given[0] if given else w) * 3).sum(), x)[0]

    def run():
        return [step(*[w] * as_argument).tolist() for _ in range(2)]

    assert run() == [[3, 3]] * 2
    with w.register_hook(lambda g: g * 2):
        assert run() == [[6, 6]] * 2
    assert run() == [[3, 3]] * 2


def test_bad_hooks_are_named():
    with pytest.raises(engine.GradientError, match="would never run"):
        engine.ones(2).register_hook(print)
    (w := engine.ones(2, requires_grad=True)).register_hook(lambda g: g.sum())
    with pytest.raises(engine.GradientError, match=r"a hook returned .*\[\] on"):
        (w * 2).sum().backward()
    assert w.grad is None


def test_an_anomaly_names_its_operation_and_reaches_no_gradient():
    w = engine.tensor([-1.0, 4.0], requires_grad=True)
    with engine.autograd.detect_anomaly():
        with pytest.raises(engine.GradientError, match=r"gradient of sqrt .*nan"):
            ((w * 2).sqrt() * 3).sum().backward()
        assert w.grad is None
        w.relu().sum().backward()
    assert w.grad.tolist() == [0, 1]
    assert not engine.autograd.is_anomaly_enabled()
