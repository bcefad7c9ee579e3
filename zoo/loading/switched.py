"""Reads the adapters that a server switches among, over a base that is loaded already."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine import Tensor
from zoo import hub, lora
from zoo.base.errors import ZooError
from zoo.files.json_file import read_object
from zoo.hub import adapters, names
from zoo.hub.weights import stored_tensors
from zoo.loading import find_run
from zoo.loading.lineage import begun_from
from zoo.loading.runs import load_adapters
from zoo.lora.switched import Factors
from zoo.models import family_of
from zoo.models.base import Settings
from zoo.quantize.models import discard
from zoo.runs.folder import RunFolder
from zoo.tokenizer import Tokenizer
from zoo.tokenizer.files import has_vocabulary

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SwitchedAdapter:
    name: str
    factors: Mapping[str, Factors]  # by layer, on the host
    tokenizer: Tokenizer | None  # if it has its own, as for another chat template
    generation: Mapping[str, Any]  # its own generation_config.json


def read_switched(
    name: str, source: str, base_name: str, quantize: str | None = None
) -> SwitchedAdapter:
    """`source` is a LoRA run, or peft's folder or hub id. This needs none of the base's weights, so
    it fails before those are read. `quantize` is the base's."""
    base, folder = find_run(base_name).path, names.resolve(source)
    config = hub.read_config(base)
    if hub.holds_adapter(folder):
        factors, trained_on = _of_peft(folder, base), adapters.base_name(folder)
        packing = hub.base_packing(folder)
    elif (run := find_run(source)).config.exists() and run.read_config().finetune.lora_rank:
        finetune = run.read_config().finetune
        factors, trained_on, packing = _of_run(run, config), finetune.source, finetune.packing
    else:
        raise ZooError(
            f"{source} is no adapter. --adapter takes a run that was trained with --lora, or a "
            "folder or a hub id that has an adapter_config.json."
        )
    if not all(bool(each.isfinite().all()) for pair in factors.values() for each in pair):
        raise ZooError(f"the adapter {source} has NaN or infinite weights. Leave it out.")
    if begun_from(trained_on).base != begun_from(base_name).base:
        log.warning(f"The adapter {name} names {trained_on} as its base, and not {base_name}.")
    if packing and packing != quantize:
        log.warning(
            f"The adapter {name} was trained over {packing} weights, and here it shares its base. "
            f"It answers as it was trained only if that has --quantize {packing}, or if it is "
            "served as a model of its own."
        )
    home = base if base.is_dir() else None
    tokenizer = Tokenizer.from_folder(folder, home) if has_vocabulary(folder) else None
    generation = read_object(folder / "generation_config.json", optional=True)
    return SwitchedAdapter(name, factors, tokenizer, generation)


def _of_peft(folder: Path, base: Path) -> dict[str, Factors]:
    adapter = adapters.read_adapter(folder, base)
    if changed := [name for name in adapter.whole if not _is_the_bases(name, adapter)]:
        raise ZooError(
            f"the adapter {folder} also replaces {changed[0]}, so it cannot share its base. Serve "
            "it as a model of its own."
        )

    def read(name: str) -> Tensor:
        return adapter.factors[name]("cpu").float()

    return {
        layer: Factors(read(f"{layer}.lora_a"), read(f"{layer}.lora_b") * settings.scale)
        for layer, settings in adapter.layers.items()
    }


def _is_the_bases(name: str, adapter: adapters.Adapter) -> bool:
    """peft saves a copy of a head that has an adapter."""
    if not (adapter.base / "config.json").exists() or (adapter.base / "config.toml").exists():
        return False
    config = hub.read_config(adapter.base)
    table = family_of(config).weight_names(config)
    is_tied = name == "head.weight" and getattr(config, "tied", False)
    wanted, copy = table.tensor("embedding.weight" if is_tied else name), adapter.whole[name]
    return any(
        each.shape == copy.shape and each.read("cpu").float().equal(copy.read("cpu").float())
        for each in stored_tensors(adapter.base)
        if table.usual(each.key) == wanted
    )


def _of_run(run: RunFolder, config: Settings) -> dict[str, Factors]:
    base = hub.outline(config)
    shapes = {name: tuple(each.shape) for name, each in base.state_dict().items()}
    discard(base)
    factors = {}
    for name, layer in lora.adapted_layers(load_adapters(run, run.read_config())).items():
        a, b = (each.detach().to("cpu").float() for each in (layer.lora_a, layer.lora_b))
        if shapes.get(f"{name}.weight") != (len(b), *a.shape[1:]):
            raise ZooError(
                f"the adapter {run.path} does not fit this model at {name}. Serve the model that "
                "it was trained from."
            )
        factors[name] = Factors(a, b * layer.scale)
    return factors
