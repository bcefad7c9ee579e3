"""Adapters of experts in peft's files.

transformers 5 has two parameters for a block's experts, gate_up_proj and down_proj, and peft gives
each one pair of factors. Files from before that have a pair for each layer of each expert.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import engine
import engine.nn.functional as F
from engine import Tensor, nn
from zoo.files.tensor_file import Stored
from zoo.lora.layers import LoraExperts, LoraSettings
from zoo.lora.peft_config import PeftConfig
from zoo.models.decoders.expert_files import Interleaved, Separate
from zoo.models.decoders.experts import Experts
from zoo.models.weight_names import WeightNames

Read = Callable[[str], Tensor]  # onto a device

# In the order in which peft wraps the module for them, each with our layers.
_PARAMETERS = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}
_KEY = re.compile(r"(.+\.experts)(?:\.base_layer|\.(\d+\.\w+))?\.lora_([AB])\.weight")


def _blocks(model: nn.Module) -> dict[str, Experts]:
    return {path: each for path, each in model.named_modules() if isinstance(each, Experts)}


def _take_turns(names: WeightNames) -> bool:
    """Whether the gate's outputs and the up projection's alternate."""
    return isinstance(names.groups["experts"][0], Interleaved)


def store(
    model: nn.Module, names: WeightNames
) -> tuple[dict[str, Tensor], dict[str, LoraSettings]]:
    """The factors by peft's names, and the settings by its target parameters."""
    tensors, settings = {}, {}
    for path, experts in _blocks(model).items():
        module = wrapper = names.module(path)
        for parameter, parts in reversed(_PARAMETERS.items()):
            layers = [experts.get_submodule(part) for part in parts]
            if any(isinstance(layer, LoraExperts) for layer in layers):
                a, b, settings[f"{module}.{parameter}"] = _joined(layers, _take_turns(names))
                tensors[f"{wrapper}.lora_A.weight"] = a.flatten(0, 1)
                tensors[f"{wrapper}.lora_B.weight"] = b.permute(1, 2, 0).flatten(1)
                wrapper += ".base_layer"
    return tensors, settings


def _joined(layers: list[nn.Module], take_turns: bool) -> tuple[Tensor, Tensor, LoraSettings]:
    """One adapter of the ranks' sum, in which each layer's outputs see only its own part."""
    adapted = {n: each for n, each in enumerate(layers) if isinstance(each, LoraExperts)}
    first, rank = next(iter(adapted.values())), sum(x.settings.rank for x in adapted.values())
    settings = replace(first.settings, rank=rank, alpha=1.0)
    settings = replace(settings, alpha=first.scale / settings.scale)
    firsts, seconds = [], []
    for place, layer in adapted.items():
        a, b = layer.by_expert(layer.lora_a), layer.by_expert(layer.lora_b)
        b = b.unsqueeze(1) * (layer.scale / first.scale)
        firsts.append(a)
        seconds.append(F.pad(b, (0, 0, 0, 0, place, len(layers) - 1 - place)))
    b = engine.cat(seconds, dim=-1)  # [experts, layers, outputs, rank]
    return engine.cat(firsts, 1), (b.transpose(1, 2) if take_turns else b).flatten(1, 2), settings


@dataclass
class Found:
    """By our names."""

    layers: dict[str, LoraSettings] = field(default_factory=dict)
    factors: dict[str, Read] = field(default_factory=dict)
    keys: set[str] = field(default_factory=set)  # of the file's tensors that those are read from
    problems: list[str] = field(default_factory=list)


def find(
    model: nn.Module, names: WeightNames, peft: PeftConfig, stored: Mapping[str, Stored]
) -> Found:
    """Only whole sets of the right shapes are taken, so the caller finds any other unexpected."""
    by_block: dict[str, dict[str, Stored]] = {}
    for key, entry in stored.items():
        if match := _KEY.fullmatch(key):
            by_block.setdefault(names.usual(match[1]), {})[key] = entry
    found = Found()
    for path, experts in _blocks(model).items():
        if own := by_block.get(names.layer(path)):
            module = next(iter(own)).partition(".experts.")[0] + ".experts"
            _find_joined(found, _Block(path, experts, module, own), peft, _take_turns(names))
            if isinstance(form := names.groups["experts"][0], Separate):
                _find_apart(found, _Block(path, experts, module, own), peft, form)
        for parameter, parts in _PARAMETERS.items():
            name = f"{names.module(path)}.{parameter}"
            if peft.is_target_parameter(name) and f"{path}.{parts[0]}" not in found.layers:
                found.problems.append(f"{name} has no factors of its rank and shape")
    return found


@dataclass(frozen=True)
class _Block:
    path: str
    experts: Experts
    module: str  # as the file names it
    stored: Mapping[str, Stored]

    def sizes(self, part: str) -> tuple[int, int]:
        """One expert's outputs and inputs."""
        rows, inputs = self.experts.get_submodule(part).weight.shape
        return rows // self.experts.count, inputs

    def pair(self, wrapper: str, *shapes: tuple[int, int]) -> dict[str, Stored]:
        """The two factors, if they have these shapes."""
        keys = [f"{wrapper}.lora_{side}.weight" for side in "AB"]
        fits = [key in self.stored and self.stored[key].shape for key in keys] == list(shapes)
        return {key: self.stored[key] for key in keys} if fits else {}


def _find_joined(found: Found, block: _Block, peft: PeftConfig, take_turns: bool) -> None:
    """The shapes say which wrapper is of which parameter."""
    count = block.experts.count
    for parameter, parts in _PARAMETERS.items():
        settings = peft.settings_of(f"{block.module}.{parameter}")
        (outputs, inputs), ranks = block.sizes(parts[0]), count * settings.rank
        shapes = (ranks, inputs), (len(parts) * outputs, ranks)
        pair = block.pair(block.module, *shapes) or block.pair(
            f"{block.module}.base_layer", *shapes
        )
        for place, part in enumerate(parts) if pair else ():
            (a, b), layer = pair.values(), f"{block.path}.{part}"
            own = slice(place * outputs, (place + 1) * outputs)
            rows = slice(place, None, len(parts)) if take_turns else own
            found.layers[layer] = settings
            found.factors[f"{layer}.lora_a"] = a.read
            found.factors[f"{layer}.lora_b"] = partial(_read_rows, b, rows, count)
        found.keys.update(pair)


def _read_rows(entry: Stored, rows: slice, experts: int, device: str) -> Tensor:
    return entry.read(device)[rows].unflatten(1, (-1, experts)).permute(2, 0, 1).flatten(0, 1)


def _find_apart(found: Found, block: _Block, peft: PeftConfig, form: Separate) -> None:
    for part in ("gate", "up", "down"):
        modules = [f"{block.module}.{n}.{getattr(form, part)}" for n in range(block.experts.count)]
        settings, (outputs, inputs) = peft.settings_of(modules[0]), block.sizes(part)
        pairs = [block.pair(x, (settings.rank, inputs), (outputs, settings.rank)) for x in modules]
        if all(pairs) and all(peft.settings_of(each) == settings for each in modules):
            found.layers[layer := f"{block.path}.{part}"] = settings
            sides = zip(*(pair.values() for pair in pairs), strict=True)
            for name, entries in zip(("lora_a", "lora_b"), sides, strict=True):
                found.factors[f"{layer}.{name}"] = partial(_read_stacked, entries)
            found.keys.update(*pairs)


def _read_stacked(entries: tuple[Stored, ...], device: str) -> Tensor:
    return engine.cat([entry.read(device) for entry in entries])
