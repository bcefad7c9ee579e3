"""The commands that use a model give on several devices what they give on one."""

import numpy as np
import pytest

pytestmark = pytest.mark.exhaustive


def on_one_and_on_three(zoo, *command):
    return (zoo(*command, "--device=cpu", f"--devices={n}", "--json").json for n in (1, 3))


@pytest.mark.parametrize("recipe", ["llama", "cifar", "resnet", "bert", "unet3d"])
def test_eval(zoo, trained, other_recipes, recipe):
    one, three = on_one_and_on_three(zoo, "eval", trained(recipe, "--steps=3")[0])
    assert three.pop("device") == "cpu:0,cpu:1,cpu:2"
    for name in set(three) - {"seconds", "items_per_second"}:
        is_real = isinstance(one[name], float)
        assert three[name] == (pytest.approx(one[name], rel=1e-3) if is_real else one[name])


def test_generate(zoo, trained):
    command = "generate", trained("llama", "--steps=3")[0], "It", "--max-tokens=4", "--seed=1"
    one, three = on_one_and_on_three(zoo, *command)
    assert three["tokens"] == one["tokens"]


@pytest.mark.parametrize("recipe", ["llama", "bert", "resnet"])
def test_embed(zoo, trained, other_recipes, recipes, recipe):
    inputs = [recipes / "photos" / "val"] if recipe == "resnet" else ["One.", "And another."]
    one, three = on_one_and_on_three(zoo, "embed", trained(recipe, "--steps=3")[0], *inputs)
    np.testing.assert_allclose(three["embeddings"], one["embeddings"], atol=1e-4)


@pytest.mark.parametrize("recipe", ["cifar", "resnet", "bert"])
def test_predict(zoo, trained, other_recipes, recipes, recipe):
    given = "It [MASK] so." if recipe == "bert" else recipes / "photos" / "val"
    command = "predict", trained(recipe, "--steps=3")[0], given, "--device=cpu"
    one, three = (zoo(*command, f"--devices={count}") for count in (1, 3))
    assert (three.code, three.out) == (0, one.out), three.err
