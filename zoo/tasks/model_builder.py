"""Builds what a run trains: its architecture, and any tokenizer and adapters."""

import logging
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import engine
from engine import nn
from zoo import hub, lora
from zoo.base.errors import ContextError, ZooError
from zoo.config.overrides import read_config
from zoo.config.schema import Config
from zoo.config.sections import FinetuneConfig, ModelConfig, TextData
from zoo.devices import ranks
from zoo.devices.hardware import choose_placement
from zoo.devices.placement import Placement
from zoo.files.json_file import read_object
from zoo.files.text import read_text
from zoo.hub.adapters import MAX_DEPTH
from zoo.hub.weights import is_only_described, stored_tensors
from zoo.models import FAMILIES, family_of
from zoo.models.decoders.experts import ExpertLinear
from zoo.models.decoders.interface import LanguageModel
from zoo.models.origin import Origin
from zoo.models.settings import DROPOUTS, TUNABLE
from zoo.quantize.models import discard, outline_packed
from zoo.tokenizer import Tokenizer
from zoo.tokenizer.chat_template import MAX_CHARACTERS
from zoo.tokenizer.pairs import PairTokenizer

_TITLES = {
    "decoder": "language models",
    "encoder": "encoders of text",
    "image": "models of pictures",
    "volume": "models of volumes",
}

log = logging.getLogger(__name__)


