"""Models of transformers and timm under one PyTorch loop, compiled by zoo and by Inductor."""

import copy
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import timm
import torch
import transformers

import zoo_torch
from benchmarks.kernels import print_slowest_kernels
from benchmarks.race import Contender, Options, disagreement, race
from benchmarks.reference import TORCH_DTYPES
from benchmarks.tables import duration, print_table, verdict
from zoo.config.values import choose

TOLERANCE = 0.05  # The back ends draw different dropout masks.
TOKENS, PIXELS = 512, 224
Work = tuple[torch.nn.Module, Callable[[Any], Any]]  # a model, and from it to its loss


def _text(head: str, kind: str, rows: int, device: str, **settings: Any) -> Work:
    config = transformers.AutoConfig.for_model(kind, use_cache=False, **settings)
    tokens = torch.randint(5, 1000, (rows, TOKENS), device=device)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config)
    return model, lambda model: model(input_ids=tokens, labels=tokens).loss


def _images(name: str, rows: int, device: str) -> Work:
    images = torch.randn(rows, 3, PIXELS, PIXELS, device=device)
    labels, layout = torch.randint(1000, (rows,), device=device), torch.channels_last
    images, model = (
        images.to(memory_format=layout),
        timm.create_model(name).to(memory_format=layout),
    )
    return model, lambda model: torch.nn.functional.cross_entropy(model(images), labels)


QWEN = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28}
QWEN |= {"num_attention_heads": 16, "num_key_value_heads": 8}  # Qwen3 0.6B
# A model, and its rows on a GPU and on a CPU, where it has any.
WORK: dict[str, tuple[Callable[[int, str], Work], int, int]] = {
    "gpt2": (partial(_text, "CausalLM", "gpt2"), 32, 1),
    "qwen3": (partial(_text, "CausalLM", "qwen3", **QWEN), 16, 0),
    "bert": (partial(_text, "MaskedLM", "bert"), 32, 1),
    "modernbert": (partial(_text, "MaskedLM", "modernbert"), 32, 0),
    "t5": (partial(_text, "Seq2SeqLM", "t5", decoder_start_token_id=0), 32, 0),
    "resnet50": (partial(_images, "resnet50"), 128, 8),
    "efficientnet": (partial(_images, "efficientnet_b0"), 128, 8),
    "convnext": (partial(_images, "convnext_tiny"), 128, 0),
    "vit": (partial(_images, "vit_small_patch16_224"), 128, 8),
    "swin": (partial(_images, "swin_tiny_patch4_window7_224"), 128, 0),
}


def _contender(title: str, backend: Any, work: Work, options: Options) -> Contender:
    model, loss_of = copy.deepcopy(work[0]).to(options.peer).train(), work[1]
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    compiled, dtype = torch.compile(model, backend=backend), TORCH_DTYPES[options.dtype]

    def step() -> float:
        optimizer.zero_grad()
        with torch.autocast(torch.device(options.peer).type, dtype, dtype != torch.float32):
            loss = loss_of(compiled)
        loss.backward()
        optimizer.step()
        return loss.item()

    return Contender(title, step)


def torch_backend(options: Options) -> bool:
    torch.backends.cudnn.benchmark = True
    rows, ratios, errors = [], [], []
    for name in [choose(options.model, WORK, "--model")] if options.model else WORK:
        make, on_gpu, on_cpu = WORK[name]
        if not (count := options.batch_size or (on_gpu if options.on_gpu else on_cpu)):
            continue
        torch._dynamo.reset()
        work, backends = make(count, options.peer), {"zoo": zoo_torch.backend, "torch": "inductor"}
        race(pair := [_contender(*each, work, options) for each in backends.items()], options)
        ratios.append(pair[1].seconds / pair[0].seconds)
        errors.append(disagreement(*pair))
        times = [duration(x) for each in pair for x in (each.seconds, each.first_seconds)]
        rows.append([name, *times, f"{ratios[-1]:.2f}", verdict(errors[-1], TOLERANCE)])
        print(*rows[-1], sep="  ", flush=True)
        if options.model and options.kernels:
            print_slowest_kernels(pair[0].run, options)
    print("\nA training step under torch.compile")
    print_table(
        ["", "zoo", "its first", "Inductor", "its first", "speed ratio", "difference"], rows
    )
    print(f"  geometric mean {statistics.geometric_mean(ratios):.2f}")
    print(f"  left to PyTorch: {', '.join(zoo_torch.left_to_pytorch()) or 'nothing'}")
    return max(errors) <= TOLERANCE
