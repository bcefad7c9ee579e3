"""What a step's plan would hold. Nothing is computed."""

from pathlib import Path

import pytest

import engine
from tests.zoo.encoders import samples as encoders
from tests.zoo.methods.conftest import decoder, write_rows
from zoo.config.overrides import Overrides
from zoo.train.launch import plan
from zoo.train.run import prepare

pytestmark = pytest.mark.exhaustive


def planned_bytes(recipe, *settings):
    given = "finetune.model=base", "data.path=rows.jsonl", "train.device=cpu", *settings
    loop = prepare(plan(recipe, Path("run"), Overrides(given), resume=False).config)[0]
    loop.start()

    def gradients(batch):
        total = loop.task.summed_loss(loop.model, batch).total
        return total, engine.autograd.grad(total, list(loop.model.parameters()))

    return engine.jit(gradients, pure=True).estimate(loop.task.batch(0, 0)).total_bytes


@pytest.mark.parametrize(
    ("recipe", "row", "settings"),
    [
        ("distill", {"text": "a" * 500}, ["task.teacher=base", "train.batch_size=16"]),
        ("dpo", {"prompt": "a", "chosen": "b" * 500, "rejected": "c"}, []),
    ],
)
def test_no_logits_are_stored(recipe, row, settings):
    decoder(vocab_size=16384)
    write_rows([row] * 20)
    assert planned_bytes(recipe, *settings) < 4 * 16 * 512 * 16384 / 2


def test_a_large_batch_of_an_embedder_holds_one_mini_batch():
    encoders.save("base", "bert", "none", num_hidden_layers=2, intermediate_size=256)
    write_rows({"anchor": "a " * 120, "positive": "e " * n} for n in range(90, 120))
    whole, cached = (
        planned_bytes("embed", "train.batch_size=64", f"task.mini_batch_size={size}")
        for size in (64, 16)
    )
    assert cached < whole / 3
