"""The manual's training scripts, run here and, with only their imports changed, in PyTorch."""

import itertools
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import engine

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


def same_draws(script, patch):
    """The libraries' random numbers differ, so both get NumPy's."""
    torch, random = script["torch"], np.random.default_rng(0)
    data = torch.utils.data

    def drawn(draw, shape):
        return torch.tensor(draw(tuple(shape)), dtype=torch.float32)

    def with_weights(model, device):
        for parameter in model.parameters():
            parameter.data = 0.1 * drawn(random.standard_normal, parameter.shape)
        return model

    def split(dataset, shares):
        cut = round(len(dataset) * shares[0])
        return data.Subset(dataset, range(cut)), data.Subset(dataset, range(cut, len(dataset)))

    script["random_split"] = split
    patch.setattr(torch.cuda, "is_available", lambda: False)
    patch.setattr(torch.backends.cudnn, "benchmark", False)
    patch.setattr(torch.nn.Module, "to", with_weights)
    patch.setattr(torch.nn.Dropout, "forward", lambda self, x: x)
    patch.setattr(torch, "rand", lambda *shape: drawn(random.random, shape))
    patch.setattr(torch, "randn_like", lambda x: drawn(random.standard_normal, x.shape))
    patch.setattr(torch, "multinomial", lambda x, num_samples: x.argmax(-1, keepdim=True))
    patch.setattr(data.RandomSampler, "__iter__", lambda s: map(int, random.permutation(len(s))))


@pytest.fixture
def run(tmp_path, capsys, cold):
    def run(library, name, arguments):
        """The printed lines, and the count of kernels compiled before each."""
        source, lines, compiled = (EXAMPLES / f"{name}.py").read_text(encoding="utf-8"), [], []
        if library == "torch":
            source = re.sub(r"(?m)^(from|import) engine\b", r"\1 torch", source)
        (tmp_path / library).mkdir(exist_ok=True)
        with pytest.MonkeyPatch.context() as patch, engine.profile() as profile:
            script = {"print": lambda line: (lines.append(line), compiled.append(profile.compiled))}
            exec(compile(source, name, "exec"), script)
            same_draws(script, patch)
            patch.chdir(tmp_path / library)
            patch.setattr(sys, "argv", [name, *arguments])
            script["main"]()
        return lines, compiled

    return run


def compare(run, name, arguments, *more):
    """Each epoch's figures agree, and the last epoch compiles nothing."""
    (ours, compiled), (theirs, _) = (
        run(library, name, [*arguments.split(), *more]) for library in ("engine", "torch")
    )
    figures = [
        [list(map(float, re.findall(r"[\d.]+", line))) for line in lines if line[:5] == "epoch"]
        for lines in (ours, theirs)
    ]
    np.testing.assert_allclose(*figures, rtol=1e-3)
    losses = [row[1] for row in figures[0]]
    assert all(later < earlier for earlier, later in itertools.pairwise(losses))
    assert compiled[len(losses) - 1] == compiled[max(len(losses) - 2, 0)]
    return ours, theirs


def test_the_convolutional_net(run):
    compare(run, "convnet", "--samples 20 --batch-size 8 --epochs 2")


def test_the_autoencoder_also_when_it_resumes(run):
    compare(run, "vae", "--samples 16 --batch-size 8 --epochs 2")
    ours, _ = compare(run, "vae", "--samples 16 --batch-size 8 --epochs 3")
    assert ours[0].startswith("epoch 3")


def test_the_character_rnn(run, tmp_path):
    (text := tmp_path / "text.txt").write_text("to be or not to be, " * 2)
    sizes = "--length 4 --hidden 8 --layers 1 --batch-size 4 --epochs 2 --generate 5 --text"
    ours, theirs = compare(run, "char_rnn", sizes, str(text))
    assert ours[-1] == theirs[-1] and len(ours[-1]) == 6
