"""The arguments and options that several commands share."""

import re
from typing import Annotated

from typer import Argument, Option

from zoo.base.errors import ZooError

Model = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="An alias or a hub id, with any @REVISION; a folder; a checkpoint; or a GGUF file.",
    ),
]
Format = Annotated[
    str | None, Option("--format", metavar="csv|tsv|jsonl", help="Print a row for each input.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON object on standard output.")]
Dtype = Annotated[
    str | None,
    Option(
        metavar="auto|fp32|bf16|fp16",
        help="The precision to compute in. The default is auto: bf16 on a GPU that has it.",
    ),
]
Quantize = Annotated[
    str | None,
    Option(
        metavar="int8|int4|nf4|fp8|q4_0|none",
        help="Keep a language model's matrices in 8 or 4 bits.",
    ),
]
Draft = Annotated[
    str | None,
    Option(
        metavar="lookup|MODEL",
        help="Guess tokens ahead, from the text so far or by a smaller model. Only speed changes.",
    ),
]
Device = Annotated[
    str | None,
    Option(metavar="NAME", help="Such as cpu or cuda:0. The default is the fastest usable one."),
]
Devices = Annotated[
    int | None,
    Option(min=1, metavar="N", help="Use N devices, starting at --device, which may list them."),
]
Data = Annotated[
    list[str] | None,
    Option(metavar="PATH", help="A file, a folder or a data set's hub id. Repeatable."),
]
Subset = Annotated[
    list[str] | None, Option(metavar="NAME", help="A data set's subset: once, or for each --data.")
]
Columns = Annotated[
    list[str] | None,
    Option("--column", metavar="FIELD=COLUMN", help="Read a field from this column. Repeatable."),
]
Template = Annotated[
    list[str] | None,
    Option(metavar="[FIELD=]TEXT", help="Make the text, or a field, of {columns}. Repeatable."),
]
DataSettings = Annotated[
    list[str] | None,
    Option("--set", metavar="data.KEY=VALUE", help="Say how to read the data. Repeatable."),
]
CodeFiles = Annotated[
    list[str] | None,
    Option("--code", metavar="FILE.py", help="Run this file, for a run's own classes. Repeatable."),
]
BatchSize = Annotated[
    int | None, Option(metavar="N", help="Examples in a batch, over all devices.")
]
System = Annotated[
    str | None, Option(metavar="TEXT", help="Start a chat with this system message.")
]
Temperature = Annotated[
    float | None, Option(metavar="T", help="Lower is more predictable; 0 takes the likeliest.")
]
TopK = Annotated[
    int | None, Option(metavar="K", help="Sample from the K likeliest tokens; 0 is all.")
]
TopP = Annotated[
    float | None,
    Option(metavar="P", help="Sample from the likeliest tokens that make up this share."),
]
MinP = Annotated[
    float | None,
    Option(metavar="P", help="Drop tokens with less than this share of the likeliest's chance."),
]
RepetitionPenalty = Annotated[
    float | None,
    Option(metavar="X", help="Above 1, makes tokens that the text already has less likely."),
]
ModelDefaults = Annotated[
    bool, Option(help="Sample as the checkpoint's settings say, where nothing else is asked for.")
]
Stops = Annotated[
    list[str] | None,
    Option("--stop", metavar="TEXT", help=r"End before this; \n is a line break. Repeatable."),
]
SampleSeed = Annotated[int | None, Option(metavar="N", help="Makes the sampling repeatable.")]
Context = Annotated[
    int | None, Option(min=1, metavar="TOKENS", help="The most tokens in a sequence.")
]


def by_field(given: list[str] | None, usual: str = "") -> dict[str, list[str]] | None:
    """Of --column or --template. A field that is repeated has a value for each --data."""
    values: dict[str, list[str]] = {}
    for each in given or ():
        if not ((found := re.fullmatch(r"\s*(\w+)=(.*)", each, re.DOTALL)) or usual):
            raise ZooError(f"--column takes FIELD=COLUMN, as in prompt=question, not {each!r}.")
        name, value = found.groups() if found else (usual, each)
        values.setdefault(name, []).append(value)
    return values or None
