"""Estimates the memory that a training step takes on each device, and refuses what cannot fit."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import engine
from engine import Tensor, nn
from zoo.config.schema import Config
from zoo.config.sections import TextData, TrainConfig
from zoo.data.images.standard import DATA_SETS
from zoo.devices.placement import Placement
from zoo.errors import ZooError
from zoo.models.base import Model
from zoo.models.decoders.interface import BlockSizes, LanguageModel, LanguageSettings
from zoo.tasks.losses import tensors_in
from zoo.tasks.model_builder import sequence_length
from zoo.tasks.task import Task

_STATE_SLOTS = {"adam": 2, "adamw": 2, "lamb": 2}  # Values for each weight. Others keep one.

log = logging.getLogger(__name__)


def memory_needed(model: nn.Module, config: Config, task: Task | None = None) -> dict[str, int]:
    """The bytes on the fullest device, by their use and in total. The model is not sharded.

    The `task` has any frozen models, and the batch for a model of the user's own.
    """
    train, held = config.train, _held_values(model, config.train)
    tensors = [*model.parameters(), *model.buffers()]
    trained = sum(held(each) for each in tensors if each.requires_grad)
    slots = max(_STATE_SLOTS.get(entry.name, 1) for entry in config.optimizer.values())
    rows = train.batch_size if train.strategy == "tensor" else -(-train.batch_size // train.devices)
    parts = {
        "weights": sum(held(each) * each.element_size() for each in tensors),
        "gradients": 4 * trained * (2 if train.accumulate > 1 else 1),
        "optimizer": 4 * trained * slots,
        "activations": rows * _bytes_of_an_example(model, config, task),
    }
    if task and task.frozen:
        frozen = sum(each.nbytes for other in task.frozen.values() for each in other.parameters())
        parts["frozen"] = frozen // train.weight_parts
    if train.strategy == "fsdp" and train.devices > 1:  # The largest weight and its gradient.
        parts["gathered"] = 2 * max(each.nbytes for each in model.parameters())
    return {**parts, "total": sum(parts.values())}


def at_its_leanest(config: Config) -> Config:
    """But under FSDP, a step that would not fit recomputes its activations by itself."""
    recomputes = config.train.checkpoint_activations or config.train.strategy != "fsdp"
    return replace(config, train=replace(config.train, checkpoint_activations=recomputes))


def check_room(memory: dict[str, int], config: Config, placement: Placement, refuse: bool) -> None:
    """It takes no model, which its error would keep alive for the next plan to initialize."""
    train, room = config.train, placement.memory()[1]
    if memory["total"] <= room:
        return
    if memory["total"] - memory["activations"] > room:
        adapters = "" if config.finetune.lora_rank else "fine-tune with --lora, "
        if config.finetune.lora_rank and not config.finetune.packing:
            adapters = "pass --quantize nf4, "
        remedy = (
            f"Choose a smaller model, {adapters}use a --device with more memory, or split it over "
            "more --devices with --strategy fsdp"
        )
    else:
        remedy = "Lower --batch-size (and raise --accumulate) or --context"
        if not train.checkpoint_activations:
            remedy += ", or --set train.checkpoint_activations=true"
    each, holder = (" on each device", "each") if train.devices > 1 else ("", train.device)
    problem = (
        f"this run needs about {memory['total'] / 2**30:,.1f} GiB{each}, of which "
        f"{memory['activations'] / 2**30:,.1f} is for activations, and {holder} has "
        f"{room / 2**30:,.1f} GiB. {remedy}."
    )
    if refuse:
        raise ZooError(problem)
    log.warning("It would not fit: %s", problem)


def working_bytes(train: TrainConfig) -> int:
    """Of a value in the precision that the step computes in."""
    return 4 if train.dtype == "fp32" else 2


def context_of(model: Any, config: Config) -> int:
    data = config.data if isinstance(config.data, TextData) else TextData()
    return sequence_length(data.context, model.config.context, data.CONTEXT)


def _held_values(model: nn.Module, train: TrainConfig) -> Callable[[Tensor], int]:
    """Gives how many of a tensor's values the first device holds, which gets any odd ones."""
    units = {}  # How many whole pieces a tensor that is split has.
    if train.strategy == "fsdp":
        for each in model.parameters():
            even = (size for size in each.shape if size % train.devices == 0)
            units[id(each)] = next(even, max(each.shape, default=1))
    if train.strategy == "tensor":
        for tensor, cut in (pair for module in model.modules() for pair in module.tensor_cuts()):
            units[id(tensor)] = tensor.shape[cut.dim] // (cut.unit * cut.runs)
    return lambda each: _largest_part(each.numel(), units.get(id(each), 1), train.devices)


def _largest_part(values: int, units: int, devices: int) -> int:
    return values // units * -(-units // devices)


def _bytes_of_an_example(model: nn.Module, config: Config, task: Task | None) -> int:
    if isinstance(model, LanguageModel):
        tokens = context_of(model, config) * getattr(config.data, "SEQUENCES", 1)
        return tokens * _bytes_of_a_token(model.config, config)
    if task and not (isinstance(model, Model) or config.data.name):
        outputs = _layer_outputs(model, lambda: task.summed_loss(model, task.batch(0, 0)))
        return working_bytes(config.train) * outputs // config.train.batch_size
    example = _example(model, config)
    return working_bytes(config.train) * _layer_outputs(model, lambda: model(*example))


def _bytes_of_a_token(shape: LanguageSettings, config: Config) -> int:
    """What the backward pass reads: each block's residual sums in float32, its products' operands
    and results in the working precision, and the logits with their gradient."""
    size, width = working_bytes(config.train), shape.width
    devices = config.train.devices if config.train.strategy == "tensor" else 1

    def block_bytes(block: BlockSizes) -> int:
        attention = _largest_part(block.attention, block.key_value_heads, devices)
        # With an adapter, what feeds the activation is kept as the product and its change.
        copies = 1 + (1 + block.gated) * (2 if config.finetune.lora_rank else 1)
        values = 2 * width + attention + copies * -(-block.hidden // devices) + block.other
        return 2 * 4 * width + size * values

    blocks = list(map(block_bytes, shape.block_sizes()))
    kept = 4 * width * len(blocks) if config.train.checkpoint_activations else sum(blocks)
    return kept + max(blocks) + 2 * size * -(-shape.vocabulary // devices)


def _layer_outputs(model: nn.Module, run: Callable[[], object]) -> int:
    """How many values the layers with weights give in `run`. Nothing is computed."""
    sizes: list[int] = []
    layers = [each for each in model.modules() if list(each.parameters(recurse=False))]
    hooks = [
        each.register_forward_hook(
            lambda *call: sizes.extend(map(Tensor.numel, tensors_in(call[2])))
        )
        for each in layers
    ]
    training = model.training
    try:
        with engine.no_grad():
            model.eval()
            run()
    finally:
        model.train(training)
        for hook in hooks:
            hook.remove()
    return sum(sizes)


def _example(model: nn.Module, config: Config) -> tuple[Tensor | None, ...]:
    if isinstance(model, Model):
        return model.example(context_of(model, config) if model.kind == "encoder" else 0)
    like = next(model.parameters())
    return (like.new_zeros(1, *DATA_SETS[config.data.name].shape),)
