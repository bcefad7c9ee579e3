"""The `zoo` command. `commands/` has each command's flags, and the modules here do its work."""

import sys
from collections.abc import Callable, Sequence
from typing import Annotated

import typer

from zoo.base.logs import show_logs
from zoo.cli.commands.export import export
from zoo.cli.commands.generate import chat, generate
from zoo.cli.commands.help import Command
from zoo.cli.commands.machine import doctor, list_recipes
from zoo.cli.commands.predict import embed, evaluate, predict
from zoo.cli.commands.report import compare, report
from zoo.cli.commands.serve import serve
from zoo.cli.commands.train import train
from zoo.cli.console import explain_errors
from zoo.cli.ending import orderly_end
from zoo.cli.streams import end_with_the_reader, lasting_streams

COMMANDS: dict[str, Callable[..., None]] = {
    "train": train,
    "eval": evaluate,
    "compare": compare,
    "report": report,
    "predict": predict,
    "embed": embed,
    "generate": generate,
    "chat": chat,
    "serve": serve,
    "export": export,
    "list": list_recipes,
    "doctor": doctor,
}

app = typer.Typer(
    help="Train, evaluate and use models, on zoo's own tensor compiler.",
    epilog="`zoo COMMAND --help` gives a command's flags, with examples.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for _name, _function in COMMANDS.items():
    app.command(_name, cls=Command)(_function)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"zoo {version('zoo')}")
        raise typer.Exit


@app.callback()
def _before_a_command(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    if context.invoked_subcommand in ("generate", "chat"):
        end_with_the_reader()


def main(arguments: Sequence[str] | None = None) -> None:
    with lasting_streams(), orderly_end(), show_logs(), explain_errors():
        try:
            app(arguments, prog_name="zoo")
        finally:
            sys.stdout.flush()  # Here, where a failure is explained, and not as Python exits.
