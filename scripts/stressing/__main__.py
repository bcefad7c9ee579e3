"""The command line of scripts/stress. Each command exits with status 1 if it finds a fault."""

import tempfile
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from stressing import fuzzing, killing, scaling
from stressing.readers import READERS
from stressing.tasks import TASKS
from zoo.cli.console import explain_errors
from zoo.config.values import choose

MAX_GROWTH = 13  # of the time, for ten times the data. The rest of it is the noise of a timing.
LEAST_SECONDS = 0.05  # A shorter time shows only whether the data fits the processor's cache.

Names = Annotated[list[str] | None, Argument(help=f"Any of: {', '.join(READERS)}. Default: all.")]

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.command()
def fuzz(
    readers: Names = None,
    count: Annotated[int, Option(min=1, help="Damaged files for each reader.")] = 1000,
    seed: Annotated[int, Option(help="The first file's.")] = 0,
) -> None:
    """Check that a damaged file is read, or refused with a clear error."""
    failed = False
    for name in _chosen(readers):
        tally = fuzzing.fuzz(name, range(seed, seed + count))
        print(
            f"{name:14}", ", ".join(f"{n:,} {each}" for each, n in sorted(tally.outcomes.items()))
        )
        for finding, first in tally.findings.items():
            print(f"  --seed {first} --count 1  {finding!a}")
        failed |= bool(tally.findings)
    raise typer.Exit(failed)


@app.command()
def scale(readers: Names = None) -> None:
    """Measure the CPU time and the memory of reading some data, and ten times as much."""
    print(f"{'':14}{'file, MB':>16}{'CPU, s':>16}{'growth':>8}{'memory, MB':>16}")
    failed = False
    for name in _chosen(readers):
        small, large = scaling.costs(name)
        print(
            f"{name:14}{small.file_bytes / 1e6:8.2f}{large.file_bytes / 1e6:8.2f}"
            f"{small.seconds:8.3f}{large.seconds:8.3f}{large.seconds / small.seconds:8.1f}"
            f"{small.peak_bytes / 1e6:8.0f}{large.peak_bytes / 1e6:8.0f}"
        )
        failed |= large.seconds > MAX_GROWTH * max(small.seconds, LEAST_SECONDS)
    raise typer.Exit(failed)


@app.command()
def kill(
    tasks: Annotated[list[str] | None, Argument(help=f"Any of: {', '.join(TASKS)}.")] = None,
    count: Annotated[int, Option(min=1, help="Runs of each task, each killed once.")] = 50,
    seed: Annotated[int, Option(help="Of the moments.")] = 0,
) -> None:
    """Check that a run which is killed resumes to the very same weights, metrics and files."""
    failed = False
    for task in [choose(name, TASKS, "the task") for name in tasks or TASKS]:
        with tempfile.TemporaryDirectory(prefix="stress-") as scratch:
            outcomes = Counter(killing.kill_runs(task, Path(scratch), count, seed))
        for (moment, difference), number in sorted(outcomes.items()):
            print(f"{task:12}{number:4} killed {moment}: {difference or 'the same'}", flush=True)
        failed |= any(difference for _, difference in outcomes)
    raise typer.Exit(failed)


def _chosen(names: list[str] | None) -> list[str]:
    return [choose(name, READERS, "the reader") for name in names or READERS]


if __name__ == "__main__":
    with explain_errors():
        app(prog_name="scripts/stress")
