"""The `zoo` command. Each command imports its work when it runs, so `--help` is instant."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from zoo.base.logs import show_logs
from zoo.cli.console import explain_errors
from zoo.cli.ending import orderly_end
from zoo.cli.options import (
    BatchSize,
    CodeFiles,
    Columns,
    Context,
    Data,
    DataSettings,
    Device,
    Devices,
    Draft,
    Dtype,
    Format,
    Inputs,
    Json,
    MinP,
    Model,
    ModelDefaults,
    Quantize,
    RepetitionPenalty,
    SampleSeed,
    Subset,
    Temperature,
    Template,
    TopK,
    TopP,
    by_field,
)
from zoo.cli.reporting import compare, report
from zoo.cli.serving import serve
from zoo.cli.streams import end_with_the_reader, lasting_streams

app = typer.Typer(
    help="Train, evaluate and use models, on zoo's own tensor compiler.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


@app.callback()
def _before_a_command(context: typer.Context) -> None:
    if context.invoked_subcommand in ("generate", "chat"):
        end_with_the_reader()


@app.command("list")
def list_recipes(as_json: Json = False) -> None:
    """List the recipes and the model aliases."""
    from zoo.cli.listing import list_command

    list_command(as_json)


@app.command()
def doctor(
    devices: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Test and time the exchanges between so many devices."),
    ] = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """List the devices, test each, and say how to mend what is missing."""
    from zoo.cli.doctor import doctor_command

    doctor_command(devices, device, as_json)


@app.command()
def train(
    recipe: Annotated[
        str | None,
        Argument(
            metavar="RECIPE",
            help="A name from `zoo list`, a TOML file, or a task as FILE.py:CLASS.",
        ),
    ] = None,
    dtype: Dtype = None,
    device: Device = None,
    devices: Devices = None,
    strategy: Annotated[
        str | None,
        Option(metavar="data|fsdp|tensor", help="How the devices share the work. Default: data."),
    ] = None,
    tensor_parallel: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Split each layer over N devices, inside data or fsdp."),
    ] = None,
    expert_parallel: Annotated[
        bool, Option("--expert-parallel", help="Give each of those devices whole experts.")
    ] = False,
    data: Data = None,
    validation: Annotated[
        list[str] | None, Option(metavar="PATH", help="Held-out data. Repeatable.")
    ] = None,
    subset: Subset = None,
    split: Annotated[
        list[str] | None, Option(metavar="NAME", help="To train on: once, or for each --data.")
    ] = None,
    validation_split: Annotated[
        list[str] | None, Option(metavar="NAME", help="To validate on: likewise.")
    ] = None,
    weights: Annotated[
        str | None, Option(metavar="3,1", help="Each --data's share of the examples.")
    ] = None,
    columns: Columns = None,
    template: Template = None,
    chat_template: Annotated[
        str | None, Option(metavar="FILE|MODEL", help="Use this chat template, and keep it.")
    ] = None,
    start: Annotated[
        str | None,
        Option("--from", metavar="MODEL", help="Fine-tune this alias, hub id or folder."),
    ] = None,
    lora: Annotated[
        int | None, Option(min=1, metavar="RANK", help="With --from, train only adapters.")
    ] = None,
    teacher: Annotated[
        str | None, Option(metavar="MODEL", help="For distill: the model to learn from.")
    ] = None,
    reward: Annotated[
        list[str] | None, Option(metavar="FILE.py:NAME", help="For grpo: a reward. Repeatable.")
    ] = None,
    freeze_backbone: Annotated[
        bool, Option("--freeze-backbone", help="With --from, train only a classifier's head.")
    ] = False,
    class_weights: Annotated[
        str | None,
        Option(metavar="balanced|A,B,...", help="How much each class counts."),
    ] = None,
    quantize: Quantize = None,
    context: Context = None,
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
    eval_every: Annotated[
        int | None, Option(min=1, metavar="STEPS", help="Validate this often.")
    ] = None,
    keep_best: Annotated[
        bool, Option("--keep-best", help="End with the weights that validated best, not the last.")
    ] = False,
    patience: Annotated[
        int | None,
        Option(
            min=0,
            metavar="N",
            help="Stop after N validations that are no better.",
        ),
    ] = None,
    monitor: Annotated[
        str | None, Option(metavar="SCORE", help="What is best goes by this. Default: val_loss.")
    ] = None,
    log: Annotated[
        list[str] | None, Option(metavar="tensorboard|wandb", help="Log there too. Repeatable.")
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
    code: CodeFiles = None,
    as_json: Json = False,
) -> None:
    """Train a model by a recipe."""
    from zoo.cli.training import train_command
    from zoo.config.code import Code
    from zoo.config.overrides import FLAGS, Overrides
    from zoo.config.values import Typed

    given = locals() | {
        "from_model": start,
        "class_weights": class_weights and Typed(class_weights),
        "weights": weights and Typed(weights),
        "columns": by_field(columns),
        "template": by_field(template, "text"),
    }
    flags = {key: given[name] for name, key in FLAGS.items() if given[name] is not False}
    overrides = Overrides(assignments or (), flags, lr, Code().with_files(code or ()))
    train_command(recipe, out, overrides, resume, dry_run, profile, as_json)


@app.command("eval")
def evaluate(
    models: Annotated[
        list[str], Argument(metavar="MODEL...", help="Aliases, hub ids, folders or checkpoints.")
    ],
    data: Data = None,
    subset: Subset = None,
    split: Annotated[
        list[str] | None, Option(metavar="NAME", help="To score. Default: the one held out.")
    ] = None,
    columns: Columns = None,
    template: Template = None,
    dtype: Dtype = None,
    quantize: Quantize = None,
    device: Device = None,
    batch_size: BatchSize = None,
    context: Context = None,
    assignments: DataSettings = None,
    code: CodeFiles = None,
    as_json: Json = False,
) -> None:
    """Score models side by side: their accuracy, perplexity, F1 or Dice."""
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
    eval_command(models, code or (), device, quantize, flags, as_json)


@app.command()
def predict(
    model: Model,
    inputs: Inputs,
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
    top: Annotated[int, Option(min=1, help="How many classes to show.")] = 3,
    dtype: Dtype = None,
    device: Device = None,
    assignments: DataSettings = None,
    code: CodeFiles = None,
    as_json: Json = False,
) -> None:
    """Give the likeliest classes, scores, tags, words or answers, or write the labels of scans."""
    from zoo.cli.inference import Showing, predict_command

    flags = _reading_flags(columns, template, dtype, assignments)
    showing = Showing(out, form, top, as_json)
    predict_command(model, code or (), inputs, passage, device, flags, showing)


@app.command()
def embed(
    model: Model,
    inputs: Inputs,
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
    device: Device = None,
    assignments: DataSettings = None,
    as_json: Json = False,
) -> None:
    """Give a vector for each text or picture."""
    from zoo.cli.embedding import embed_command

    flags = _reading_flags(columns, template, dtype, assignments)
    embed_command(model, inputs, prompt, out, form, device, flags, as_json)


def _reading_flags(
    columns: Columns, template: Template, dtype: Dtype, assignments: DataSettings
) -> dict[str, Any]:
    from zoo.config.overrides import with_assignments

    flags = {"data.columns": by_field(columns), "data.template": by_field(template, "text")}
    return with_assignments(flags | {"train.dtype": dtype}, assignments or ())


@app.command()
def generate(
    model: Model,
    prompt: Annotated[
        str, Argument(metavar="PROMPT", help="The text to continue, or - for standard input.")
    ],
    as_chat: Annotated[
        bool, Option("--chat", help="Answer the prompt as a message, by the chat template.")
    ] = False,
    max_tokens: Annotated[
        int | None, Option(min=1, help="The most new tokens. The default is the model's, or 256.")
    ] = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    repetition_penalty: RepetitionPenalty = None,
    seed: SampleSeed = None,
    model_defaults: ModelDefaults = True,
    dtype: Dtype = None,
    quantize: Quantize = None,
    draft: Draft = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Continue a text with a language model."""
    from zoo.cli.language import SamplingFlags, generate_command

    sampling = SamplingFlags(
        temperature, top_k, top_p, min_p, repetition_penalty, seed, model_defaults
    )
    generate_command(
        model, prompt, as_chat, max_tokens, sampling, device, dtype, quantize, draft, as_json
    )


