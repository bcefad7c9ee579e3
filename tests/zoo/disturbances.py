"""Ways to disturb a run at a chosen moment."""

import os
import subprocess
import sys

import pytest

from zoo.train.loop import Loop

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")

# `zoo train`, with some code run just after a step's launch or just before a checkpoint's rename.
DISTURBED = """
import os, pathlib, resource, signal, sys
from zoo.cli import main
from zoo.data import cache
from zoo.train.loop import Loop

def advance(self, original=Loop.advance):
    loss = original(self)
    if self.step == {step}:
        {action}
    return loss

def replace(self, target, original=pathlib.Path.replace):
    if target.name == "{file}":
        os.truncate(self, 100)
        {action}
    return original(self, target)

cache.root = lambda: pathlib.Path("cache")
Loop.advance, pathlib.Path.replace = advance, replace
main()
"""
KILL = "os.kill(os.getpid(), signal.SIGKILL)"


def disturbed(recipe, action, *flags, step=0, file=""):
    script = DISTURBED.format(action=action, step=step, file=file)
    arguments = ["train", recipe, "--out", "run", "--checkpoint-every", "7", *flags]
    return subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True
    )


def after_step(monkeypatch, step, action):
    def advance(self, original=Loop.advance):
        loss = original(self)
        if self.step == step:
            action(self)
        return loss

    monkeypatch.setattr(Loop, "advance", advance)
