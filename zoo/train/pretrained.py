"""Gives a model the weights that a fine-tuning run starts from."""

import engine
from engine import Tensor, nn
from zoo import checkpoint, lora
from zoo.config.schema import Config
from zoo.loading import load


def frozen_weights(model: nn.Module, config: Config) -> dict[str, Tensor]:
    """What a LoRA run stores once, and leaves out of its checkpoints."""
    weights = model.state_dict().items() if config.finetune.lora_rank else ()
    return {name: weight for name, weight in weights if not lora.is_adapter(name)}


def changing_weights(model: nn.Module, config: Config) -> dict[str, Tensor]:
    frozen = frozen_weights(model, config)
    return {name: weight for name, weight in model.state_dict().items() if name not in frozen}


def load_pretrained(model: nn.Module, config: Config) -> None:
    targets = {name: each for name, each in model.state_dict().items() if not lora.is_adapter(name)}
    narrow = any(each.dtype == engine.bfloat16 for each in targets.values())
    random = engine.get_rng_state()
    source = load(config.finetune.model, config.train.device, "bf16" if narrow else None)
    checkpoint.restore(targets, lora.merge(source).state_dict(), config.finetune.model)
    engine.set_rng_state(random)
