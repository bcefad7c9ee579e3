"""Gives a model the weights that a fine-tuning run starts from."""

import engine
from engine import Tensor, nn
from zoo import checkpoint, lora
from zoo.config.schema import Config
from zoo.errors import ZooError
from zoo.loading import load
from zoo.quantize.models import unpack


def frozen_weights(model: nn.Module, config: Config) -> dict[str, Tensor]:
    """What a LoRA run stores once, and leaves out of its checkpoints."""
    weights = model.state_dict().items() if config.finetune.lora_rank else ()
    return {name: weight for name, weight in weights if not lora.is_adapter(name)}


def changing_weights(model: nn.Module, config: Config) -> dict[str, Tensor]:
    frozen = frozen_weights(model, config)
    return {name: weight for name, weight in model.state_dict().items() if name not in frozen}


def load_pretrained(model: nn.Module, config: Config) -> None:
    """The model's random weights are never computed, and never take room beside the loaded ones."""
    name, device = config.finetune.model, config.train.device
    replaced = [each for key, each in model.named_parameters() if not lora.is_adapter(key)]
    kinds = [(each.shape, each.dtype) for each in replaced]
    for parameter in replaced:
        parameter.data = engine.empty(0)
    random, narrow = engine.get_rng_state(), any(dtype == engine.bfloat16 for _, dtype in kinds)
    source = _load_source(config, engine.bfloat16 if narrow else engine.float32).state_dict()
    engine.set_rng_state(random)
    for parameter, (shape, dtype) in zip(replaced, kinds, strict=True):
        parameter.data = engine.empty(shape, dtype=dtype, device=device)
    targets = {key: each for key, each in model.state_dict().items() if not lora.is_adapter(key)}
    checkpoint.restore(targets, source, name)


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
