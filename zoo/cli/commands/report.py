"""`zoo report` and `zoo compare`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from zoo.base.errors import ZooError
from zoo.cli.commands.options import Json


def report(
    run: Annotated[Path, Argument(metavar="RUN", help="A run folder.")],
    out: Annotated[
        Path | None, Option(metavar="FILE.html", help="The default is the run's report.html.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a run's report, also of one that was killed.

    zoo report runs/cifar
    """
    from zoo.base.logs import printable
    from zoo.cli.console import print_json
    from zoo.files.atomic import write_atomically
    from zoo.report.page import render_report
    from zoo.runs.accounts import read_account
    from zoo.runs.folder import RunFolder

    folder = RunFolder(run.expanduser())
    account, page = read_account(folder), _page(out) if out else folder.report
    if out or account.state != "running" or not page.exists():  # A run writes its own.
        write_atomically(page, render_report(account).encode())
    if as_json:
        print_json({**account.results, "state": account.state, "report": str(page)})
    else:
        print(printable(f"{page}: {account.state} at {account.progress}."))


def compare(
    runs: Annotated[
        list[Path], Argument(metavar="RUN...", help="Run folders, or the folder that holds them.")
    ],
    out: Annotated[
        Path | None, Option(metavar="FILE.html", help="Also write a page with the curves overlaid.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show runs side by side, with the settings that differ.

    zoo compare runs/cifar runs/cifar-2 --out both.html
    """
    from zoo.base.logs import printable
    from zoo.cli.console import print_json
    from zoo.files.atomic import write_atomically
    from zoo.report.comparison import Comparison
    from zoo.runs.accounts import read_account
    from zoo.runs.folder import RunFolder

    page = _page(out) if out else None
    folders = {each.resolve(): each for run in runs for each in _runs_in(run.expanduser())}
    comparison = Comparison([read_account(RunFolder(path)) for path in folders.values()])
    if page:
        write_atomically(page, comparison.as_page().encode())
    if as_json:
        print_json(comparison.as_object())
    else:
        print(printable(comparison.as_text()))


def _page(out: Path) -> Path:
    if out.suffix.lower() not in (".html", ".htm"):
        raise ZooError(f"--out takes the name of a page, such as {out.stem or 'page'}.html.")
    return out.expanduser()


def _runs_in(path: Path) -> list[Path]:
    inner = [] if (path / "config.toml").exists() else sorted(path.glob("*/config.toml"))
    return [config.parent for config in inner] or [path]
