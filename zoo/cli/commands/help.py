"""Lays out a command's `--help`: its examples, then its flags under headings."""

import inspect
from typing import Any

from typer.core import TyperCommand

# A flag stands under the same heading in every command. Any other stands first, under "Options".
HEADINGS = {
    "Data": "data validation subset split validation-split weights column template chat-template",
    "Fine-tuning": "from lora freeze-backbone teacher reward",
    "Training": "epochs steps accumulate lr class-weights checkpoint-every",
    "Validation": "eval-every keep-best patience monitor",
    "Sampling": "max-tokens temperature top-k top-p min-p repetition-penalty model-defaults",
    "Access": "host port api-key allow-origin",
    "Speed and memory": "batch-size context dtype quantize draft slots queue cache-tokens "
    "kv-cache-dtype tune profile",
    "Devices": "device devices strategy tensor-parallel expert-parallel",
    "Output": "out format top log json",
}
_HEADING_OF = {f"--{flag}": title for title, flags in HEADINGS.items() for flag in flags.split()}


class Command(TyperCommand):
    """The paragraph of its docstring whose lines start with `zoo` has its examples."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = (x for x in self.params if x.param_type_name == "argument")
        return [
            *(f"{x.metavar}" if x.required else f"[{x.metavar}]" for x in arguments),
            "[OPTIONS]",
        ]

    def format_help_text(self, ctx: Any, formatter: Any) -> None:
        for paragraph in inspect.cleandoc(self.help or "").split("\n\n"):
            formatter.write_paragraph()
            if paragraph.startswith("zoo "):  # Never wrapped, so that they can be pasted.
                formatter.write("".join(f"    {line}\n" for line in paragraph.splitlines()))
            else:
                with formatter.indentation():
                    formatter.write_text(paragraph)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows: dict[str, list[tuple[str, str]]] = {
            x: [] for x in ("Arguments", "Options", *HEADINGS)
        }
        parameter: Any
        for parameter in self.params:
            if parameter.param_type_name == "argument":
                rows["Arguments"].append((parameter.metavar, parameter.help))
            else:
                rows[_HEADING_OF.get(parameter.opts[0], "Options")].append(_row(parameter))
        for title in filter(rows.get, rows):
            with formatter.section(title):
                formatter.write_dl(rows[title])


def _row(option: Any) -> tuple[str, str]:
    if option.is_flag:
        return " / ".join([*option.opts, *option.secondary_opts]), option.help
    default = "" if option.default is None else f" Default: {option.default}."
    return f"{option.opts[0]} {option.metavar}", option.help + default
