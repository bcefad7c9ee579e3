"""The command line of scripts/replay."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from process_replay.comparison import VERDICTS, match
from process_replay.trees import ReplayError, find_commit, record_commit, record_tree
from zoo.base.errors import suggest
from zoo.cli.console import explain_errors
from zoo.config.recipes import built_in_recipes

ROOT = Path(__file__).resolve().parents[2]
TARGETS = ("avx2", "avx512", "avx512_bf16", "neon", "sm_80", "sm_90", "opencl", "moltenvk")

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.command()
def replay(
    revision: Annotated[str, Argument(metavar="REV", help="A branch, a tag or a commit.")],
    target: Annotated[
        list[str] | None, Option(help=f"Any of: {', '.join(TARGETS)}. The default is all.")
    ] = None,
    recipe: Annotated[list[str] | None, Option(help="Repeatable. The default is all.")] = None,
    diff: Annotated[bool, Option("--diff", help="Show how each changed kernel changed.")] = False,
) -> None:
    """Show which kernels of the recipes' training steps differ between REV and the working tree.

    The exit status is 0 if none does, 1 if any does, and 2 after an error.
    """
    targets, recipes = target or TARGETS, recipe or []
    for kind, names, known in (
        ("target", targets, TARGETS),
        ("recipe", recipes, built_in_recipes()),
    ):
        for name in names:
            if name not in known:
                raise ReplayError(f"{name!r} is not a {kind}. {suggest(name, known)}")
    old = record_commit(ROOT, find_commit(ROOT, revision), targets, recipes)
    new = record_tree(ROOT, "the working tree", targets, recipes)
    different = False
    for step in old | new:
        matches = match(old.get(step, []), new.get(step, []))
        total = sum((each.counts for each in matches), Counter())
        print(f"{step}: {', '.join(f'{total[verdict]} {verdict}' for verdict in VERDICTS)}")
        for each in matches:
            if each.old or each.new:
                different = True
                counts = (f"{count} {verdict}" for verdict, count in each.counts.items() if count)
                print(f"  {each.name}: {', '.join(counts)}")
                for line in each.diff() if diff else ():
                    print(f"    {line}")
    raise typer.Exit(int(different))


def main() -> None:
    with explain_errors():
        app(prog_name="scripts/replay")
