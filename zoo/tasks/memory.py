"""Estimates the memory of a language model's training step, and refuses one that cannot fit."""

import logging
from typing import Any

import engine
from zoo.config.schema import Config
from zoo.errors import ZooError
from zoo.models import LlamaConfig

_STATE_SLOTS = {"adam": 2, "adamw": 2}  # Values for each weight. The other optimizers keep one.

log = logging.getLogger(__name__)


def memory_needed(model: Any, config: Config, context: int) -> tuple[int, dict[str, int]]:
    """How many weights are trained, and the bytes by their use and in total."""
    tensors = [*model.parameters(), *model.buffers()]
    trained = sum(each.numel() for each in tensors if each.requires_grad)
    slots = max(_STATE_SLOTS.get(entry.name, 1) for entry in config.optimizer.values())
    parts = {
        "weights": sum(each.numel() * each.element_size() for each in tensors),
        "gradients": 4 * trained * (2 if config.train.accumulate > 1 else 1),
        "optimizer": 4 * trained * slots,
        "activations": config.train.batch_size * context * _bytes_of_a_token(model.config, config),
    }
    return trained, {**parts, "total": sum(parts.values())}


def check_room(memory: dict[str, int], config: Config, refuse: bool) -> None:
    train, room = config.train, engine.memory_info(config.train.device)[1]
    if memory["total"] <= room:
        return
    if memory["total"] - memory["activations"] > room:
        adapters = "" if config.finetune.lora_rank else "fine-tune with --lora, "
        if config.finetune.lora_rank and not config.finetune.packing:
            adapters = "pass --quantize nf4, "
        remedy = f"Choose a smaller model, {adapters}or use a --device with more memory"
    else:
        remedy = "Lower --batch-size (and raise --accumulate) or --context"
        if not train.checkpoint_activations:
            remedy += ", or --set train.checkpoint_activations=true"
    problem = (
        f"this run needs about {memory['total'] / 2**30:,.1f} GiB, of which "
        f"{memory['activations'] / 2**30:,.1f} is for activations, and {train.device} has "
        f"{room / 2**30:,.1f} GiB. {remedy}."
    )
    if refuse:
        raise ZooError(problem)
    log.warning("It would not fit: %s", problem)


def _bytes_of_a_token(shape: Any, config: Config) -> int:
    """What the backward pass reads: each block's residual sums in float32, its products' operands
    and results in the working precision, and the logits with their gradient."""
    size, width = 4 if config.train.dtype == "fp32" else 2, shape.width
    if isinstance(shape, LlamaConfig):
        shared, head_size = shape.key_shape
        values = 2 * width + 2 * (shape.heads + shared) * head_size + 3 * shape.hidden
    else:
        values = 6 * width + 2 * (shape.hidden or 4 * width)
    if config.finetune.lora_rank:  # An activation's input is kept as the product and its change.
        values += 2 * shape.hidden if isinstance(shape, LlamaConfig) else shape.hidden or 4 * width
    block = 2 * 4 * width + size * values
    kept = 4 * width if config.train.checkpoint_activations else block
    return int(shape.layers * kept + block + 2 * size * shape.vocabulary)
