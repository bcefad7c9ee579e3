"""`zoo export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from zoo.cli.commands.options import (
    CodeFiles,
    Json,
    Model,
)


def export(
    model: Model,
    out: Annotated[Path, Option(metavar="PATH", help="A new or empty folder, or NAME.gguf.")],
    dtype: Annotated[
        str | None,
        Option(
            metavar="auto|fp32|bf16|fp16", help="The weights' dtype. auto keeps the stored one."
        ),
    ] = None,
    quantize: Annotated[
        str | None,
        Option(metavar="q8_0|q4_0|q4_k_m", help="Quantize a GGUF file, as llama-quantize does."),
    ] = None,
    adapter: Annotated[
        bool, Option("--adapter", help="Write a LoRA run's adapters alone, for peft.")
    ] = False,
    code: CodeFiles = None,
    as_json: Json = False,
) -> None:
    """Write a model for transformers, timm, peft or llama.cpp.

    zoo export runs/sft --out tuned
    zoo export runs/sft --out adapter --adapter
    zoo export runs/sft --out tuned.gguf --quantize q4_k_m
    """
    from zoo.cli.exporting import export_command

    export_command(model, code or (), out, dtype, quantize, adapter, as_json)