class ModelBuilder:
    """From the run's own folder, `home`, once that describes it, and until then from the config."""

    def __init__(
        self, config: Config, home: Path | None, fit: Callable[[Any], Any] = lambda given: given
    ) -> None:
        """`fit` adapts a new run's architecture to its data."""
        self._config, self._fit = config, fit
        is_begun = home and (home / "config.toml").exists() and not (home / "config.json").exists()
        self._home = None if is_begun else home

    @cached_property
    def tokenizer(self) -> Tokenizer:
        kind = PairTokenizer if self._kind == "encoder" else Tokenizer
        name = getattr(self._config.data, "tokenizer", "bytes")
        if not self._folder and name == "bytes":
            tokenizer = kind.byte_level()
        else:
            tokenizer = hub.read_tokenizer(self._folder or hub.resolve(name, weights=False), kind)
        if not self._home and (given := getattr(self._config.data, "chat_template", "")):
            tokenizer.use_template(_chat_template(given))
        return tokenizer

    @cached_property
    def architecture(self) -> Any:
        return self.source if self._home else self._fit(self.source)

    @cached_property
    def source(self) -> Any:
        """The architecture before it is fitted to the data."""
        try:
            architecture = self._stored() if self._folder else self._preset()
        except ValueError as error:
            raise ZooError(f"model: {error}.") from error
        is_checked = self._takes_text and not self._is_only_outlined
        if is_checked and architecture.vocabulary < (tokens := self._needed_rows):
            raise ZooError(
                f"the tokenizer has {tokens:,} tokens, and the model's vocabulary only "
                f"{architecture.vocabulary:,}. Use the model's own tokenizer, or raise "
                "model.vocabulary."
            )
        return architecture

    @property
    def commit(self) -> str:
        """Of the model that a new run starts from, if that is on the hub."""
        is_local = os.path.exists(os.path.expanduser(self._config.finetune.model))
        return self._folder.name if self._folder and not is_local else ""

    @cached_property
    def origin(self) -> Origin:
        return hub.read_origin(self._folder) if self._folder else Origin()

    def describe(self, folder: Path, files: Mapping[str, bytes] | None = None) -> None:
        """`files` go with the model's own side files, into the run and its exports."""
        tokenizer = self.tokenizer if self._takes_text else None
        origin = replace(self.origin, files={**self.origin.files, **(files or {})})
        hub.describe_run(self.architecture, tokenizer, origin, folder)

    @cached_property
    def _kind(self) -> str:
        if self._folder:
            return family_of(hub.read_config(self._folder)).kind
        return self._config.model.kind

    @property
    def _takes_text(self) -> bool:
        return self._kind in ("decoder", "encoder")

    @property
    def _is_dry(self) -> bool:
        return Placement(self._config.train.device).is_dry

    @property
    def _is_only_outlined(self) -> bool:
        """A dry run with no data fetches no tokenizer for a published size of a decoder."""
        config = self._config
        is_named = getattr(config.data, "tokenizer", "bytes") != "bytes" and self._kind == "decoder"
        if self._folder or not (is_named and config.data.is_missing and self._is_dry):
            return False
        presets = FAMILIES[config.model.name].config.PRESETS
        return "vocabulary" in presets.get(str(config.model.arguments.get("size")), {})

    @property
    def _needed_rows(self) -> int:
        """An encoder is also given tokens that are drawn from the whole vocabulary."""
        is_decoder = not isinstance(self.tokenizer, PairTokenizer)
        return self.tokenizer.needed_rows if is_decoder else self.tokenizer.vocabulary

    def _preset(self) -> Any:
        if not self._config.model.name:
            raise ZooError("pass --from with the model to start from. `zoo list` has some.")
        kind = FAMILIES[self._config.model.name].config
        counts_tokens = self._takes_text and not self._is_only_outlined
        tokens = {"vocabulary": self.tokenizer.vocabulary} if counts_tokens else {}
        size = "tiny" if "tiny" in kind.PRESETS else next(iter(kind.PRESETS))
        return kind.preset(**{"size": size, **tokens, **self._config.model.arguments})

    def _stored(self) -> Any:
        assert self._folder
        self._check_kind(architecture := hub.read_config(self._folder))
        tuned = _tuned(self._config.model, architecture)
        if "dropout" in tuned:  # It stands for each rate that the model has.
            rates = (name for name in DROPOUTS if getattr(architecture, name, None))
            tuned = dict.fromkeys(rates, tuned["dropout"]) | tuned
        return replace(architecture, **tuned)

    def _check_kind(self, architecture: Any) -> None:
        """Of a task whose code has not been named, the kinds are not known."""
        family, task = family_of(architecture), self._config.task
        if family.kind not in (kinds := getattr(task.definition, "kinds", (family.kind,))):
            raise ZooError(
                f"{self._config.finetune.model} is a {family.name}, and this recipe trains "
                f"{' or '.join(_TITLES[kind] for kind in kinds)}. Choose another model or recipe; "
                "`zoo list` has both."
            )

    def build(self) -> Any:
        """With random weights. Frozen matrices are packed, or bf16 where that changes no result."""
        model, finetune = hub.build_model(self.architecture), self._config.finetune
        if finetune.freeze_backbone:
            _freeze_backbone(model)
        if not finetune.lora_rank:
            return model
        if finetune.packing and isinstance(model, LanguageModel):
            outline_packed(model, finetune.packing)
        alpha = finetune.lora_alpha or 2 * finetune.lora_rank
        dropout, is_stabilized = finetune.lora_dropout, finetune.lora_rslora
        given = finetune.lora_rank, alpha, finetune.lora_layers
        lora.adapt(model, *given, dropout=dropout, rank_stabilized=is_stabilized)
        may_narrow = self._config.train.dtype in ("bf16", "fp8") and not finetune.packing
        if may_narrow and self._blocks_are_stored_in_bf16():
            experts = (each for each in model.modules() if isinstance(each, ExpertLinear))
            for layer in (*lora.adapted_layers(model).values(), *experts):
                weight = layer.get_parameter("weight")
                weight.data = weight.to(engine.bfloat16)
        return model

    @cached_property
    def _folder(self) -> Path | None:
        name = self._config.finetune.source
        return self._home or (hub.resolve(name, self._vet) if name else None)

    def _vet(self, architecture: Any) -> None:
        """Before the download: the weights alone must fit, even in 16 bits.

        A dry run downloads none. The other ranks would open the first one's card to ask.
        """
        self._check_kind(architecture)
        train, packing = self._config.train, self._config.finetune.packing
        if self._is_dry or not ranks.is_first():
            return
        size = hub.count_bytes(architecture, engine.bfloat16, packing) // train.weight_parts
        hub.check_room(
            architecture, choose_placement(train.device, 1), engine.bfloat16, packing, size
        )

    def _blocks_are_stored_in_bf16(self) -> bool:
        """A damaged file counts as not. Reading its weights will name it."""
        assert self._folder
        if self._home and (own := self._home / "base.safetensors").exists():
            source = own
        elif self._home:
            source = self._home / "base"
        elif (self._folder / "config.toml").exists() or hub.holds_adapter(self._folder):
            return False  # Another run's weights are float32, and adapters are merged in that.
        elif self._is_dry and is_only_described(self._folder):
            table = read_object(self._folder / "config.json")
            return (table.get("dtype") or table.get("torch_dtype")) == "bfloat16"
        else:
            source = self._folder
        try:
            kinds = {each.dtype for each in stored_tensors(source)}
        except ZooError:
            return False
        return kinds == {"BF16"} or ("BF16" in kinds and source.name == "base.safetensors")


