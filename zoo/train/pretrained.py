"""Gives a model the weights that a fine-tuning run starts from."""

import logging

import engine
from engine import Tensor, nn
from zoo import hub, lora
from zoo.config.schema import Config
from zoo.devices.placement import Placement
from zoo.errors import ZooError
from zoo.loading import load
from zoo.models.decoders.interface import LanguageModel
from zoo.models.labels import class_numbers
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
    """Returns whether every layer was loaded: a head keeps random weights for its new classes.

    The other random weights are never computed, and never take room beside the loaded ones.
    """
    name = config.finetune.model
    folder = hub.resolve(config.finetune.source)
    is_language = isinstance(model, LanguageModel)
    new = () if is_language else model.config.layers_unlike(hub.read_config(folder))

    def is_loaded(key: str) -> bool:
        return not lora.is_adapter(key) and key.partition(".")[0] not in new

    replaced = [each for key, each in model.named_parameters() if is_loaded(key)]
    blanks = [engine.zeros_like(each) for each in replaced]
    for parameter in replaced:
        parameter.data = engine.empty(0)
    random, narrow = engine.get_rng_state(), any(each.dtype == engine.bfloat16 for each in blanks)
    dtype = engine.bfloat16 if narrow else engine.float32
    trained = _load_source(config, dtype, placement)
    source = trained.state_dict()
    engine.set_rng_state(random)
    for parameter in replaced:
        parameter.data = blanks.pop(0)
    targets = {key: each for key, each in model.state_dict().items() if is_loaded(key)}
    layers = {key.partition(".")[0] for key in targets}  # The source's own head may be left over.
    checkpoint.restore(
        targets, {k: v for k, v in source.items() if k.partition(".")[0] in layers}, name
    )
    if not new:
        return True
    known, total = (
        _keep_known_classes(model, trained, new[0]),
        len(getattr(model.config, "labels", ())),
    )
    if known:
        log.info(f"The head keeps what {name} has learnt of {known:,} of the {total:,} classes.")
    else:
        log.info("The head is new, and the rest comes from %s.", name)
    return 0 < known == total


def _keep_known_classes(model: nn.Module, trained: nn.Module, head: str) -> int:
    """Copies the head's row for each label that both models have, and returns their number."""
    labels, known = (getattr(each.config, "labels", ()) for each in (model, trained))
    numbers = class_numbers(labels, known) if labels and known else []
    if not (count := sum(number is not None for number in numbers)):
        return 0
    own, rows = (each.get_submodule(head).state_dict() for each in (model, trained))
    mixed = {}
    for part, random in own.items():
        both = engine.cat([random.cpu(), rows[part].cpu()])
        places = [row if n is None else len(labels) + n for row, n in enumerate(numbers)]
        mixed[part] = both[engine.tensor(places, device="cpu")]
    checkpoint.restore(own, mixed, head)
    return count


def _load_source(config: Config, dtype: engine.dtype, placement: Placement) -> nn.Module:
    """With no adapters, and packed only as this run asks."""
    name, kind = config.finetune.model, config.finetune.packing
    source = load(config.finetune.source, placement, dtype, kind)
    if not kind:
        return lora.merge(unpack(source, dtype))
    if any(map(lora.is_adapter, source.state_dict())):
        raise ZooError(
            f"{name} has adapters over {kind} weights, and merging them into {kind} would round "
            "most of their effect away. Continue that run with --resume and more --steps, or "
            "choose another --quantize."
        )
    return source
