"""Gives a model the weights that a fine-tuning run starts from."""

import logging
from functools import partial

import engine
from engine import Tensor, nn
from zoo import hub, lora
from zoo.base.errors import ZooError
from zoo.config.schema import Config
from zoo.devices.placement import Placement
from zoo.loading import find_run, load, stacked
from zoo.loading.adapters import pack_merged
from zoo.loading.runs import take_weights
from zoo.models.decoders.interface import LanguageModel
from zoo.models.labels import class_numbers
from zoo.quantize.models import unpack
from zoo.runs import base_model, checkpoint
from zoo.runs.folder import RunFolder

log = logging.getLogger(__name__)


def frozen_weights(model: nn.Module, config: Config) -> dict[str, Tensor]:
    """What a LoRA run stores once, and leaves out of its checkpoints."""
    return lora.base_weights(model) if config.finetune.lora_rank else {}


def keep_base(model: nn.Module, config: Config, folder: RunFolder) -> None:
    """As the source's own files, unless the run has packed, merged or converted them."""
    source = hub.resolve(config.finetune.source)
    if base_model.is_published(source) and not config.finetune.packing:
        base_model.keep(source, folder.base_files)
    else:
        merged = stacked.adapters_checksum(find_run(config.finetune.source))
        checkpoint.save(folder.base, lora.base_weights(model), **{stacked.MERGED_KEY: merged})


def changing_weights(model: nn.Module, config: Config) -> dict[str, Tensor]:
    frozen, weights = frozen_weights(model, config), model.state_dict(keep_vars=True)
    return {name: weight for name, weight in weights.items() if name not in frozen}


def load_pretrained(model: nn.Module, config: Config, placement: Placement) -> bool:
    """Returns whether every layer was loaded: a head keeps random weights for its new classes."""
    name = config.finetune.model
    folder = hub.resolve(config.finetune.source)
    is_language = isinstance(model, LanguageModel)
    new = () if is_language else model.config.layers_unlike(hub.read_config(folder))
    if config.finetune.lora_rank and set(new) - set(lora.whole_layers(model)):
        raise ZooError(f"{name} has no head for this task to adapt. Train it without --lora.")
    wanted = [
        key for key in model.state_dict() if not (lora.is_adapter(key) or lora.lies_in(key, new))
    ]
    trained = take_weights(model, wanted, partial(_load_source, config, placement), name)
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


def _load_source(config: Config, placement: Placement, dtype: engine.dtype) -> nn.Module:
    """With no adapters, and packed only as this run asks."""
    name, kind = config.finetune.model, config.finetune.packing
    if kind and hub.holds_adapter(hub.resolve(config.finetune.source)):
        return pack_merged(load(config.finetune.source, placement, dtype), kind, dtype, placement)
    source = load(config.finetune.source, placement, dtype, kind)
    if not kind:
        return lora.merge(unpack(source, dtype))
    if any(map(lora.is_adapter, source.state_dict())):
        raise ZooError(
            f"{name} has adapters over {kind} weights, and merging them into {kind} would round "
            "most of their effect away. Leave out --quantize."
        )
    return source
