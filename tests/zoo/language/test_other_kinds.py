"""What is no language model is named for what it is."""

from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[3] / "docs/examples/spirals.py"


@pytest.mark.parametrize("command", [["generate", "run", "hi"], ["chat", "run"]])
def test_a_model_that_its_task_builds_is_named_by_that(zoo, command):
    assert zoo("train", f"{EXAMPLE}:Spirals", "--steps=1", "--out=run").code == 0
    assert zoo(*command).refused("run holds a model of the task Spirals, which is not")
