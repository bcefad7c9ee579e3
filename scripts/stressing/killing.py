"""Kills `zoo train` at random moments, resumes it, and compares it with an unbroken run."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from random import Random

import numpy as np
from safetensors.numpy import load_file

from stressing.tasks import TASKS, Arguments
from zoo import ZooError
from zoo.runs.folder import RunFolder

# Frequent saves make many kills fall within one.
_OPTIONS = "--steps=30", "--checkpoint-every=3", "--device=cpu"
_POLL_SECONDS = 0.001


def kill_runs(task: str, scratch: Path, count: int, seed: int) -> Iterator[tuple[str, str]]:
    """For each run, what the kill left, and how the resumed run differs, if it does."""
    recipe = TASKS[task](scratch)
    _train(recipe, scratch / "compiling")
    seconds, random = _train(recipe, whole := scratch / "whole"), Random(seed)
    for number in range(count):
        folder, moment = RunFolder(scratch / f"killed-{number}"), random.uniform(0, seconds)
        while _train(recipe, folder.path, moment) is not None:  # It had ended before the kill.
            folder, moment = RunFolder(Path(f"{folder.path}+")), random.uniform(0, moment)
        left = _state(folder)
        _train(recipe, folder.path)
        yield left, _difference(folder, RunFolder(whole))


def _train(recipe: Arguments, out: Path, kill_after: float | None = None) -> float | None:
    """The seconds from the folder's making to the end, or None if it was killed at such a time.

    Before the folder is made there is nothing for a kill to harm.
    """
    resume = ["--resume"] if RunFolder(out).config.exists() else []
    command = [sys.executable, "-m", "zoo", "train", *recipe, *_OPTIONS, "--out", out, *resume]
    settings = os.environ | {"XDG_CACHE_HOME": str(out.parent / "cache")}
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=settings, text=True, **pipes) as process:
        while process.poll() is None and not out.exists():
            time.sleep(_POLL_SECONDS)
        began = time.monotonic()
        try:
            printed = process.communicate(timeout=kill_after)[1]
        except subprocess.TimeoutExpired:
            process.kill()
            return None
    if process.returncode:
        raise ZooError(f"the run in {out} failed:\n{printed}")
    return time.monotonic() - began


def _state(folder: RunFolder) -> str:
    if any(folder.path.rglob("*.partial")):
        return "while writing a file"
    if folder.model.exists():
        return "after the weights were written"
    return "between checkpoints" if folder.list_checkpoints() else "before the first checkpoint"


def _difference(found: RunFolder, expected: RunFolder) -> str:
    names = [
        {each.relative_to(run.path) for each in run.path.rglob("*")} for run in (found, expected)
    ]
    unpruned = found.list_checkpoints()[len(expected.list_checkpoints()) :][:1]  # by a late kill
    names[0] -= {each.relative_to(found.path) for each in unpruned}
    if names[0] != names[1]:
        return f"other files: {sorted(map(str, names[0] ^ names[1]))}"
    if found.metrics.read_bytes() != expected.metrics.read_bytes():
        return "other metrics"
    ours, theirs = load_file(found.model), load_file(expected.model)
    is_same = ours.keys() == theirs.keys() and all(np.array_equal(ours[n], theirs[n]) for n in ours)
    return "" if is_same else "other weights"
