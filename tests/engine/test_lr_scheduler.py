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
