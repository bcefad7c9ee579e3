"""The command line of scripts/fuzz."""

import math
import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import islice, takewhile
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from fuzzing.campaign import Campaign
from fuzzing.native import MAX_ELEMENTS
from fuzzing.program import MODES
from fuzzing.worker import Worker
from zoo.base.errors import ZooError
from zoo.cli.console import explain_errors
from zoo.config.values import choose
from zoo.devices.hardware import choose_device

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.command()
def fuzz(
    device: Annotated[list[str] | None, Option(help="Repeatable. The default is cpu.")] = None,
    seed: Annotated[
        int | None, Option(min=0, help="The first program's. The default is random.")
    ] = None,
    seconds: Annotated[
        float | None, Option(min=0, help="When to stop. The default is 60, or none with --count.")
    ] = None,
    count: Annotated[int | None, Option(min=1, help="How many programs to try.")] = None,
    jobs: Annotated[int, Option(min=1, help="Worker processes.")] = 1,
    mode: Annotated[
        list[str] | None, Option(help=f"Any of: {', '.join(MODES)}. The default is all.")
    ] = None,
    max_elements: Annotated[
        int, Option(min=1, help="Roughly the largest tensor. It changes a seed's program.")
    ] = MAX_ELEMENTS,
    timeout: Annotated[int, Option(min=1, help="Seconds after which a run has hung.")] = 180,
    shrink_seconds: Annotated[float, Option(min=0, help="For each failure.")] = 30,
    out: Annotated[Path, Option(help="Where the failures' scripts go.")] = Path("runs/fuzz"),
    loops: Annotated[
        bool, Option("--loops", help="Try training loops that change between steps instead.")
    ] = False,
) -> None:
    """Check random programs against PyTorch, and shrink each failure to a short script."""
    devices = list(dict.fromkeys(choose_device(name) for name in device or ["cpu"]))
    modes = [choose(name, MODES, "--mode") for name in mode or MODES]
    first = random.randrange(10**9) if seed is None else seed
    if seconds is None:
        seconds = math.inf if count else 60
    seeds = iter(range(first, first + (count or 10**12)))
    deadline = time.monotonic() + seconds
    if loops:
        with _scratch_caches(jobs):
            _try_loops(takewhile(lambda _: time.monotonic() < deadline, seeds), devices, jobs)
        return
    campaign = Campaign(seeds, deadline, devices, modes, max_elements, shrink_seconds, out)
    print(f"Seeds from {first}, on {', '.join(devices)}", flush=True)
    _run(campaign, jobs, timeout)
    print(*campaign.summary(), sep="\n")
    if not campaign.tallies:
        raise ZooError("no program ran. Allow more --seconds.")
    if any(tally.findings for tally in campaign.tallies.values()):
        raise typer.Exit(1)


def _try_loops(seeds: Iterable[int], devices: list[str], jobs: int) -> None:
    from fuzzing.loops import failing_modes  # the other programs meet PyTorch only in workers

    trials, tried, failed = ((seed, device) for seed in seeds for device in devices), 0, 0
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
        while batch := list(islice(trials, 4 * jobs)):
            tried += len(batch)
            found = pool.map(failing_modes, *zip(*batch, strict=True))
            for (seed, device), modes in zip(batch, found, strict=True):
                if modes:
                    failed += 1
                    print(f"Seed {seed} differs on {device}: {', '.join(modes)}", flush=True)
    print(f"{tried} loops, {failed} failures")
    if failed or not tried:
        raise typer.Exit(1)


@contextmanager
def _scratch_caches(jobs: int) -> Iterator[None]:
    """For the workers. Kernels that are used once would only fill the user's caches."""
    with tempfile.TemporaryDirectory(prefix="fuzz-") as scratch:
        for name in ("ENGINE_CACHE", "POCL_CACHE_DIR", "CUDA_CACHE_PATH"):
            os.environ.setdefault(name, str(Path(scratch, name.lower())))
        if jobs > 1:
            os.environ.setdefault("ENGINE_THREADS", "2")
        yield


def _run(campaign: Campaign, jobs: int, timeout: int) -> None:
    def work(_: int) -> None:
        with closing(Worker(timeout)) as worker:
            campaign.work(worker)

    with _scratch_caches(jobs), ThreadPoolExecutor(jobs) as pool:
        try:
            list(pool.map(work, range(jobs)))
        except KeyboardInterrupt:
            print("Stopping after the current runs.", flush=True)
        finally:
            campaign.deadline = 0


def main() -> None:
    with explain_errors():
        app(prog_name="scripts/fuzz")
