"""One fine-tuning step of a family's decoder beside transformers', from the same random weights."""

import gc
import importlib.util
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import engine
import zoo
from benchmarks.decode_models import preset
from benchmarks.kernels import print_slowest_kernels
from benchmarks.llama import TOLERANCES, race_alone
from benchmarks.race import Contender, Options, race
from benchmarks.reference_steps import StepReference
from benchmarks.steps import CHECKED_STEPS
from benchmarks.tables import print_race
from zoo import hub
from zoo.config.overrides import Overrides, override, read_config
from zoo.config.recipes import find_recipe
from zoo.config.schema import Config
from zoo.devices.placement import Placement
from zoo.errors import ZooError
from zoo.tasks.perplexity import penalized_loss
from zoo.train.groups import OptimizerGroups
from zoo.train.step import TrainStep
from zoo.train.step_schedule import StepSchedule

ROWS = 4
# On the CPU and on a GPU: the context, and each model with the changes to it.
SIZES: tuple[tuple[int, dict[str, dict[str, int]]], ...] = (
    (256, {f"{name}:mini": {"vocabulary": 257} for name in ("Qwen3", "Gemma3", "Qwen3Moe")}),
    (2048, {"Qwen3:1.7b": {}, "Gemma3:1b": {}, "Qwen3Moe:30b": {"layers": 3}}),
)


class Loss(torch.nn.Module):
    """transformers' own, with its router's loss."""

    def __init__(self, folder: Path, manner: str) -> None:
        super().__init__()
        loader: Any = transformers.AutoModelForCausalLM
        if manner == "Liger":
            from liger_kernel.transformers import AutoLigerKernelForCausalLM as loader
        self.model = loader.from_pretrained(folder, dtype=torch.float32).train()
        has_experts = hasattr(self.model.config, "router_aux_loss_coef")
        self._options = {"use_cache": False} | (
            {"output_router_logits": True} if has_experts else {}
        )
        if manner == "compiled":
            for block in self.model.model.layers:
                block.compile(dynamic=False)
            self.model.loss_function = torch.compile(self.model.loss_function, dynamic=False)

    def forward(self, tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return self.model(tokens, labels=targets, shift_labels=targets, **self._options).loss


def decoder_steps(options: Options) -> bool:
    context, models = SIZES[options.on_gpu]
    chosen = {options.model: models.get(options.model, {})} if options.model else models
    agreements = []
    for name, changes in chosen.items():
        if not (shape := preset(name, context=context, **changes)):
            raise ZooError(f"--model takes a family and its size, such as Qwen3:1.7b, not {name}.")
        with tempfile.TemporaryDirectory() as scratch:
            engine.manual_seed(0)
            zoo.save(hub.build_model(shape), folder := Path(scratch, "model"))
            agreements.append(_compare(name, shape, folder, options))
        gc.collect()
        engine.empty_cache(options.device)
    return all(agreements)


def _compare(name: str, shape: Any, folder: Path, options: Options) -> bool:
    """The contenders run one after another, as they would not fit a GPU together."""
    flags = {"train.device": options.device, "train.dtype": options.dtype}
    config = override(read_config(find_recipe("sft")), Overrides(flags=flags))
    rows = options.batch_size or ROWS
    text = np.random.default_rng(0).integers(0, shape.vocabulary, (rows, shape.context + 1))
    arrays = {"tokens": text[:, :-1], "targets": text[:, 1:]}

    def peer(manner: str) -> Contender:
        reference = StepReference(Loss(folder, manner), None, config, options.peer)
        batch = [torch.tensor(each, device=options.peer).contiguous() for each in arrays.values()]
        return Contender(f"transformers {manner}", partial(reference.step, *batch))

    has_liger = options.on_gpu and importlib.util.find_spec("liger_kernel") is not None
    # Liger patches transformers' classes for good, so it comes last.
    manners = ["eager", *["compiled"] * options.compiled, *["Liger"] * has_liger]
    peers = [race_alone(partial(peer, manner), options) for manner in manners]
    race([ours := _ours(folder, arrays, config)], options, CHECKED_STEPS)
    title = (
        f"{name} step, {shape.layers} layers of {shape.width}, {rows}×{shape.context:,} tokens; "
        f"the losses of {CHECKED_STEPS} steps are compared"
    )
    agree = print_race(title, [ours, *peers], TOLERANCES[options.dtype])
    if options.kernels:
        print_slowest_kernels(ours.run, options)
    return agree


def _ours(folder: Path, arrays: dict[str, np.ndarray], config: Config) -> Contender:
    def loss(model: Any, batch: Any) -> tuple[engine.Tensor, engine.Tensor]:
        total, count, penalty = penalized_loss(model, batch)
        return (total if penalty is None else total + penalty * count), count

    model = zoo.load(folder, device := config.train.device).train()
    groups = OptimizerGroups(model, config, StepSchedule(1, 1, 1))
    step = TrainStep(model, loss, list(groups.optimizers.values()), config.train)
    batch = Placement(device).batch({name: each.astype(np.int32) for name, each in arrays.items()})
    engine.realize(*batch.values(), *groups.tensors().values())
    return Contender("zoo", partial(step, [batch]))