@app.command()
def chat(
    model: Model,
    system: Annotated[str | None, Option(metavar="TEXT", help="The system message.")] = None,
    max_tokens: Annotated[
        int | None,
        Option(min=1, help="The most tokens in a reply. The default is the model's, or all."),
    ] = None,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    min_p: MinP = None,
    repetition_penalty: RepetitionPenalty = None,
    seed: SampleSeed = None,
    model_defaults: ModelDefaults = True,
    dtype: Dtype = None,
    quantize: Quantize = None,
    draft: Draft = None,
    device: Device = None,
) -> None:
    """Talk with a language model, a line a message."""
    from zoo.cli.language import SamplingFlags, chat_command

    sampling = SamplingFlags(
        temperature, top_k, top_p, min_p, repetition_penalty, seed, model_defaults
    )
    chat_command(model, system, max_tokens, sampling, device, dtype, quantize, draft)


app.command()(compare)
app.command()(report)
app.command()(serve)


@app.command()
def export(
    model: Model,
    out: Annotated[Path, Option(metavar="PATH", help="A new or empty folder, or NAME.gguf.")],
    dtype: Annotated[
        str | None,
        Option(metavar="auto|fp32|bf16|fp16", help="Of the weights. auto keeps the stored one."),
    ] = None,
    quantize: Annotated[
        str | None,
        Option(metavar="q8_0|q4_0|q4_k_m", help="Of a GGUF file, as llama-quantize names them."),
    ] = None,
    adapter: Annotated[
        bool, Option("--adapter", help="Write a LoRA run's adapters alone, for peft.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Write a model as a folder that transformers, timm or peft loads, or as a GGUF file."""
    from zoo.cli.exporting import export_command

    export_command(model, out, dtype, quantize, adapter, as_json)


def main(arguments: Sequence[str] | None = None) -> None:
    with lasting_streams(), orderly_end(), show_logs(), explain_errors():
        try:
            app(arguments, prog_name="zoo")
        finally:
            sys.stdout.flush()  # Here, where a failure is explained, and not as Python exits.
