"""Writes down the kernels of each recipe's training step, as source. Nothing is built or run.

    python recording.py RESULT.json TARGET,TARGET RECIPE,RECIPE

It records whichever `engine` and `zoo` are importable. Each revision is recorded by its own copy of
this file, so the arguments and the result's form are all that must stay as they are.
"""

import json
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import nibabel
import numpy as np
from numpy.typing import NDArray
from PIL import Image

import engine
from engine.ir.target import Target
from engine.runtime.device import Device, Executable, Memory
from engine.runtime.plan import Launch, Plan
from engine.targets import registry
from zoo.config.overrides import Overrides, read_config, resolve
from zoo.config.recipes import built_in_recipes
from zoo.data.images.data_set import ImageDataSet, LabelledImages
from zoo.train.run import prepare

_BASELINES = registry.baselines()
_DTYPES = {"avx512_bf16": "bf16", "sm_80": "bf16", "sm_90": "bf16"}  # the others train in fp32
_STEPS = 3  # by the last, every literal that changes has become a run-time scalar


class _Idle(Executable):
    def run(self, slots: Sequence[Memory], workspace: Memory) -> None:
        return

    def run_timed(self, slots: Sequence[Memory], workspace: Memory) -> list[float]:
        raise TypeError("a recorded plan does not run, so it has no times")


class _Recorder(Device):
    """A device of any target, which has no memory and only notes the plans that it is given."""

    def __init__(self, name: str, target: Target) -> None:
        super().__init__(name, target)
        self.plans: list[Plan] = []

    def run(self, plan: Plan, inputs_and_outputs: Sequence[Memory], *others: Any) -> None:
        self.plans.append(plan)

    def describe(self) -> dict[str, str]:
        return {"name": "recorder", "threads": "1"}

    def memory(self) -> tuple[int, int]:
        return 1 << 40, 1 << 40

    def acquire(self, nbytes: int) -> Any:
        return object()

    def read(self, memory: Memory, array: NDArray[Any]) -> None:
        array.fill(0)

    def load(self, plan: Plan) -> Executable:
        return _Idle()

    def _ignore(self, *arguments: Any) -> None:
        return

    free = write = copy = synchronize = _ignore


def _blank_images(data_set: ImageDataSet, path: str, splits: Sequence[str]) -> list[LabelledImages]:
    counts = [data_set.splits[name].examples for name in splits]
    shape = data_set.shape
    return [LabelledImages(np.zeros((n, *shape), np.uint8), np.zeros(n, np.int64)) for n in counts]


def _text(plan: Plan, launch: Launch) -> str:
    """All that decides what a launch does, apart from where its buffers lie."""
    fields = ("blocks", "threads", "shared_bytes", "constants", "tensor_maps")
    header = "".join(f"{field}: {getattr(launch, field)}\n" for field in fields)
    return header + plan.binaries[launch.binary].decode()


def _write_data(folder: Path) -> dict[str, Path]:
    """A little of each kind of the user's own data, by its name. Only the shapes count."""
    (text := folder / "text.txt").write_text("Only the shapes count.\n" * 20_000)
    for name in ("a", "b"):
        (folder / "images" / name).mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(folder / "images" / name / "0.png")
    (case := folder / "volumes" / "case").mkdir(parents=True)
    for name in ("imaging", "segmentation"):
        nibabel.save(
            nibabel.Nifti1Image(np.zeros((8, 8, 8), np.uint8), np.eye(4)), case / f"{name}.nii"
        )
    own = {name: folder / name for name in ("images", "volumes")}
    return own | dict.fromkeys(("language", "detect"), text)


def step_kernels(recipe: Path, target_name: str, data: Mapping[str, Path]) -> list[tuple[str, str]]:
    """The name and the text of each launch."""
    backend, target = _BASELINES[target_name].backend, _BASELINES[target_name].target
    device = _Recorder(registry.canonical(backend.name), target)
    sources_only = {x.backend.name: replace(x.backend, compiler=None) for x in _BASELINES.values()}
    devices = {"cpu": _Recorder("cpu", _BASELINES["avx2"].target), device.name: device}
    flags = {"train.device": device.name, "train.dtype": _DTYPES.get(target_name, "fp32")}
    if path := data.get(read_config(recipe).task.name):
        flags["data.path"] = str(path)
    with (
        mock.patch.object(registry, "get", lambda name: devices[registry.canonical(name)]),
        mock.patch.object(engine, "devices", lambda: list(devices)),
        mock.patch.object(registry, "backend", lambda name: sources_only[name.partition(":")[0]]),
        mock.patch.object(ImageDataSet, "load", _blank_images),
    ):
        trainer, _ = prepare(resolve(recipe, Overrides(flags=flags)))
        for _ in range(_STEPS):
            device.plans.clear()
            trainer.advance()
    return [(launch.name, _text(plan, launch)) for plan in device.plans for launch in plan.launches]


def main(result: str, targets: str, recipes: str) -> None:
    """No recipes means all. A target or a recipe that this revision lacks is left out."""
    with tempfile.TemporaryDirectory() as scratch:
        # These plans hold source in place of machine code, so no real run may find them.
        os.environ["ENGINE_CACHE"] = os.environ["XDG_CACHE_HOME"] = scratch
        data = _write_data(Path(scratch))
        steps = {
            f"{name} on {target}": step_kernels(path, target, data)
            for name, path in built_in_recipes().items()
            if (not recipes or name in recipes.split(",")) and read_config(path).model.name
            for target in targets.split(",")
            if target in _BASELINES
        }
    Path(result).write_text(json.dumps(steps))


if __name__ == "__main__":
    main(*sys.argv[1:])
