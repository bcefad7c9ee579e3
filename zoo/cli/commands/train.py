"""`zoo train`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from zoo.cli.commands.options import (
    BatchSize,
    CodeFiles,
    Columns,
    Context,
    Data,
    Device,
    Devices,
    Json,
    Subset,
    Template,
    by_field,
)


def train(
    recipe: Annotated[
        str | None,
        Argument(
            metavar="RECIPE",
            help="A name from `zoo list`, a TOML file, or a task as FILE.py:CLASS.",
        ),
    ] = None,
    dtype: Annotated[
        str | None,
        Option(
            metavar="auto|fp32|bf16|fp16|fp8",
            help="The precision to compute in. The default is auto: bf16 on a GPU that has it.",
        ),
    ] = None,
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
        bool, Option("--expert-parallel", help="With that, give each device whole experts.")
    ] = False,
    data: Data = None,
    validation: Annotated[
        list[str] | None, Option(metavar="PATH", help="Held-out data. Repeatable.")
    ] = None,
    subset: Subset = None,
    split: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="The split to train on: once, or for each --data."),
    ] = None,
    validation_split: Annotated[
        list[str] | None, Option(metavar="NAME", help="The split to validate on, likewise.")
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
    quantize: Annotated[
        str | None,
        Option(
            metavar="int8|int4|nf4|q4_0",
            help="With --lora, keep a language model's frozen matrices in 8 or 4 bits.",
        ),
    ] = None,
    context: Context = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The run folder. The default is new, in runs/.")
    ] = None,
    epochs: Annotated[
        float | None, Option(metavar="N", help="Passes over the training data.")
    ] = None,
    steps: Annotated[
        int | None, Option(min=1, metavar="N", help="Updates, in place of --epochs.")
    ] = None,
    batch_size: BatchSize = None,
    accumulate: Annotated[
        int | None, Option(metavar="N", help="Batches that make one update.")
    ] = None,
    lr: Annotated[
        float | None,
        Option(
            metavar="RATE", help="The first optimizer's rate. The others keep their ratio to it."
        ),
    ] = None,
    seed: Annotated[
        int | None, Option(metavar="N", help="Seeds the weights and the data's order.")
    ] = None,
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
        Option(min=0, metavar="N", help="Stop after N validations that are no better."),
    ] = None,
    monitor: Annotated[
        str | None,
        Option(metavar="SCORE", help="The score that picks the best. Default: val_loss."),
    ] = None,
    log: Annotated[
        list[str] | None, Option(metavar="tensorboard|wandb", help="Log there too. Repeatable.")
    ] = None,
    assignments: Annotated[
        list[str] | None,
        Option("--set", metavar="SECTION.KEY=VALUE", help="Change any setting. Repeatable."),
    ] = None,
    tune: Annotated[
        bool, Option("--tune", help="Autotune: time the kernels first, and use the fastest.")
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
    """Train or fine-tune a model by a recipe.

    zoo train cifar
    zoo train sft --from smollm2 --data chats.jsonl --lora 8
    zoo train classify --from distilbert --data reviews.csv
    zoo train --resume --out runs/cifar
    """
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
