"""Gives a model the weights that a fine-tuning run starts from."""

import logging

import engine
from engine import Tensor, nn
from zoo import checkpoint, hub, lora
from zoo.config.schema import Config
from zoo.errors import ZooError
from zoo.loading import load
from zoo.models import LanguageModel
from zoo.quantize.models import unpack

log = logging.getLogger(__name__)


def frozen_weights(model: nn.Module, config: Config) -> dict[str, Tensor]:
    """What a LoRA run stores once, and leaves out of its checkpoints."""
    weights = model.state_dict().items() if config.finetune.lora_rank else ()
    return {name: weight for name, weight in weights if not lora.is_adapter(name)}


def changing_weights(model: nn.Module, config: Config) -> dict[str, Tensor]:
    frozen = frozen_weights(model, config)
    return {name: weight for name, weight in model.state_dict().items() if name not in frozen}


def load_pretrained(model: nn.Module, config: Config) -> bool:
    """Returns whether every layer was loaded: a head for other classes keeps its random weights.

    The other random weights are never computed, and never take room beside the loaded ones.
    """
    name, device = config.finetune.model, config.train.device
    new = _new_layers(model, name)

    def is_loaded(key: str) -> bool:
        return not lora.is_adapter(key) and key.partition(".")[0] not in new

    replaced = [each for key, each in model.named_parameters() if is_loaded(key)]
    kinds = [(each.shape, each.dtype) for each in replaced]
    for parameter in replaced:
        parameter.data = engine.empty(0)
    random, narrow = engine.get_rng_state(), any(dtype == engine.bfloat16 for _, dtype in kinds)
    source = _load_source(config, engine.bfloat16 if narrow else engine.float32).state_dict()
    engine.set_rng_state(random)
    for parameter, (shape, dtype) in zip(replaced, kinds, strict=True):
        parameter.data = engine.empty(shape, dtype=dtype, device=device)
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


def _load_source(config: Config, dtype: engine.dtype) -> nn.Module:
    """With no adapters, and packed only as this run asks."""
    name, kind = config.finetune.model, config.finetune.packing
    source = load(name, config.train.device, dtype, kind)
    if not kind:
        return lora.merge(unpack(source, dtype))
    if any(map(lora.is_adapter, source.state_dict())):
        raise ZooError(
            f"{name} has adapters over {kind} weights, and merging them into {kind} would round "
            "most of their effect away. Continue that run with --resume and more --steps, or "
            "choose another --quantize."
        )
    return source
