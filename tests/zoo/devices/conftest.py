"""Tiny recipes, and runs of them on several devices and on real MPI ranks."""

import functools
import itertools
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from benchmarks.phantoms import write_cases
from tests.engine.cluster.launching import launch
from tests.zoo import samples
from tests.zoo.conftest import Outcome, invoke
from tests.zoo.images import conftest as images
from tests.zoo.text.texts import TEXT, write

ROOT = Path(__file__).parents[3]
COMMON = 'train = { steps = 20, batch_size = 12, device = "cpu" }\n'
LANGUAGE = (
    'data = { path = "text.txt", context = 16, test_limit = 12 }\n'
    "eval = { batch_size = 12, times = 0, samples = 0 }\n"
)
CIFAR = (
    'base = "cifar"\nmodel.widths = [12, 12, 12]\ndata = { path = "cifar", test_limit = 12 }\n'
    "eval = { views = 1, every_epochs = 0 }\n"
)
RECIPES = {
    # Its three key-value heads split unevenly over 2 devices, and leave the last of 4 with none.
    "llama": f'base = "llama"\n{LANGUAGE}'
    "model = { layers = 1, heads = 9, key_value_heads = 3, width = 36, hidden = 48 }\n",
    "gpt2": f'base = "gpt2"\n{LANGUAGE}'
    "model = { layers = 1, heads = 3, width = 12, context = 16, dropout = 0.1 }\n",
    "mixtral": f'base = "llama"\n{LANGUAGE}'
    'model = { name = "Mixtral", layers = 1, heads = 2, key_value_heads = 2, width = 16, '
    "hidden = 24, experts = 4 }\n",
    "muon": CIFAR,
    # Muon rounds to bfloat16, which magnifies last bits until they would hide a real fault.
    "cifar": f'{CIFAR}optimizer.filters = {{ name = "sgd", lr = 0.01, momentum = 0.6 }}\n',
}
# How far the last losses may differ. A near tie in a max pool sends a gradient elsewhere.
LATER = {"llama": 1e-4, "gpt2": 1e-4, "cifar": 2e-2, "resnet": 1e-3, "unet3d": 1e-3, "bert": 1e-4}
# The command, after the test's own lines, which may use `rank` and `after_step`.
RANK = """
import os, pathlib, resource, signal, sys
from engine import distributed
from zoo import ZooError, cli
from zoo.data import cache
from zoo.train.loop import Loop

rank, advance = distributed.get_rank(), Loop.advance
cache.root = lambda: pathlib.Path({cache!r})

def after_step(step, action):
    Loop.advance = lambda self: (advance(self), self.step == step and action(self))[0]

{lines}
cli.main(sys.argv[1:])
"""


def losses(run):
    return [record["train_loss"] for record in samples.metrics(run)]


def assert_same_losses(found, expected, later=1e-4, close_steps=3):
    gaps = [abs(a - b) for a, b in zip(losses(found), losses(expected), strict=True)]
    print(f"first {gaps[0]:.1e}, largest {max(gaps):.1e}")
    assert max(gaps[:close_steps]) <= 1e-5
    assert max(gaps) <= later


def several(device, count):
    """For --device. Further ones on a card are logical."""
    return ",".join(f"cpu:{n}" if device == "cpu" else f"{device}.{n}" for n in range(count))


def spread(device, count, strategy):
    return f"--device={several(device, count)}", f"--strategy={strategy}"


@pytest.fixture(scope="session")
def recipes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("devices")
    write(folder / "text.txt", TEXT)
    samples.write_files(folder / "cifar", samples.cifar_files(per_file=24))
    for name, recipe in RECIPES.items():
        write(folder / f"{name}.toml", COMMON + recipe)
    return folder


@pytest.fixture(scope="session")
def other_recipes(recipes):
    """A batch of 2 leaves the third of 3 with no row."""
    images.write_photos(recipes / "photos" / "train", 3)
    images.write_photos(recipes / "photos" / "val", 3, seed=1)
    write(recipes / "resnet.toml", images.RECIPE.replace("workers = 2", "workers = 1, mixup = 0.4"))
    write_cases(recipes / "cases", 4, side=20)
    small = 'train = { batch_size = 2, device = "cpu" }\neval = { batch_size = 2, times = 0 }\n'
    unet = 'model = { size = "tiny", widths = [8], patch = [16, 16, 16] }\ndata.path = "cases"\n'
    write(recipes / "unet3d.toml", f'base = "unet3d"\n{small}{unet}')
    bert = 'model = { size = "tiny", layers = 1 }\ndata = { path = "prose.txt", context = 32 }\n'
    write(recipes / "bert.toml", f'base = "bert"\n{small}{bert}')
    write(recipes / "prose.txt", TEXT)


@pytest.fixture(scope="session")
def trained(recipes):
    """Gives the folder and the results of a run, which is made once. Tests must not change it."""
    numbers = itertools.count()

    @functools.cache
    def run(recipe, *flags):
        out = recipes / f"run-{next(numbers)}"
        arguments = *flags, "--checkpoint-every=10", "--out", out, "--json"
        return out, invoke("train", recipes / f"{recipe}.toml", *arguments).json

    return run


@pytest.fixture(scope="session")
def on_ranks(recipes):
    """Runs `zoo` on so many ranks, which wait for each other without taking a core as MPI's do."""

    def run(count, *arguments, lines="", **variables):
        script = RANK.format(cache=str(recipes / "cache"), lines=lines)
        codes, out, err = launch(count, script, *arguments, **variables)
        return Outcome(max(codes, key=abs), out, err)

    return run


@pytest.fixture(scope="session")
def mpirun(recipes):
    """Runs `zoo` on so many ranks."""
    if not (shutil.which("mpirun") and find_spec("mpi4py")):
        pytest.skip("real ranks need mpirun and mpi4py")
    open_mpi = ("ALLOW_RUN_AS_ROOT", "ALLOW_RUN_AS_ROOT_CONFIRM", "MCA_rmaps_base_oversubscribe")
    settings = {f"OMPI_{name}": "1" for name in open_mpi}

    def run(count, *arguments, lines=""):
        script = RANK.format(cache=str(recipes / "cache"), lines=lines)
        command = ["mpirun", "-n", count, sys.executable, "-c", script, *arguments]
        ended = subprocess.run(
            list(map(str, command)),
            capture_output=True,
            text=True,
            stdin=subprocess.DEVNULL,
            env=os.environ | settings | {"MPIEXEC_TIMEOUT": "600"},  # Or a hang would have no end.
        )
        return Outcome(ended.returncode, ended.stdout, ended.stderr)

    return run
