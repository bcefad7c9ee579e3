"""The schedules against PyTorch's."""

import pytest
import torch

import engine
from engine import optim

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")

STEPS = 30
SCHEDULES = {
    "lambda": lambda m, o: m.LambdaLR(o, [lambda step: 0.9**step, lambda step: 1 / (1 + step)]),
    "step": lambda m, o: m.StepLR(o, 4, 0.5),
    "multi-step": lambda m, o: m.MultiStepLR(o, [9, 3, 9]),
    "exponential": lambda m, o: m.ExponentialLR(o, 0.8),
    "constant": lambda m, o: m.ConstantLR(o),
    "linear": lambda m, o: m.LinearLR(o, 1.0, 0.0, 20),
    "polynomial": lambda m, o: m.PolynomialLR(o, 20, 2.0),
    "cosine": lambda m, o: m.CosineAnnealingLR(o, 12, 1e-3),
    "restarts": lambda m, o: m.CosineAnnealingWarmRestarts(o, 4, 2, 1e-3),
    "equal restarts": lambda m, o: m.CosineAnnealingWarmRestarts(o, 7),
    "one cycle": lambda m, o: m.OneCycleLR(o, [1.0, 2.0], STEPS),
    "three phases": lambda m, o: m.OneCycleLR(
        o, 1.0, epochs=3, steps_per_epoch=10, anneal_strategy="linear", three_phase=True
    ),
    "chained": lambda m, o: m.ChainedScheduler([m.ConstantLR(o), m.ExponentialLR(o, 0.9)]),
    "warm-up": lambda m, o: m.SequentialLR(
        o, [m.LinearLR(o, 0.1), m.CosineAnnealingLR(o, 25)], [5]
    ),
    "a cycle later": lambda m, o: m.SequentialLR(
        o, [m.ConstantLR(o), m.OneCycleLR(o, 2.0, STEPS, cycle_momentum=False)], [3]
    ),
    "plateau": lambda m, o: m.ReduceLROnPlateau(o, patience=2, cooldown=1, min_lr=1e-4),
}


def make(schedule, library=engine, optimizers=optim):
    first, second = (library.nn.Parameter(library.zeros(1)) for _ in range(2))
    optimizer = optimizers.AdamW([{"params": [first]}, {"params": [second], "lr": 0.5}], lr=0.1)
    return optimizer, SCHEDULES[schedule](optimizers.lr_scheduler, optimizer)


def follow(schedule, optimizer, scheduler, steps):
    seen = []
    for step in steps:
        seen += scheduler.get_last_lr()
        seen += [
            each for group in optimizer.param_groups for each in (group["lr"], *group["betas"])
        ]
        scheduler.step(*([abs(step - 8.0)] if schedule == "plateau" else []))
    return seen


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_gives_pytorchs_rates_across_a_save_and_load(schedule):
    expected = follow(schedule, *make(schedule, torch, torch.optim), range(STEPS))
    before, after = make(schedule), make(schedule)
    seen = follow(schedule, *before, range(11))
    for old, new in zip(before, after, strict=True):
        new.load_state_dict(old.state_dict())
    seen += follow(schedule, *after, range(11, STEPS))
    assert seen == pytest.approx(expected, rel=1e-9, abs=1e-12)


SINGLE = {
    "StepLR": (3,),
    "MultiStepLR": ([2, 6, 6],),
    "ExponentialLR": (0.8,),
    "ConstantLR": (0.5, 6),
    "LinearLR": (0.1, 1.0, 8),
    "PolynomialLR": (7, 2.0),
    "CosineAnnealingLR": (7, 0.01),
    "CosineAnnealingWarmRestarts": (4, 2),
}


@pytest.mark.filterwarnings("ignore:The epoch parameter")
@pytest.mark.parametrize("use", ["resumed", "given epochs", "set by hand", "a tensor"])
@pytest.mark.parametrize("name", SINGLE)
def test_other_ways_to_drive_a_schedule(name, use):
    def rates(library):
        rate = library.tensor(1.0) if use == "a tensor" else 1.0
        optimizer = library.optim.SGD([library.zeros(1)], rate)
        group, start = optimizer.param_groups[0], 5 if use == "resumed" else -1
        group.update({"initial_lr": 2.0} if use == "resumed" else {})
        kind = getattr(library.optim.lr_scheduler, name)
        scheduler = kind(optimizer, *SINGLE[name], last_epoch=start)
        for step in range(12):
            yield from (float(group["lr"]), float(rate), scheduler.last_epoch)
            epoch = step * (1.3 if "Restarts" in name else 2)
            scheduler.step(epoch if use == "given epochs" else None)
            if use == "set by hand" and step % 5 == 1:
                group["lr"] = 0.7

    assert list(rates(engine)) == pytest.approx(list(rates(torch)), rel=1e-5, abs=1e-7)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_it_goes_on_from_pytorchs_state(schedule):
    theirs, ours = make(schedule, torch, torch.optim), make(schedule)
    follow(schedule, *theirs, range(4))
    for old, new in zip(theirs, ours, strict=True):
        new.load_state_dict(old.state_dict())
    seen, expected = (follow(schedule, *each, range(4, STEPS)) for each in (ours, theirs))
    assert seen == pytest.approx(expected, rel=1e-9, abs=1e-12)


def test_a_callable_object_is_saved_with_its_schedule():
    class Warmup:
        def __init__(self, steps):
            self.steps = steps

        def __call__(self, step):
            return step / self.steps

    old, new = (optim.lr_scheduler.LambdaLR(make("step")[0], Warmup(n)) for n in (5, 1))
    new.load_state_dict(old.state_dict())
    new.step()
    assert new.get_last_lr() == pytest.approx([0.02, 0.1])


def test_a_plateau_cuts_the_rate_of_a_group_that_was_added():
    optimizer, scheduler = make("plateau")
    optimizer.add_param_group({"params": [engine.zeros(1)], "lr": 1.0})
    for _ in range(4):
        scheduler.step(1.0)
    assert scheduler.get_last_lr() == pytest.approx([0.01, 0.05, 0.1])


@pytest.mark.parametrize("schedule", ["plateau", "chained"])
def test_a_sequence_refuses_what_it_cannot_restart(schedule):
    optimizer, scheduler = make(schedule)
    with pytest.raises(ValueError, match="cannot hold"):
        optim.lr_scheduler.SequentialLR(optimizer, [scheduler], [])
