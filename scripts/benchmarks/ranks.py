"""The CIFAR recipe on two MPI ranks of one thread each, against one process with two threads."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.race import Options
from benchmarks.tables import print_table, verdict
from zoo.base.errors import ZooError
from zoo.runs.folder import RunFolder

STEPS = 8  # The first compiles, and is not timed.
TOLERANCES = {"fp32": 1e-5, "bf16": 1e-2, "fp16": 1e-2}  # Of the first loss.
# Each one's launcher, and the threads of a process.
CONTENDERS = {"1 process, 2 threads": ((), 2), "2 ranks, 1 thread": (("mpirun", "-n", "2"), 1)}

_ROOT = Path(__file__).parents[2]


def two_ranks(options: Options) -> bool:
    if not shutil.which("mpirun"):
        raise ZooError("this workload needs mpirun. Install MPICH or Open MPI.")
    size = options.batch_size or 500
    speeds: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    losses = {}
    for _ in range(options.rounds):
        for name, (launcher, threads) in CONTENDERS.items():
            speed, losses[name] = _train(launcher, threads, size, options)
            speeds[name].append(speed)
    alone, tolerance = next(iter(CONTENDERS)), TOLERANCES[options.dtype]
    errors = {name: abs(loss - losses[alone]) for name, loss in losses.items()}
    rows = [
        [
            name,
            f"{statistics.median(each):,.0f}",
            f"{max(each):,.0f}",
            f"{statistics.median(each) / statistics.median(speeds[alone]):.0%}",
            "" if name == alone else verdict(errors[name], tolerance),
        ]
        for name, each in speeds.items()
    ]
    print(f"\nzoo train cifar on the CPU, {STEPS - 1} steps of {size} images")
    print_table(["", "median images/s", "best", "speed", "first loss"], rows)
    return max(errors.values()) <= tolerance


def _train(
    launcher: tuple[str, ...], threads: int, size: int, options: Options
) -> tuple[float, float]:
    """The run's own figure of images a second, and its first loss."""
    with tempfile.TemporaryDirectory() as folder:
        flags = [
            *(f"--out={folder}", f"--steps={STEPS}", f"--batch-size={size}", "--json"),
            *("--device=cpu", f"--dtype={options.dtype}", "--set=data.test_limit=2"),
            *([f"--data={os.path.abspath(options.data)}"] if options.data else []),
        ]
        ended = subprocess.run(
            [*launcher, sys.executable, "-m", "zoo", "train", "cifar", *flags],
            capture_output=True,
            text=True,
            cwd=_ROOT,
            env={**os.environ, "ENGINE_THREADS": str(threads)},
        )
        if ended.returncode:
            raise ZooError(f"the run failed:\n{ended.stderr}")
        first = RunFolder(Path(folder)).read_metrics()[0]
    return json.loads(ended.stdout)["items_per_second"], first["train_loss"]
