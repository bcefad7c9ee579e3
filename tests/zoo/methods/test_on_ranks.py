"""The methods on real MPI ranks."""

from pathlib import Path

import pytest

from tests.zoo.devices.conftest import mpirun, recipes  # noqa: F401
from tests.zoo.encoders import samples as encoders
from tests.zoo.methods import test_distill, test_dpo, test_embedding, test_grpo
from tests.zoo.methods.conftest import STRATEGIES, decoder, logged, train, write_rows

pytestmark = pytest.mark.exhaustive
GIVEN = "--from=base", "--data=rows.jsonl"


@pytest.fixture
def on_ranks(mpirun):  # noqa: F811
    return lambda recipe, *flags: mpirun(2, "train", recipe, *GIVEN, "--out=run", *flags)


def flags_for(recipe):
    """Also writes the recipe's models and rows."""
    if recipe == "embed":
        encoders.save("base", "bert", "tokens", **test_embedding.NO_DROPOUT)
        write_rows(test_embedding.ROWS)
        return "--batch-size=5", "--set=task.mini_batch_size=4"
    decoder()
    if recipe == "distill":
        decoder("teacher", intermediate_size=32)
        write_rows({"text": text} for text in test_distill.TEXTS * 4)
        return test_distill.FLAGS
    write_rows(test_dpo.PLAIN)
    Path("code").mkdir()
    Path("code/rewards.py").write_text(test_grpo.REWARDS)
    return ("--batch-size=3",) if recipe == "dpo" else (*test_grpo.SHORT, "--set=task.beta=0.1")


@pytest.mark.parametrize(
    ("recipe", "strategy"),
    [("dpo", "fsdp"), ("distill", "tensor"), ("embed", "data"), *(("grpo", x) for x in STRATEGIES)],
)
def test_ranks_train_as_one_device_does(on_ranks, recipe, strategy):
    flags = *flags_for(recipe), "--steps=2", "--set=optimizer.all.name=sgd", "--lr=0.05", "--json"
    flags += ("--reward=code/rewards.py:low",) if recipe == "grpo" else ()
    one, two = train(recipe, "one", *flags), on_ranks(recipe, *flags, "--strategy", strategy)
    score = "reward" if recipe == "grpo" else "val_loss"
    assert two.json[score] == pytest.approx(one.json[score], abs=1e-3)
    assert logged("run", "grad_norm") == pytest.approx(logged("one", "grad_norm"), rel=2e-3)


def test_a_failing_reward_leaves_a_checkpoint(on_ranks):
    flags = *flags_for("grpo"), "--reward=code/rewards.py:fragile", "--steps=3"
    assert on_ranks("grpo", *flags).refused("rows.jsonl, line", "checkpoint of step")
    Path("mended").touch()
    assert on_ranks("grpo", *flags, "--resume").code == 0
    assert logged("run", "step") == [1, 2, 3]
