import inspect
import math
import os
from pathlib import Path

import pytest

from tests.zoo.methods.conftest import logged
from zoo.config.overrides import Overrides, resolve
from zoo.config.recipes import find_recipe

SMALL = [f"--set=model.{x}" for x in ("layers=1", "width=32", "hidden=64", "context=32")]


@pytest.mark.exhaustive
def test_it_starts_from_an_even_guess_and_learns_faster_than_gpt2(zoo):
    Path("text.txt").write_text(inspect.getsource(os))
    flags = "--data=text.txt", "--set=eval.samples=0", "--json", *SMALL
    slow = zoo("train", "gpt2", "--steps=30", *flags).json
    fast = zoo("train", "speedrun", "--steps=30", *flags).json
    assert logged("runs/speedrun", "train_loss")[0] == pytest.approx(math.log(257), abs=1e-4)
    assert fast["val_loss"] < slow["val_loss"] - 0.2


@pytest.mark.parametrize(("rank", "rate"), [(0, 3e-5), (8, 3e-4)])
def test_a_trained_model_gets_one_gentle_optimizer(rank, rate):
    flags = {"finetune.model": "smollm2", "finetune.lora_rank": rank}
    (entry,) = resolve(find_recipe("speedrun"), Overrides(flags=flags)).optimizer.values()
    assert (entry.name, entry.arguments["lr"], entry.group.parameters) == ("adamw", rate, ("*",))
