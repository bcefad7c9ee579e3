"""The memory and the traffic of a training step, from its plan, and what cannot fit."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import engine
from engine import Tensor, distributed, nn
from zoo.config.schema import Config
from zoo.config.sections import TextData
from zoo.data.images.standard import DATA_SETS
from zoo.devices.placement import Placement
from zoo.models.base import Model
from zoo.tasks.losses import tensors_in
from zoo.tasks.model_builder import sequence_length
from zoo.train.groups import OptimizerGroups


def held_bytes(tensors: Iterable[Tensor]) -> int:
    """On this process's first device, which gets whatever does not divide evenly."""
    return sum(
        math.prod(sum(map(len, runs)) for runs in distributed.own_regions(each)[0])
        * each.element_size()
        for each in {id(each): each for each in tensors}.values()
    )


def state_memory(
    model: nn.Module, groups: OptimizerGroups, frozen: Mapping[str, nn.Module] = {}
) -> dict[str, int]:
    """What a device holds from one step to the next, by its use."""
    others = [each for other in frozen.values() for each in (*other.parameters(), *other.buffers())]
    return {
        "weights": held_bytes((*model.parameters(), *model.buffers())),
        "optimizer": held_bytes(each for each in groups.tensors().values() if each.ndim),
        **({"frozen": held_bytes(others)} if others else {}),
    }


def lack_of_room(memory: Mapping[str, int], config: Config, placement: Placement) -> str:
    """What to tell the user, if those bytes by their use are more than a device has."""
    train, room, total = config.train, placement.memory()[1], sum(memory.values())
    if total <= room:
        return ""
    if total - memory.get("activations", 0) > room:
        adapters = "" if config.finetune.lora_rank else "fine-tune with --lora, "
        if config.finetune.lora_rank and not config.finetune.packing:
            adapters = "pass --quantize nf4, "
        remedy = (
            f"Choose a smaller model, {adapters}use a --device with more memory, or split it over "
            "more --devices with --strategy fsdp"
        )
    else:
        remedy = "Lower --batch-size (and raise --accumulate) or --context"
    each, holder = (" on each device", "each") if train.devices > 1 else ("", "the device")
    uses = ", ".join(f"{size / 2**30:,.1f} for {use}" for use, size in memory.items())
    return (
        f"this run needs {total / 2**30:,.1f} GiB{each} ({uses}), and {holder} has "
        f"{room / 2**30:,.1f} GiB. {remedy}."
    )


def blank_batch(model: nn.Module, config: Config, placement: Placement) -> list[Tensor | None]:
    """The model's arguments, for a dry run that has no data. `summed_outputs` is their loss."""
    size, example = config.train.batch_size, _example(model, config)
    return [
        x if x is None else placement.split(engine.zeros(size, *x.shape[1:], dtype=x.dtype))
        for x in example
    ]


def summed_outputs(model: nn.Module, batch: Any) -> tuple[Tensor, int]:
    return engine.stack(
        [each.float().square().sum() for each in tensors_in(model(*batch))]
    ).sum(), 1


def _example(model: nn.Module, config: Config) -> tuple[Tensor | None, ...]:
    if not isinstance(model, Model):
        return (engine.zeros(1, *DATA_SETS[config.data.name].shape),)
    if model.kind not in ("encoder", "decoder"):
        return model.example(0)
    data = config.data if isinstance(config.data, TextData) else TextData()
    return model.example(sequence_length(data.context, model.config.context, data.CONTEXT))
