"""The command line of scripts/bench."""

import os
import re
from pkgutil import resolve_name
from typing import Annotated

import torch
import typer
from typer import Argument, Option

import engine
from benchmarks.race import Options, keep_freed_memory
from zoo.base.errors import ZooError
from zoo.base.logs import show_logs
from zoo.cli.console import explain_errors
from zoo.config.values import choose
from zoo.devices.hardware import DTYPES, choose_device

# A function, imported when it is wanted, and any arguments before the options. Each prints its
# results, and returns whether the contenders agreed.
QUICK = {
    "gemm": ("gemm:gemm",),
    "attention": ("attention:attention",),
    "mnist": ("steps:training_step", "mnist"),
    "cifar": ("steps:training_step", "cifar"),
    "gpt": ("gpt:gpt_step", "mini"),
    "replay": ("replay:replay",),
    "custom": ("custom:custom_kernel",),
}
WORKLOADS = QUICK | {
    "tiles": ("custom_tiles:custom_tiles",),
    "gpt2": ("gpt:gpt_step", "124m"),
    "llama": ("llama:llama_step",),
    "decoders": ("decoders:decoder_steps",),
    "qlora": ("decoders:quantized_step",),
    "layers": ("layers:layer_products",),
    "recipe": ("recipe:whole_recipe",),
    **{
        name: ("model_steps:model_step", name)
        for name in ("resnet18", "resnet50", "bert", "unet3d")
    },
    "outside": ("outside:compiled_steps",),
    "plain": ("outside:plain_steps",),
    "backend": ("backend:torch_backend",),
    "lengths": ("long_loops:varied_lengths",),
    "growth": ("long_loops:memory_growth",),
    "ranks": ("ranks:two_ranks",),
    "loader": ("loader:image_loader",),
    "finetune": ("fine_tuning:fine_tune",),
    "sums": ("sums:sums",),
    "distill": ("distillation:distillation",),
    "embed": ("retrieval:retrieval",),
    "speedrun": ("speedrun:speedrun",),
    **{name: (f"policy_steps:{name}_step",) for name in ("dpo", "grpo")},
    "decode": ("decode:decode",),
    "draft": ("drafting:drafting",),
    "serve": ("serving:serve",),
    "soak": ("serving_soak:soak",),
}
FURTHER_DTYPES = {"fp8": {"gemm", "llama"}, "int8": {"gemm"}, "tf32": {"gemm"}}  # and their takers

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.command()
def bench(
    workloads: Annotated[
        list[str] | None,
        Argument(help=f"Any of: {', '.join(WORKLOADS)}. The default: {', '.join(QUICK)}."),
    ] = None,
    device: Annotated[str, Option(help="cpu, cuda:N, vulkan:N or opencl:N.")] = "auto",
    dtype: Annotated[
        str | None,
        Option(
            help="fp32, bf16 (CUDA's default) or fp16; fp8 for gemm and llama; gemm's int8, tf32."
        ),
    ] = None,
    compiled: Annotated[
        bool, Option("--compile/--no-compile", help="Time torch.compile too.")
    ] = True,
    rounds: Annotated[int, Option(min=1, help="Turns that each contender gets.")] = 5,
    batch_size: Annotated[
        int | None, Option(min=1, help="The default is the recipe's; at most 500 for a CPU step.")
    ] = None,
    size: Annotated[
        list[str] | None,
        Option(metavar="N|MxNxK", help="For gemm, repeatable; or pixels for finetune."),
    ] = None,
    kernels: Annotated[int, Option(min=0, help="How many of a step's kernels to list.")] = 10,
    vocabulary: Annotated[int | None, Option(min=2, help="For gpt, gpt2 and llama.")] = None,
    data: Annotated[
        str | None,
        Option(help="For recipe, ranks, loader, finetune, distill and embed; see the manual."),
    ] = None,
    epochs: Annotated[float | None, Option(help="For recipe, finetune and embed.")] = None,
    model: Annotated[
        str | None,
        Option(help="A model, a size such as 8b or Qwen3:8b, or a row of outside or plain."),
    ] = None,
    quantize: Annotated[str | None, Option(help="For those, as zoo's own.")] = None,
    llama_bench: Annotated[
        str | None, Option(metavar="PATH", help="For decode: llama.cpp's program, as the peer.")
    ] = None,
    llama_server: Annotated[
        str | None, Option(metavar="PATH", help="For serve: llama.cpp's server, as the peer.")
    ] = None,
    clients: Annotated[int | None, Option(min=1, help="For serve and soak.")] = None,
    requests: Annotated[int | None, Option(min=1, help="For soak.")] = None,
    lora: Annotated[bool, Option("--lora", help="For llama, decoders, dpo and grpo.")] = False,
    steps: Annotated[int | None, Option(min=20, help="For the long loops and runs.")] = None,
    prompt_tokens: Annotated[int | None, Option(min=1, help="For qlora, serve and decode.")] = None,
    new_tokens: Annotated[int | None, Option(min=1, help="For serve and draft.")] = None,
    kv_cache_dtype: Annotated[str, Option(metavar="auto|fp8", help="For serve.")] = "auto",
    draft: Annotated[str | None, Option(metavar="lookup|MODEL", help="For draft and soak.")] = None,
) -> None:
    """Time the same work in zoo and in PyTorch, in turns, and check that the results agree."""
    names = [choose(name, WORKLOADS, "a workload") for name in workloads or []]
    device = choose_device(device)
    on_gpu = device.startswith("cuda")
    if on_gpu and not torch.cuda.is_available():
        raise ZooError(f"this PyTorch cannot use {device}, so there is nothing to compare with.")
    further = [x for x, takers in FURTHER_DTYPES.items() if names and takers.issuperset(names)]
    dtype = choose(dtype or ("bf16" if on_gpu else "fp32"), [*DTYPES, *further], "--dtype")
    sizes = [_parse_size(text) for text in size or []]
    options = Options(
        *(device, dtype, rounds, compiled, batch_size, epochs, data, sizes, kernels, vocabulary),
        *(model, quantize, llama_bench, clients, requests, lora, steps),
        *(prompt_tokens, new_tokens, kv_cache_dtype, draft, llama_server),
    )
    torch.backends.cudnn.allow_tf32 = False  # So that fp32 means the same on both sides.
    if not on_gpu:
        keep_freed_memory()
    facts = ", ".join(f"{name} {value}" for name, value in engine.device_info(device).items())
    print(f"{device}: {facts}")
    print(f"{dtype}; PyTorch {torch.__version__} with {torch.get_num_threads()} CPU threads")
    if hasattr(os, "getloadavg"):
        print(f"load average {os.getloadavg()[0]:.1f}; busy cores slow PyTorch's threads the most")
    if wrong := [name for name in names or QUICK if not run_workload(name, options)]:
        raise ZooError(f"the results of {', '.join(wrong)} disagree, so those times mean nothing.")


def run_workload(name: str, options: Options) -> bool:
    function, *arguments = WORKLOADS[name]
    return bool(resolve_name(f"benchmarks.{function}")(*arguments, options))


def _parse_size(text: str) -> tuple[int, int, int]:
    if not re.fullmatch(r"[1-9]\d{0,5}((x[1-9]\d{0,5}){2})?", text):
        raise ZooError(f"--size takes a number or MxNxK, as in 512x64x256, not {text!r}.")
    rows, columns, depth = (list(map(int, text.split("x"))) * 3)[:3]
    return rows, columns, depth


def main() -> None:
    with show_logs(), explain_errors():
        app(prog_name="scripts/bench")
