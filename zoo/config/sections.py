"""The sections of a recipe, with each setting's type, range and default. See docs/recipes.md.

A task adds its own settings to [data], [eval] and [loss] in subclasses, which lie beside it.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal

from zoo.config.toml import Table
from zoo.config.values import Range
from zoo.data.layout import each_path
from zoo.data.sources.settings import Sources
from zoo.models import FAMILIES

Count = Annotated[int, Range(0)]
Positive = Annotated[int, Range(1)]
Amount = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(0, 1)]
WhiteLevel = Annotated[float, Range(0, 2**32 - 1)]
WorkerCount = Annotated[int, Range(0, 256)]
Precision = Literal["auto", "fp32", "bf16", "fp16", "fp8"]
Paths = str | tuple[str, ...]  # One, or a list of several.


class Section:
    RESUMABLE: ClassVar[Collection[str]] = ()  # What may differ in a run's continuation.

    @classmethod
    def is_resumable(cls, key: str) -> bool:
        """A subclass lists only what it adds."""
        return any(key in vars(each).get("RESUMABLE", ()) for each in cls.__mro__)


@dataclass(frozen=True)
class Named:
    """A class and its arguments. One of the user's has no `definition` unless its file is named."""

    name: str
    arguments: Table
    definition: type | None = field(default=None, compare=False)


@dataclass(frozen=True)
class ModelConfig(Named):
    """The name is empty if the task builds its own model, or until that of --from is known."""

    @property
    def kind(self) -> str:
        """That of its family, if it has one."""
        return FAMILIES[self.name].kind if self.name in FAMILIES else ""


@dataclass(frozen=True)
class DataConfig(Section):
    name: str = ""  # Of a standard data set.
    path: Paths = ""
    validation_path: Paths = ""
    train_limit: Count = 0
    test_limit: Count = 0

    NAMES: ClassVar[Collection[str]] = ("",)  # What `name` may be.
    WANTED: ClassVar[str] = ""  # What --data must give. Empty if there is a default.
    RESUMABLE: ClassVar[Collection[str]] = ("path", "validation_path")

    @property
    def paths(self) -> tuple[str, ...]:
        return each_path(self.path)

    @property
    def validation_paths(self) -> tuple[str, ...]:
        return each_path(self.validation_path)

    @property
    def source(self) -> str:
        """The data's paths, for people to read."""
        return ", ".join(self.paths)

    @property
    def is_missing(self) -> bool:
        """Whether the user has yet to say which data to use."""
        return bool(self.WANTED) and not (self.path or self.name)


@dataclass(frozen=True)
class OwnData(Sources, DataConfig):
    """The user's files, of which a share may have to be held out."""

    validation_share: Annotated[float, Range(0, 0.5)] = 0.05

    RESUMABLE: ClassVar[Collection[str]] = ("validation_split", "files")


@dataclass(frozen=True)
class TextData(OwnData):
    tokenizer: str = "bytes"
    context: Count = 0

    # The usual length of a sequence. A model's own may be far more than there is room to train at.
    CONTEXT: ClassVar[int] = 1024


@dataclass(frozen=True)
class FinetuneConfig(Section):
    model: str = ""
    commit: str = ""  # Of a model on the hub, as the run found it.
    lora_rank: Count = 0
    lora_alpha: Amount = 0.0
    lora_layers: tuple[str, ...] = ()  # With none, the family's usual ones.
    lora_dropout: Annotated[float, Range(0, 0.99)] = 0.0
    lora_rslora: bool = False
    freeze_backbone: bool = False
    quantize: Literal["none", "int8", "int4", "nf4", "q4_0"] = "none"
    quantize_format: Literal[1, 2] = 2  # In format 1, int4 is what q4_0 is now.

    @property
    def source(self) -> str:
        """The model's name, at the commit if there is one."""
        return f"{self.model.partition('@')[0]}@{self.commit}" if self.commit else self.model

    @property
    def packing(self) -> str | None:
        """How the frozen matrices are quantized, if they are."""
        if (self.quantize, self.quantize_format) == ("int4", 1):
            return "q4_0"
        return None if self.quantize == "none" else self.quantize


@dataclass(frozen=True)
class LossConfig(Section):
    reduction: Literal["mean", "sum"] = "mean"


@dataclass(frozen=True)
class SmoothedLoss(LossConfig):
    label_smoothing: Fraction = 0.0


@dataclass(frozen=True)
class TrainConfig(Section):
    epochs: Amount = 1.0
    steps: Count = 0
    batch_size: Positive = 128
    accumulate: Positive = 1
    clip_norm: Amount = 0.0
    seed: Annotated[int, Range(0, 2**63 - 1)] = 0
    dtype: Precision = "auto"
    device: str = "auto"
    devices: Annotated[int, Range(1, 2**20)] = 1
    strategy: Literal["data", "fsdp", "tensor"] = "data"
    tensor_parallel: Annotated[int, Range(1, 2**20)] = 1
    expert_parallel: bool = False
    checkpoint_every: Count = 0
    checkpoint_seconds: Count = 60
    keep_checkpoints: Count = 2
    keep_best: bool = False
    patience: Count = 0
    log_every: Positive = 1
    log: tuple[Literal["tensorboard", "wandb"], ...] = ()
    peak_tflops: Amount = 0.0
    tune: bool = False
    checkpoint_activations: bool = False

    RESUMABLE: ClassVar[Collection[str]] = (
        *("epochs", "steps", "device", "devices", "strategy", "keep_best", "patience"),
        *("checkpoint_every", "checkpoint_seconds", "keep_checkpoints"),
        *("log_every", "log", "peak_tflops", "tensor_parallel", "expert_parallel"),
    )

    @property
    def examples_per_step(self) -> int:
        return self.batch_size * self.accumulate

    @property
    def keeps_best(self) -> bool:
        return self.keep_best or self.patience > 0

    @property
    def spread(self) -> Table:
        """What results say of the devices, if there are several."""
        if self.devices == 1:
            return {}
        inner = {"tensor_parallel": self.tensor_parallel} if self.tensor_parallel > 1 else {}
        return {"devices": self.devices, "strategy": self.strategy, **inner}

    @property
    def weight_parts(self) -> int:
        return self.tensor_parallel if self.strategy == "data" else self.devices


@dataclass(frozen=True)
class EvalConfig(Section):
    batch_size: Positive = 500
    every_steps: Count = 0
    every_epochs: Amount = 1.0
    times: Count = 0
    monitor: str = ""
    goal: Literal["auto", "min", "max"] = "auto"

    RESUMABLE: ClassVar[Collection[str]] = ("batch_size", "every_steps", "every_epochs", "times")


@dataclass(frozen=True)
class GroupConfig:
    """What the trainer adds to an optimizer's own arguments."""

    parameters: tuple[str, ...] = ("*",)
    schedule: Literal["constant", "linear", "quadratic", "cosine"] = "constant"
    schedule_epochs: Amount = 0.0
    warmup: Fraction = 0.0
    final_factor: Fraction = 0.0
    decay_per_example: Amount = 0.0
    decay_vectors: bool = True
    head_factor: Amount = 1.0


@dataclass(frozen=True)
class OptimizerConfig:
    name: str
    arguments: Table
    group: GroupConfig
