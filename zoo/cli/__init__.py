"""The `zoo` command. Each command imports its work when it runs, so `--help` is instant."""

import io
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from zoo.cli.console import explain_errors, show_logs

app = typer.Typer(
    help="Train, evaluate and use models, on zoo's own tensor compiler.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

Model = Annotated[str, Argument(metavar="MODEL", help="A run folder.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object on standard output.")]
Dtype = Annotated[str | None, Option(metavar="fp32|bf16|fp16", help="The precision to compute in.")]
Device = Annotated[
    str | None,
    Option(metavar="NAME", help="Such as cpu or cuda:0. The default is the fastest usable one."),
]
Data = Annotated[
    str | None,
    Option(metavar="PATH", help="The data set's files, packed or not, or a folder with them."),
]
BatchSize = Annotated[int | None, Option(help="Examples in a batch.")]


@app.command("list")
def list_recipes(as_json: Json = False) -> None:
    """List the recipes."""
    from zoo.cli.listing import list_command

    list_command(as_json)


@app.command()
def doctor(as_json: Json = False) -> None:
    """List the devices, test each, and say how to mend what is missing."""
    from zoo.cli.doctor import doctor_command

    doctor_command(as_json)


@app.command()
def train(
    recipe: Annotated[
        str | None, Argument(metavar="RECIPE", help="A name from `zoo list`, or a TOML file.")
    ] = None,
    dtype: Dtype = None,
    device: Device = None,
    data: Data = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The run folder. The default is new, in runs/.")
    ] = None,
    epochs: Annotated[float | None, Option(help="Passes over the training data.")] = None,
    steps: Annotated[int | None, Option(min=1, help="Updates, in place of --epochs.")] = None,
    batch_size: BatchSize = None,
    accumulate: Annotated[int | None, Option(help="Batches that make one update.")] = None,
    lr: Annotated[
        float | None, Option(help="The first optimizer's rate. The others keep their ratio to it.")
    ] = None,
    seed: Annotated[int | None, Option(help="Seeds the weights and the data's order.")] = None,
    checkpoint_every: Annotated[
        int | None, Option(metavar="STEPS", help="Save this often, besides once a minute.")
    ] = None,
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="SECTION.KEY=VALUE", help="Change any setting. Repeatable."),
    ] = None,
    tune: Annotated[
        bool, Option("--tune", help="Time each product's kernels first, and use the fastest.")
    ] = False,
    profile: Annotated[
        bool, Option("--profile", help="Write a few steps' kernels to trace.json, for Perfetto.")
    ] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check and print the settings and the counts, and stop.")
    ] = False,
    resume: Annotated[bool, Option("--resume", help="Continue the run in --out.")] = False,
    as_json: Json = False,
) -> None:
    """Train a model by a recipe."""
    from zoo.cli.training import train_command
    from zoo.config.overrides import Overrides

    flags = {
        "data.path": data,
        "train.dtype": dtype,
        "train.device": device,
        "train.epochs": epochs,
        "train.steps": steps,
        "train.batch_size": batch_size,
        "train.accumulate": accumulate,
        "train.seed": seed,
        "train.checkpoint_every": checkpoint_every,
        "train.tune": tune or None,
    }
    overrides = Overrides(assignments or (), flags, lr)
    train_command(recipe, out, overrides, resume, dry_run, profile, as_json)


@app.command("eval")
def evaluate(
    model: Model,
    data: Data = None,
    dtype: Dtype = None,
    device: Device = None,
    batch_size: BatchSize = None,
    as_json: Json = False,
) -> None:
    """Score a trained model on its test set."""
    from zoo.cli.inference import eval_command

    flags = {"data.path": data, "train.dtype": dtype, "eval.batch_size": batch_size}
    eval_command(model, device, flags, as_json)


@app.command()
def predict(
    model: Model,
    inputs: Annotated[list[str], Argument(metavar="INPUT...", help="Picture files.")],
    top: Annotated[int, Option(min=1, help="How many classes to show.")] = 3,
    dtype: Dtype = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Print the most likely classes of pictures."""
    from zoo.cli.inference import predict_command

    predict_command(model, inputs, top, device, {"train.dtype": dtype}, as_json)


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    with show_logs(), explain_errors():
        app(arguments, prog_name="zoo")
