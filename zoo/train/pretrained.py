"""Gives a model the weights that a fine-tuning run starts from."""

import logging

import engine
from engine import Tensor, nn
from zoo import hub, lora
from zoo.config.schema import Config
from zoo.devices.placement import Placement
from zoo.errors import ZooError
from zoo.loading import load
from zoo.models import LanguageModel
from zoo.quantize.models import unpack
from zoo.runs import checkpoint

log = logging.getLogger(__name__)


def frozen_weights(model: nn.Module, config: Config) -> dict[str, Tensor]:
    """What a LoRA run stores once, and leaves out of its checkpoints."""
    weights = model.state_dict(keep_vars=True).items() if config.finetune.lora_rank else ()
    return {name: weight for name, weight in weights if not lora.is_adapter(name)}


def changing_weights(model: nn.Module, config: Config) -> dict[str, Tensor]:
    frozen, weights = frozen_weights(model, config), model.state_dict(keep_vars=True)
    return {name: weight for name, weight in weights.items() if name not in frozen}


def load_pretrained(model: nn.Module, config: Config, placement: Placement) -> bool:
    """Returns whether every layer was loaded: a head for other classes keeps its random weights.

    The other random weights are never computed, and never take room beside the loaded ones.
    """
    name = config.finetune.model
    new = _new_layers(model, name)

    def is_loaded(key: str) -> bool:
        return not lora.is_adapter(key) and key.partition(".")[0] not in new

    replaced = [each for key, each in model.named_parameters() if is_loaded(key)]
    blanks = [engine.zeros_like(each) for each in replaced]
    for parameter in replaced:
        parameter.data = engine.empty(0)
    random, narrow = engine.get_rng_state(), any(each.dtype == engine.bfloat16 for each in blanks)
    dtype = engine.bfloat16 if narrow else engine.float32
    source = _load_source(config, dtype, placement).state_dict()
    engine.set_rng_state(random)
    for parameter in replaced:
        parameter.data = blanks.pop(0)
    targets = {key: each for key, each in model.state_dict().items() if is_loaded(key)}
    layers = {key.partition(".")[0] for key in targets}  # The source's own head may be left over.
    checkpoint.restore(
        targets, {k: v for k, v in source.items() if k.partition(".")[0] in layers}, name
    )
    return not new


def _new_layers(model: nn.Module, name: str) -> tuple[str, ...]:
    if isinstance(model, LanguageModel):
        return ()
    new: tuple[str, ...] = model.config.layers_unlike(hub.read_config(hub.resolve(name)))
    if new:
        log.info("The head is new, and the rest comes from %s.", name)
    return new


def _load_source(config: Config, dtype: engine.dtype, placement: Placement) -> nn.Module:
    """With no adapters, and packed only as this run asks."""
    name, kind = config.finetune.model, config.finetune.packing
    source = load(name, placement, dtype, kind)
    if not kind:
        return lora.merge(unpack(source, dtype))
    if any(map(lora.is_adapter, source.state_dict())):
        raise ZooError(
            f"{name} has adapters over {kind} weights, and merging them into {kind} would round "
            "most of their effect away. Continue that run with --resume and more --steps, or "
            "choose another --quantize."
        )
    return source
