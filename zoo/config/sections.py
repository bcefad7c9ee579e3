"""The sections of a recipe, with each setting's type, range and default.

A task adds its own settings to [data], [eval] and [loss] in subclasses, which lie beside it.
A `#:` comment is a setting's entry in docs/settings.md, which scripts/write_settings.py writes.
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
    #: A standard data set: `cifar10`, `mnist`, or `stdlib` for a language model.
    name: str = ""
    #: The data, or a list of sources. In a recipe, a relative path starts at its folder.
    path: Paths = ""
    #: Held-out data, in place of a split or a share.
    validation_path: Paths = ""
    #: Train on only so many examples. 0 is all.
    train_limit: Count = 0
    #: Validate on only so many. 0 is all.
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

    #: The share to hold out if nothing else is. 0 is no validation.
    validation_share: Annotated[float, Range(0, 0.5)] = 0.05

    RESUMABLE: ClassVar[Collection[str]] = ("validation_split", "files")


@dataclass(frozen=True)
class TextData(OwnData):
    #: The tokenizer when training from scratch: `bytes`, or a model's name.
    tokenizer: str = "bytes"
    #: Tokens in a sequence. 0 is the task's usual length, at most 1,024.
    context: Count = 0

    # The usual length of a sequence. A model's own may be far more than there is room to train at.
    CONTEXT: ClassVar[int] = 1024


@dataclass(frozen=True)
class FinetuneConfig(Section):
    #: The model to start from.
    model: str = ""
    #: Set by zoo: that model's commit on the hub.
    commit: str = ""
    #: The rank of the adapters. 0 trains in full.
    lora_rank: Count = 0
    #: An adapter is scaled by this over the rank. 0 is twice the rank.
    lora_alpha: Amount = 0.0
    #: Layers to adapt: peft's names, as `q_proj`, or patterns, as `*.attention.*`.
    lora_layers: tuple[str, ...] = ()
    #: Dropout on an adapter's input.
    lora_dropout: Annotated[float, Range(0, 0.99)] = 0.0
    #: Divide alpha by the rank's square root instead.
    lora_rslora: bool = False
    #: Train only the head. Batch norm's statistics stay too.
    freeze_backbone: bool = False
    #: How the frozen matrices are quantized.
    quantize: Literal["none", "int8", "int4", "nf4", "q4_0"] = "none"
    #: Set by zoo. In format 1, `int4` is what `q4_0` is now.
    quantize_format: Literal[1, 2] = 2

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
    #: How a step's losses combine for the gradients. The mean is logged either way.
    reduction: Literal["mean", "sum"] = "mean"


@dataclass(frozen=True)
class SmoothedLoss(LossConfig):
    #: The share of each target that is spread over all classes.
    label_smoothing: Fraction = 0.0


@dataclass(frozen=True)
class TrainConfig(Section):
    #: Passes over the data, which may be fractional.
    epochs: Amount = 1.0
    #: Updates. If set, it replaces the epochs.
    steps: Count = 0
    #: Examples in a forward pass, over all devices.
    batch_size: Positive = 128
    #: Batches in an update.
    accumulate: Positive = 1
    #: The largest norm of all gradients. 0 is no clipping.
    clip_norm: Amount = 0.0
    #: Seeds the weights, the order and the augmentation.
    seed: Annotated[int, Range(0, 2**63 - 1)] = 0
    #: The precision to compute in.
    dtype: Precision = "auto"
    #: Such as `cpu` or `cuda:0`.
    device: str = "auto"
    #: How many devices to use.
    devices: Annotated[int, Range(1, 2**20)] = 1
    #: How they share the work.
    strategy: Literal["data", "fsdp", "tensor"] = "data"
    #: Devices that split each layer.
    tensor_parallel: Annotated[int, Range(1, 2**20)] = 1
    #: Give each of those devices whole experts.
    expert_parallel: bool = False
    #: Steps between checkpoints. 0 is off.
    checkpoint_every: Count = 0
    #: Seconds between checkpoints. 0 is off.
    checkpoint_seconds: Count = 60
    #: How many of the newest checkpoints stay. 0 is all.
    keep_checkpoints: Count = 2
    #: End with the weights that validated best.
    keep_best: bool = False
    #: Stop after so many validations that are no better. 0 is never.
    patience: Count = 0
    #: Steps between lines of `metrics.jsonl`.
    log_every: Positive = 1
    #: Further loggers.
    log: tuple[Literal["tensorboard", "wandb"], ...] = ()
    #: A device's peak, for `peak_flops_share`. 0 measures it.
    peak_tflops: Amount = 0.0
    #: Time each product's kernels, and use the fastest.
    tune: bool = False
    #: Keep only each block's input, and recompute the rest.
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
    def width(self) -> int:
        """Over how many devices each layer is split."""
        return self.devices if self.strategy == "tensor" else self.tensor_parallel

    @property
    def weight_parts(self) -> int:
        return self.tensor_parallel if self.strategy == "data" else self.devices


@dataclass(frozen=True)
class EvalConfig(Section):
    #: Examples in a batch. A new run takes `train.batch_size` unless this is given.
    batch_size: Positive = 500
    #: Steps between validations. If set, it replaces the next two.
    every_steps: Count = 0
    #: Epochs between validations. 0 is only at the end.
    every_epochs: Amount = 1.0
    #: Also validate so many times, spread over the run.
    times: Count = 0
    #: The score that chooses the best weights. Empty is `val_loss`.
    monitor: str = ""
    #: Which way that score improves. `auto` goes by its name, such as a loss or a recall, or asks.
    goal: Literal["auto", "min", "max"] = "auto"

    RESUMABLE: ClassVar[Collection[str]] = (
        *("batch_size", "every_steps", "every_epochs", "times", "monitor", "goal"),
    )


@dataclass(frozen=True)
class GroupConfig:
    """What the trainer adds to an optimizer's own arguments."""

    #: Patterns of parameters' names. `[]` drops an inherited group.
    parameters: tuple[str, ...] = ("*",)
    #: The shape of the rate's decay.
    schedule: Literal["constant", "linear", "quadratic", "cosine"] = "constant"
    #: The schedule's length. 0 is the whole run.
    schedule_epochs: Amount = 0.0
    #: The share of that length over which the rate rises.
    warmup: Fraction = 0.0
    #: The share of `lr` at which the decay ends.
    final_factor: Fraction = 0.0
    #: If set, `weight_decay` is this times a step's examples, over `lr`.
    decay_per_example: Amount = 0.0
    #: Whether biases and norms get weight decay.
    decay_vectors: bool = True
    #: Multiplies the rate of a classifier's head.
    head_factor: Amount = 1.0


@dataclass(frozen=True)
class OptimizerConfig:
    name: str
    arguments: Table
    group: GroupConfig
