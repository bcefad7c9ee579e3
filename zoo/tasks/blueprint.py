"""What a language run trains: its architecture, its tokenizer and its adapters."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

from safetensors import SafetensorError, safe_open

import engine
from zoo import hub, lora
from zoo.config.schema import Config, ModelConfig
from zoo.errors import ContextError, ZooError
from zoo.hardware import choose_device
from zoo.models import LANGUAGE_MODELS, GPT2Config, LanguageModel
from zoo.quantize.models import outline_packed
from zoo.tokenizer import Tokenizer

USUAL_CONTEXT = 1024  # A model's own may be far longer than any memory has room to train at.


class Blueprint:
    """From the run's own folder, `home`, once that describes it, and until then from the config."""

    def __init__(self, config: Config, home: Path | None) -> None:
        self._config = config
        self._home = home if home and (home / "config.json").exists() else None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if self._folder:
            return hub.read_tokenizer(self._folder)
        name = self._config.data.tokenizer
        if name == "bytes":
            return Tokenizer.byte_level()
        return hub.read_tokenizer(hub.resolve(name, weights=False))

    @cached_property
    def architecture(self) -> hub.LanguageConfig:
        model, tokens = self._config.model, self.tokenizer.vocabulary
        try:
            if self._folder:
                architecture = hub.read_config(self._folder)
            else:
                settings = {"size": "tiny", "vocabulary": tokens, **model.arguments}
                architecture = LANGUAGE_MODELS[model.name].preset(**settings)
            if isinstance(architecture, GPT2Config):  # config.json does not decide this.
                architecture = replace(architecture, dropout=model.arguments.get("dropout", 0.0))
        except ValueError as error:
            raise ZooError(f"model: {error}.") from error
        if architecture.vocabulary < tokens:
            raise ZooError(
                f"the tokenizer has {tokens:,} tokens, and the model's vocabulary only "
                f"{architecture.vocabulary:,}. Use the model's own tokenizer, or raise "
                "model.vocabulary."
            )
        return architecture

    def build(self) -> LanguageModel:
        """With random weights. Frozen matrices are packed, or bf16 where that changes no result."""
        model, finetune = hub.build_model(self.architecture), self._config.finetune
        if not finetune.lora_rank:
            return model
        if finetune.packing:
            outline_packed(model, finetune.packing)
        alpha = finetune.lora_alpha or 2 * finetune.lora_rank
        lora.adapt(model, finetune.lora_rank, alpha, finetune.lora_layers)
        may_narrow = self._config.train.dtype == "bf16" and not finetune.packing
        if may_narrow and self._blocks_are_stored_in_bf16():
            for layer in model.modules():
                if isinstance(layer, lora.LoraLinear):
                    layer.weight.data = layer.weight.to(engine.bfloat16)
        return model

    @cached_property
    def _folder(self) -> Path | None:
        name = self._config.finetune.model
        return self._home or (hub.resolve(name, self._vet) if name else None)

    def _vet(self, architecture: hub.LanguageConfig) -> None:
        """Before the download: the weights alone must fit, even in 16 bits."""
        device = choose_device(self._config.train.device)
        hub.check_room(architecture, device, engine.bfloat16, self._config.finetune.packing)

    def _blocks_are_stored_in_bf16(self) -> bool:
        """A damaged file counts as not. Reading its weights will name it."""
        assert self._folder
        if not self._home and (self._folder / "config.toml").exists():
            return False  # Another run's weights are float32, or are merged in it.
        kinds = set()
        try:
            for path in self._folder.glob("base.safetensors" if self._home else "*.safetensors"):
                with safe_open(path, framework="numpy") as file:
                    kinds |= {file.get_slice(key).get_dtype() for key in file.keys()}  # noqa: SIM118
        except (OSError, SafetensorError):
            return False
        return "BF16" in kinds if self._home else kinds == {"BF16"}


def settle(config: Config) -> Config:
    """A new run's config, with what follows from the model that it starts from written out."""
    if config.finetune.lora_rank and not config.finetune.model:
        raise ZooError("--lora adapts a trained model. Name one with --from, as in --from gpt2.")
    if config.finetune.packing and not config.finetune.lora_rank:
        raise ZooError(
            "quantized weights cannot be trained, but adapters over them can. Pass --quantize "
            "with --from and --lora, as in --from smollm2 --lora 8."
        )
    architecture, model, data = Blueprint(config, None).architecture, config.model, config.data
    if config.finetune.model:
        (name,) = (name for name, kind in LANGUAGE_MODELS.items() if type(architecture) is kind)
        keeps_dropout = "dropout" in model.arguments and isinstance(architecture, GPT2Config)
        model = ModelConfig(name, {"dropout": model.arguments["dropout"]} if keeps_dropout else {})
        data = replace(data, tokenizer=config.finetune.model)
    data = replace(data, context=sequence_length(data.context, architecture.context))
    return replace(config, model=model, data=data)


def sequence_length(asked: int, model_context: int) -> int:
    if asked > model_context:
        raise ContextError(
            f"a sequence of {asked:,} tokens is beyond the model's context of {model_context:,}. "
            "Lower --context, or for a new model raise model.context."
        )
    return asked or min(model_context, USUAL_CONTEXT)