def _chat_template(given: str) -> str:
    """That of a file of Jinja, or of a model."""
    if given.lower().endswith((".jinja", ".j2", ".jinja2", ".txt")):
        return read_text(Path(given), MAX_CHARACTERS)
    if (template := hub.read_tokenizer(hub.resolve(given, weights=False)).chat_template) is None:
        raise ZooError(f"{given} has no chat template. Give --chat-template a file NAME.jinja.")
    return template


def _freeze_backbone(model: nn.Module) -> None:
    """Its running statistics stay as they are too."""
    if not (head := getattr(model, "head_layers", ())):
        raise ZooError("this model has no head to train alone. Use --lora, not --freeze-backbone.")
    for name, layer in model.named_modules():
        if name.partition(".")[0] not in head:
            for parameter in layer.parameters(recurse=False):
                parameter.requires_grad_(False)
            if getattr(layer, "track_running_stats", False):
                layer.eval()


def settle(config: Config) -> Config:
    """A new run's config, with what follows from the model that it starts from written out."""
    if config.finetune.lora_rank and not config.finetune.model:
        raise ZooError("--lora adapts a trained model. Name one with --from, as in --from gpt2.")
    if config.finetune.packing and not config.finetune.lora_rank:
        raise ZooError(
            "quantized weights cannot be trained, but adapters over them can. Pass --quantize "
            "with --from and --lora, as in --from smollm2 --lora 8."
        )
    builder = ModelBuilder(config, None)
    architecture, model, data = builder.architecture, config.model, config.data
    _check_finetuning(config, family_of(architecture).kind)
    if config.finetune.lora_rank and config.finetune.lora_layers[1:]:
        discard(outline := hub.outline(architecture))
        lora.choose_layers(outline, config.finetune.lora_layers, each_must_match=True)
    if config.finetune.model:
        for key in DROPOUTS:
            if model.arguments.get(key) and not hasattr(architecture, key):
                own = " or ".join(
                    f"model.{each}" for each in DROPOUTS if hasattr(architecture, each)
                )
                raise ZooError(f"{config.finetune.model} has no model.{key}. Set {own}.")
        model = ModelConfig(hub.model_name(architecture), _tuned(model, architecture))
    if isinstance(data, TextData):
        context = sequence_length(data.context, architecture.context, data.CONTEXT)
        data = replace(data, context=context, tokenizer=config.finetune.model or data.tokenizer)
    finetune = with_sound_packing(replace(config.finetune, commit=builder.commit))
    return replace(config, model=model, data=data, finetune=finetune)


def with_sound_packing(finetune: FinetuneConfig) -> FinetuneConfig:
    if not (finetune.packing and finetune.packing == _packing_under_adapters(finetune.source)):
        return finetune
    log.warning(
        f"{finetune.model} has adapters over {finetune.packing} weights, and quantizing the "
        "sum again would round them away. So this run holds it unpacked, in more memory, as "
        "without --quantize. Its exported adapter has the packed base again."
    )
    return replace(finetune, quantize="none")


def _packing_under_adapters(name: str) -> str | None:
    """Also through the LoRA runs that have merged those, as far as they are still there."""
    with suppress(ZooError):
        for _ in range(MAX_DEPTH):
            if not ((folder := hub.resolve(name, weights=False)) / "config.toml").exists():
                return hub.base_packing(folder)
            finetune = read_config(folder / "config.toml").finetune
            if finetune.packing or not (folder / "base.safetensors").exists():
                return finetune.packing
            name = finetune.source
    return None


def _check_finetuning(config: Config, kind: str) -> None:
    finetune = config.finetune
    if finetune.packing and kind != "decoder":
        raise ZooError(f"--quantize is for language models, not {_TITLES[kind]}. Leave it out.")
    if finetune.freeze_backbone and (finetune.lora_rank or not finetune.model):
        raise ZooError(
            "--freeze-backbone trains only the head of a trained model. Pass it with --from, and "
            "without --lora, which freezes the backbone too."
        )


def _tuned(model: ModelConfig, architecture: Any) -> dict[str, Any]:
    """The recipe's settings that apply to a stored model too."""
    own = (key for key in TUNABLE if key in model.arguments and hasattr(architecture, key))
    return {key: model.arguments[key] for key in own}


def sequence_length(asked: int, model_context: int, usual: int = TextData.CONTEXT) -> int:
    if asked > model_context:
        raise ContextError(
            f"a sequence of {asked:,} tokens is beyond the model's context of {model_context:,}. "
            "Lower --context, or for a new model raise model.context."
        )
    return asked or min(model_context, usual)
