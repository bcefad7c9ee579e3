"""Plain loops of thousands of steps, each in a new process with an empty kernel cache."""

import importlib
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
import psutil

import engine
from benchmarks import varied_models as models
from benchmarks.race import Options, keep_freed_memory
from benchmarks.tables import duration, print_table, verdict

LIBRARIES = {"zoo": "engine", "torch eager": "torch"}
DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
WARM_STEPS, TOLERANCE = 30, 0.05  # The libraries draw different weights and dropout masks.


def _apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with (
        tempfile.TemporaryDirectory() as cache,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        return pool.submit(_cold, cache, function, *arguments).result()


def _cold(cache: str, function: Callable[..., Any], *arguments: Any) -> Any:
    os.environ["ENGINE_CACHE"] = cache
    return function(*arguments)


def _steps(
    name: str, options: Options, width: int, shapes: Iterable[tuple[int, int]]
) -> Iterator[tuple[Any, Any]]:
    """The loss and the logits of each step of a transformer of four layers."""
    library = importlib.import_module(name)
    device = options.device if library is engine else options.peer
    dtype, random = getattr(library, DTYPES[options.dtype]), np.random.default_rng(0)
    model = models.encoder(library, width, max(width // 64, 2)).to(device)
    optimizer = library.optim.AdamW(model.parameters(), 1e-4, fused=True)
    for shape in shapes:
        batch = (
            random.integers(1, models.TOKENS, shape),
            random.integers(0, models.CLASSES, shape[0]),
        )
        tokens, labels = (library.tensor(x, device=device) for x in batch)
        optimizer.zero_grad()
        with library.autocast(tokens.device.type, dtype, enabled=dtype != library.float32):
            loss = library.nn.functional.cross_entropy(logits := model(tokens), labels)
        loss.backward()
        optimizer.step()
        yield loss, logits


def _timed(name: str, options: Options, count: int) -> tuple[float, float, int]:
    """The seconds, the mean of the last losses, and how many late steps compiled."""
    rows, width = (32, 512) if options.on_gpu else (4, 128)
    lengths = np.random.default_rng(1).integers(40, 401, count).tolist()
    if not options.on_gpu:
        keep_freed_memory()
    start, losses, compiling = time.perf_counter(), [], 0
    steps = _steps(name, options, width, ((rows, length) for length in lengths))
    with engine.profile() as profile:
        for step in range(count):
            before = profile.compiled
            losses.append(next(steps)[0].item())
            compiling += step >= WARM_STEPS and profile.compiled > before
    return time.perf_counter() - start, float(np.mean(losses[count // 2 :])), compiling


def varied_lengths(options: Options) -> bool:
    count = options.steps or 3000
    found = {title: _apart(_timed, name, options, count) for title, name in LIBRARIES.items()}
    (seconds, loss, compiling), (peer_seconds, peer_loss, _) = found.values()
    print(f"\n{count:,} steps at random lengths from 40 to 400, from a cold start")
    error = abs(loss / peer_loss - 1)
    row = [duration(seconds), duration(peer_seconds), f"{seconds / peer_seconds:.2f}"]
    print_table([*found, "time ratio", "mean loss"], [[*row, verdict(error, TOLERANCE)]])
    print(f"  {compiling} steps after the first {WARM_STEPS} compiled a kernel")
    return error <= TOLERANCE


def _growth(name: str, options: Options, shapes: list[tuple[int, int]], keeps: bool) -> list[int]:
    """The bytes that the process, and any GPU, have gained by the end of each quarter."""

    def used() -> int:
        if not options.on_gpu:
            return psutil.Process().memory_info().rss
        cuda = importlib.import_module(name).cuda
        return psutil.Process().memory_info().rss + cuda.memory_allocated()

    kept, marks = [], []
    for step, (loss, logits) in enumerate(_steps(name, options, 16, shapes), 1 - WARM_STEPS):
        kept += [loss, logits.detach(), logits.argmax(1)] if keeps else []
        if step >= 0 and step % ((len(shapes) - WARM_STEPS) // 4) == 0:
            marks.append(used())
    return [mark - marks[0] for mark in marks[1:5]]


def memory_growth(options: Options) -> bool:
    count = options.steps or 5000
    distinct = [(2 + n % 25, 4 + n // 25) for n in range(count // 5)]
    np.random.default_rng(0).shuffle(distinct)
    loops = {
        f"{count:,} steps that keep losses and predictions": ([(32, 8)] * count, True),
        f"{len(distinct):,} different shapes": (distinct, False),
    }
    for title, (shapes, keeps) in loops.items():
        shapes, rows = shapes[:1] * WARM_STEPS + shapes, []
        for library, name in LIBRARIES.items():
            gains = _apart(_growth, name, options, shapes, keeps)
            rows.append([library, *(f"{gain / 2**20:,.1f}" for gain in gains)])
        print(f"\n{title}: MiB gained")
        print_table(["", "a quarter", "half", "three quarters", "all"], rows)
    return True
