"""A recipe's training loop, for the workloads that drive it themselves."""

import gc
import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import engine
from benchmarks.race import Options
from zoo.config.code import Code, name_of
from zoo.config.overrides import Overrides
from zoo.train.launch import plan
from zoo.train.loop import Loop
from zoo.train.run import prepare

REPORTS = 10  # Of a run's progress.


@contextmanager
def begun(
    recipe: str, settings: Mapping[str, Any], options: Options, *rewards: Callable[..., Any]
) -> Iterator[Loop]:
    """With its weights in place, which are given back at the end. It writes no run folder."""
    flags = {"train.device": options.device, "train.dtype": options.dtype, **settings}
    flags |= {"task.reward": list(map(name_of, rewards))} if rewards else {}
    overrides = Overrides(flags=flags, code=Code(given=rewards))
    loop = prepare(plan(recipe, None, overrides, resume=False).config)[0]
    loop.start()
    yield loop
    vars(loop).clear()
    gc.collect()
    engine.empty_cache(options.device)


def finish(loop: Loop) -> float:
    """Takes the steps that are left, says how they go, and returns their seconds."""
    began, steps = time.perf_counter(), loop.schedule.steps
    while not loop.is_over:
        loss = loop.advance()
        if loop.step % max(steps // REPORTS, 1) == 0:
            taken = time.perf_counter() - began
            print(f"  step {loop.step} of {steps}: loss {loss.item():.4f} after {taken:.0f} s")
    engine.synchronize(loop.placement.device)
    return time.perf_counter() - began


def scores(loop: Loop) -> dict[str, float]:
    return loop.validation.evaluate(final=False).metrics


def write_rows(folder: Path, rows: Iterable[Mapping[str, Any]], name: str = "rows") -> str:
    with (path := folder / f"{name}.jsonl").open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return str(path)
