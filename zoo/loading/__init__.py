"""Loads a model by any of its names (alias, hub id, folder or GGUF file), and saves one."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, cast

import engine
from engine import nn
from zoo import hub, lora
from zoo.base.aliases import ALIASES
from zoo.base.errors import ZooError
from zoo.config.code import Code
from zoo.config.recipes import built_in_recipes
from zoo.config.values import choose
from zoo.devices.hardware import DTYPES, choose_dtype, choose_placement
from zoo.devices.placement import STRATEGIES, Placement
from zoo.loading.adapters import apply_adapter, pack_merged
from zoo.loading.lineage import begun_from
from zoo.loading.runs import load_language_run, load_model, run_origin
from zoo.models.base import Model, Settings
from zoo.models.decoders.interface import LanguageModel, LanguageSettings
from zoo.models.encoders.interface import EncoderSettings
from zoo.quantize.kinds import KINDS
from zoo.runs.folder import RunFolder
from zoo.tokenizer import Tokenizer
from zoo.tokenizer.pairs import PairTokenizer

_PACKING = "_loaded_packing"  # A model's attribute: the kind that zoo has quantized it to.


def load(
    name: str | os.PathLike[str],
    device: Any = None,
    dtype: Any = None,
    quantize: str | None = None,
    strategy: str = "data",
    *,
    code: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
) -> nn.Module:
    """The model of an alias, a hub id, a hub-format folder, a run folder or a GGUF file, in eval
    mode.

    `dtype` is one of the engine's, or "fp32" (the default), "bf16", "fp16" or "auto", which is
    what the commands use. With no `device`, the model goes where new tensors go. `quantize` is
    "int8", "int4" or "nf4", for the matrices of a language model. By default, adapters have their
    base as they were trained over it, and with "none" it is not packed. With a list of devices, the
    model goes straight into its shards by `strategy`. `code` is the file with a run's own classes.
    """
    request = _Request.of(device, dtype, quantize, strategy)
    return request.load(find_run(name, request.vet, code))


def load_tokenizer(name: str | os.PathLike[str]) -> Tokenizer:
    """The tokenizer of any model that `load` takes. No weights are downloaded."""
    folder = find_folder(name, weights=False)
    is_model = (folder / "config.json").exists() or hub.holds_adapter(folder)
    config = hub.read_config(folder) if is_model else None
    kind = PairTokenizer if isinstance(config, EncoderSettings) else Tokenizer
    return hub.read_tokenizer(folder, kind)


def save(
    model: Model,
    path: str | os.PathLike[str],
    tokenizer: Tokenizer | None = None,
    *,
    adapter_of: str | os.PathLike[str] | None = None,
) -> None:
    """Writes a new folder that `load` and transformers or timm take, or a file named NAME.gguf.

    It has the settings and the side files that the model was loaded with, and any adapters merged.
    With `adapter_of`, the name of the model that was adapted, it has the adapters alone, for peft.
    """
    if adapter_of is None:
        hub.write_model(model, tokenizer, path)
    else:
        lineage = begun_from(str(adapter_of), packing=getattr(model, _PACKING, None))
        hub.write_adapter(model, tokenizer, Path(path), lineage)


def load_for_export(run: RunFolder, dtype: str | None, merge: bool = True) -> nn.Module:
    """The model on the CPU. By default it keeps its stored precision."""
    request = _Request.of("cpu", dtype or "auto", None)
    if request.keep_narrow:
        if not run.config.exists():
            hub.read_config(run.path)  # Its errors say more than those of the weights.
        is_trained = run.config.exists() or hub.holds_adapter(run.path)
        stored = engine.float32 if is_trained else hub.stored_dtype(run.path)
        request = replace(request, dtype=stored, keep_narrow=False)
    return request.load(run, merge)


def find_for_export(name: str, code: Sequence[str] = ()) -> RunFolder:
    return find_run(name, _Request.of("cpu", "auto", None).vet, code)


def find_for_use(name: str, device: Any, dtype: Any, quantize: str | None) -> RunFolder:
    """As `load_language` finds it, so one that would not fit is refused before its download."""
    return find_run(name, _Request.of(device, dtype or "auto", quantize).vet)


def load_language(
    name: str | os.PathLike[str], device: Any = None, dtype: Any = None, quantize: str | None = None
) -> tuple[LanguageModel, Tokenizer]:
    """As `load`, with the model's tokenizer, and with any adapters merged where that is exact.

    The default `dtype` is "auto".
    """
    request = _Request.of(device, dtype or "auto", quantize)
    run = find_run(name, request.vet)
    # This comes first, since its errors say more than a missing tokenizer's.
    if run.config.exists():
        config = run.read_config()
        kind = config.model.name or f"model of the task {config.title}"
        fits = config.model.kind == "decoder"
    else:
        architecture = hub.read_config(run.path)
        kind, fits = (
            hub.model_name(architecture),
            isinstance(architecture, LanguageSettings),
        )
    if not fits:
        raise ZooError(
            f"{name} holds a {kind}, which is not a language model. "
            "Use it with `zoo predict` or `zoo eval`."
        )
    tokenizer = hub.read_tokenizer(run.path)
    return cast(LanguageModel, request.load(run, merge=True)), tokenizer


@dataclass(frozen=True)
class _Request:
    """How a model is wanted. None is the default of each."""

    placement: Placement
    dtype: engine.dtype | None
    quantize: str | None
    keep_narrow: bool = False  # whether 16-bit matrices stay so, under float32 arithmetic
    as_trained: bool = True  # whether, with no `quantize`, adapters have their base packed as then

    @classmethod
    def of(cls, device: Any, dtype: Any, quantize: str | None, strategy: str = "data") -> Self:
        if dtype and not (isinstance(dtype, engine.dtype) and dtype.is_floating_point):
            dtype = choose(dtype, ("auto", *DTYPES), "dtype")
        named = None if quantize is None else choose(quantize, (*KINDS, "none"), "quantize")
        kind, as_trained = None if named == "none" else named, named != "none"
        if device and not isinstance(device, Placement):
            names = ",".join(map(str, device)) if isinstance(device, list | tuple) else str(device)
            strategy = choose(strategy, STRATEGIES, "strategy")
            # `distributed.world_devices` has checked those of other ranks.
            device = (
                Placement(names, strategy)
                if "@" in names
                else choose_placement(names, None, strategy)
            )
        placement = Placement.of(device)
        if not isinstance(dtype, str) or not dtype:
            return cls(placement, dtype or None, kind, False, as_trained)
        chosen = choose_dtype(dtype, placement.device)
        return cls(
            placement, DTYPES[chosen], kind, dtype == "auto" and chosen == "fp32", as_trained
        )

    def vet(self, config: Settings) -> None:
        """Before the download, which will show whether the weights have 16 bits."""
        dtype = engine.bfloat16 if self.keep_narrow else self.dtype or engine.float32
        hub.check_room(config, self.placement, dtype, self.quantize)

    def load(self, run: RunFolder, merge: bool = False) -> nn.Module:
        if hub.holds_adapter(run.path):
            return self._load_adapted(run.path, merge)
        if not run.config.exists():
            return self._read(run.path)
        config, dtype = run.read_config(), self.dtype or engine.float32
        packing = config.finetune.packing
        kind = packing if self.quantize == config.finetune.quantize else self._kind(packing)
        if kind != packing or (merge and config.model.kind == "decoder" and not packing):
            model: Any = load_language_run(run, config, self.placement, dtype, kind)
        else:
            model = load_model(run, config, self.placement)
            model = (lora.merge(model) if merge else model).to(dtype)
        if isinstance(model, Model):
            model.origin = run_origin(run, config)
        return _noting(model, kind)

    def _kind(self, trained_over: str | None) -> str | None:
        return self.quantize or (trained_over if self.as_trained else None)

    def _read(self, path: Path) -> nn.Module:
        model = hub.read_model(path, self.placement, self.dtype, self.quantize, self.keep_narrow)
        return _noting(model, self.quantize)

    def _load_adapted(self, folder: Path, merge: bool) -> nn.Module:
        """Narrow matrices would round much of an adapter away. Packed ones keep it apart."""
        adapter, kind = hub.read_adapter(folder), self._kind(packing := hub.base_packing(folder))
        wide, below = replace(self, keep_narrow=False, quantize=kind), RunFolder(adapter.base)
        base: Any
        if adapter.base == folder:
            base = wide._read(folder)
        elif kind and kind == packing and hub.holds_adapter(adapter.base):
            base = replace(wide, quantize=None).load(below)
            base = pack_merged(base, kind, base.dtype, self.placement)
        else:
            base = wide.load(below)
        model = apply_adapter(adapter, base, self.placement)
        model.origin = hub.read_origin(folder)
        return _noting(lora.merge(model) if merge else model, kind)


def _noting(model: nn.Module, kind: str | None) -> nn.Module:
    if kind:
        setattr(model, _PACKING, kind)
    return model


def find_run(
    name: str | os.PathLike[str],
    vet: hub.Vet = lambda config: None,
    code: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
) -> RunFolder:
    """As `find_folder`, with the checkpoint that the name picks and the files that may be run."""
    files = [code] if isinstance(code, str | os.PathLike) else code
    given, folder = Path(os.path.expanduser(name)), find_folder(name, vet)
    is_checkpoint = given.is_file() and hub.run_around(given)
    return RunFolder(folder, Code().with_files(files), given if is_checkpoint else None)


def find_folder(
    name: str | os.PathLike[str], vet: hub.Vet = lambda config: None, weights: bool = True
) -> Path:
    """A run folder, a GGUF file or a hub-format folder, downloaded if need be."""
    if name in built_in_recipes() and name not in ALIASES and not os.path.isdir(name):
        raise ZooError(
            f"{name} is not a run folder. It is a recipe: `zoo train {name}` writes runs/{name}."
        )
    return hub.resolve(name, vet, weights)
