"""`zoo eval`, `zoo predict` and `zoo embed`: a model over some data."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from zoo.cli.commands.options import (
    BatchSize,
    CodeFiles,
    Columns,
    Context,
    Data,
    DataSettings,
    Device,
    Devices,
    Dtype,
    Format,
    Json,
    Model,
    Quantize,
    Subset,
    Template,
    by_field,
)


def evaluate(
    models: Annotated[
        list[str], Argument(metavar="MODEL...", help="Aliases, hub ids, folders or checkpoints.")
    ],
    data: Data = None,
    subset: Subset = None,
    split: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="The split to score. Default: the held-out one."),
    ] = None,
    columns: Columns = None,
    template: Template = None,
    dtype: Dtype = None,
    quantize: Quantize = None,
    device: Device = None,
    devices: Devices = None,
    batch_size: BatchSize = None,
    context: Context = None,
    assignments: DataSettings = None,
    code: CodeFiles = None,
    as_json: Json = False,
) -> None:
    """Score models: accuracy, perplexity, F1, recall or Dice.

    zoo eval runs/cifar
    zoo eval smollm2 runs/sft --data chats.jsonl
    """
    from zoo.cli.scoring import eval_command
    from zoo.config.overrides import with_assignments

    flags = {
        "data.path": data,
        "data.subset": subset,
        "data.validation_split": split,
        "data.columns": by_field(columns),
        "data.template": by_field(template, "text"),
        "data.context": context,
        "train.dtype": dtype,
        "eval.batch_size": batch_size,
    }
    flags = with_assignments(flags, assignments or ())
    eval_command(models, code or (), device, devices, quantize, flags, as_json)


def predict(
    model: Model,
    inputs: Annotated[
        list[str],
        Argument(
            metavar="INPUT...",
            help="Texts, pictures or scans; a table or a folder of them; or - for standard input.",
        ),
    ],
    passage: Annotated[
        str | None, Option(metavar="TEXT|FILE", help="What the questions are about.")
    ] = None,
    out: Annotated[
        Path | None,
        Option(metavar="PATH", help="A new .csv, .tsv or .jsonl file; or a folder, for scans."),
    ] = None,
    form: Format = None,
    columns: Columns = None,
    template: Template = None,
    top: Annotated[int, Option(min=1, metavar="N", help="How many classes to show.")] = 3,
    dtype: Dtype = None,
    device: Device = None,
    devices: Devices = None,
    batch_size: BatchSize = None,
    assignments: DataSettings = None,
    code: CodeFiles = None,
    as_json: Json = False,
) -> None:
    """Give a model's classes, scores, tags or answers.

    It also fills in a [MASK], and writes the labels of scans.

    zoo predict runs/cifar photo.jpg
    zoo predict runs/reviews test.parquet --out predictions.csv
    """
    from zoo.cli.predicting import OutputFlags, predict_command

    flags = _reading_flags(columns, template, dtype, batch_size, assignments)
    output = OutputFlags(out, form, top, as_json)
    predict_command(model, code or (), inputs, passage, device, devices, flags, output)


def embed(
    model: Model,
    inputs: Annotated[
        list[str],
        Argument(
            metavar="INPUT...",
            help="Texts or pictures; a table or a folder of them; or - for standard input.",
        ),
    ],
    prompt: Annotated[
        str | None,
        Option(metavar="NAME|TEXT", help="Put this, or the model's prompt so named, before each."),
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="A new .npy, .csv, .tsv or .jsonl file.")
    ] = None,
    form: Format = None,
    columns: Columns = None,
    template: Template = None,
    dtype: Dtype = None,
    quantize: Quantize = None,
    device: Device = None,
    devices: Devices = None,
    batch_size: BatchSize = None,
    assignments: DataSettings = None,
    as_json: Json = False,
) -> None:
    """Give a vector for each text or picture.

    zoo embed minilm "A charming film." "A dull one." --json
    zoo embed dinov2 photos --out vectors.npy
    """
    from zoo.cli.embedding import embed_command

    flags = _reading_flags(columns, template, dtype, batch_size, assignments)
    embed_command(model, inputs, prompt, out, form, device, devices, quantize, flags, as_json)


def _reading_flags(
    columns: Columns,
    template: Template,
    dtype: Dtype,
    batch_size: BatchSize,
    assignments: DataSettings,
) -> dict[str, Any]:
    from zoo.config.overrides import with_assignments

    flags = {"data.columns": by_field(columns), "data.template": by_field(template, "text")}
    running = {"train.dtype": dtype, "eval.batch_size": batch_size}
    return with_assignments({**flags, **running}, assignments or ())
