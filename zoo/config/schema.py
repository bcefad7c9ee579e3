"""Every setting of a run, with its type, range and default. docs/recipes.md explains each."""

from dataclasses import asdict, dataclass, field, fields, replace
from typing import Annotated, Any, Literal, get_type_hints

from zoo.config.kinds import KINDS, Kind, other_settings
from zoo.config.toml import Table
from zoo.config.values import Range, as_table, check_keys, choose, convert, read_arguments
from zoo.data.former import CURRENT, FORMER
from zoo.data.layout import each_path
from zoo.errors import ZooError, check_format
from zoo.models import FAMILIES, MODELS, families_of
from zoo.models.settings import NOT_IN_RECIPES
from zoo.optim import OPTIMIZERS

FORMAT = 1

Count = Annotated[int, Range(0)]
Positive = Annotated[int, Range(1)]
Amount = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(0, 1)]
Precision = Literal["auto", "fp32", "bf16", "fp16"]
Paths = str | tuple[str, ...]  # One, or a list of several.


@dataclass(frozen=True)
class ModelConfig:
    name: str
    arguments: Table


@dataclass(frozen=True)
class DataConfig:
    name: str
    path: Paths = ""
    train_limit: Count = 0
    test_limit: Count = 0
    flip: bool = False
    shift: Annotated[int, Range(0, 16)] = 0
    files: tuple[str, ...] = ("*",)
    subset: str = ""
    split: str = ""
    validation_split: str = ""
    columns: dict[str, str] = field(default_factory=dict)
    weights: tuple[Amount, ...] = ()
    template: str = ""
    validation_path: Paths = ""
    validation_share: Annotated[float, Range(0, 0.5)] = 0.05
    tokenizer: str = "bytes"
    context: Count = 0
    separate_documents: bool = True
    special_tokens: bool = True
    text_column: str = ""
    pair_column: str = ""
    label_column: str = ""
    label_case: Literal["auto", "distinct", "merged"] = "auto"
    unanswerable: bool = False
    top_folders: Literal["auto", "classes"] = "auto"
    white_level: Annotated[float, Range(0, 2**32 - 1)] = 0.0
    image_size: Annotated[int, Range(0, 4096)] = 0
    least_area: Fraction = 0.08
    mixup: Amount = 0.0
    workers: Annotated[int, Range(0, 256)] = 0
    rules: Annotated[int, Range(FORMER, CURRENT)] = CURRENT

    @property
    def kind(self) -> Kind:
        return KINDS[self.name]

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
    def is_text(self) -> bool:
        """Whether it is for a model that continues text."""
        return self.kind.models == families_of("decoder")

    @property
    def is_missing(self) -> bool:
        """Whether the user has yet to say which data to use."""
        return bool(self.kind.wanted) and not self.path


@dataclass(frozen=True)
class FinetuneConfig:
    model: str = ""
    commit: str = ""  # Of a model on the hub, as the run found it.
    lora_rank: Count = 0
    lora_alpha: Amount = 0.0
    lora_layers: tuple[str, ...] = ("blocks.*",)
    quantize: Literal["none", "int8", "int4", "nf4"] = "none"

    @property
    def source(self) -> str:
        """The model's name, at the commit if there is one."""
        return f"{self.model.partition('@')[0]}@{self.commit}" if self.commit else self.model

    @property
    def packing(self) -> str | None:
        """How the frozen matrices are quantized, if they are."""
        return None if self.quantize == "none" else self.quantize


@dataclass(frozen=True)
class LossConfig:
    label_smoothing: Fraction = 0.0
    reduction: Literal["mean", "sum"] = "mean"


@dataclass(frozen=True)
class TrainConfig:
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

    @property
    def examples_per_step(self) -> int:
        return self.batch_size * self.accumulate

    @property
    def keeps_best(self) -> bool:
        return self.keep_best or self.patience > 0

    @property
    def spread(self) -> Table:
        """What results say of the devices, if there are several."""
        return {"devices": self.devices, "strategy": self.strategy} if self.devices > 1 else {}

    @property
    def weight_parts(self) -> int:
        return 1 if self.strategy == "data" else self.devices


@dataclass(frozen=True)
class EvalConfig:
    batch_size: Positive = 500
    every_epochs: Amount = 1.0
    times: Count = 0
    every_steps: Count = 0
    monitor: str = ""
    goal: Literal["auto", "min", "max"] = "auto"
    views: Literal[1, 2, 6] = 1
    samples: Annotated[int, Range(0, 50)] = 3
    sample_tokens: Positive = 120
    prompts: tuple[str, ...] = ()
    overlap: Annotated[float, Range(0, 0.9)] = 0.5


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


@dataclass(frozen=True)
class OptimizerConfig:
    name: str
    arguments: Table
    group: GroupConfig


@dataclass(frozen=True)
class Config:
    description: str
    model: ModelConfig
    data: DataConfig
    finetune: FinetuneConfig
    loss: LossConfig
    train: TrainConfig
    eval: EvalConfig
    optimizer: dict[str, OptimizerConfig]

    @classmethod
    def from_table(cls, table: Table) -> "Config":
        check_format(convert(table.get("format", FORMAT), int, "format"), FORMAT, "the recipe")
        _check_sections(table)
        sections = {
            name: kind(**read_arguments(kind, table.get(name, {}), name))
            for name, kind in _PLAIN_SECTIONS.items()
        }
        data = sections.pop("data")
        data = replace(data, name=choose(data.name, KINDS, "data.name"))
        _refuse_other_settings(table, data)
        return cls(
            description=convert(table.get("description", ""), str, "description"),
            model=_read_model(as_table(table.get("model", {}), "model"), data),
            data=data,
            optimizer=_read_optimizers(as_table(table.get("optimizer", {}), "optimizer")),
            **sections,
        )

    def to_table(self) -> Table:
        sections = {name: asdict(getattr(self, name)) for name in _PLAIN_SECTIONS}
        for section, key in (each.split(".") for each in other_settings(self.data.kind)):
            del sections[section][key]
        return {
            "format": FORMAT,
            "description": self.description,
            "model": {"name": self.model.name, **self.model.arguments},
            **{name: section for name, section in sections.items() if section},
            "optimizer": {
                label: {"name": entry.name, **_given(entry.arguments), **asdict(entry.group)}
                for label, entry in self.optimizer.items()
            },
        }


_PLAIN_SECTIONS: dict[str, type] = {
    "data": DataConfig,
    "finetune": FinetuneConfig,
    "loss": LossConfig,
    "train": TrainConfig,
    "eval": EvalConfig,
}


def _refuse_other_settings(table: Table, data: DataConfig) -> None:
    for setting, title in other_settings(data.kind).items():
        section, key = setting.split(".")
        if key in table.get(section, {}):
            raise ZooError(f"{setting} is for {title}, not for {data.name}. Leave it out.")


def _check_sections(table: Table) -> None:
    known = ["format", *(each.name for each in fields(Config))]
    for section, kind in _PLAIN_SECTIONS.items():
        if stray := [key.name for key in fields(kind) if key.name in table.keys() - known]:
            raise ZooError(f"{stray[0]} belongs in a section. Did you mean {section}.{stray[0]}?")
    check_keys(table, known, "")


def _read_model(table: Table, data: DataConfig) -> ModelConfig:
    name = choose(table.get("name"), data.kind.models, "model.name")
    if name in FAMILIES:
        return _read_sized_model(name, table)
    # The data set decides how many classes there are.
    return ModelConfig(name, read_arguments(MODELS[name], table, "model", ["classes"], ["name"]))


def _read_sized_model(name: str, table: Table) -> ModelConfig:
    """A size, and whichever of that size's settings the table changes."""
    kind = FAMILIES[name].config
    hints = get_type_hints(kind)
    keys = [each.name for each in fields(kind) if each.name not in NOT_IN_RECIPES]
    check_keys(table, ["name", "size", *keys], "model")
    size = {"size": choose(table["size"], kind.PRESETS, "model.size")} if "size" in table else {}
    changes = {key: convert(table[key], hints[key], f"model.{key}") for key in keys if key in table}
    return ModelConfig(name, size | changes)


def _read_optimizers(tables: Table) -> dict[str, OptimizerConfig]:
    if not tables:
        raise ZooError('there is no optimizer. Add an [optimizer.all] table with name = "adamw".')
    return {label: _read_optimizer(tables, label) for label in tables}


def _read_optimizer(tables: Table, label: str) -> OptimizerConfig:
    section, table = f"optimizer.{label}", tables[label]
    if not isinstance(table, dict):
        example = next((name for name in tables if isinstance(tables[name], dict)), "all")
        raise ZooError(f"{section} belongs in a group. Did you mean optimizer.{example}.{label}?")
    name = _read_name(table, OPTIMIZERS, section)
    group_keys = [each.name for each in fields(GroupConfig)]
    hidden = ["params", "foreach", "fused"]
    arguments = read_arguments(OPTIMIZERS[name], table, section, hidden, ["name", *group_keys])
    group = GroupConfig(**read_arguments(GroupConfig, table, section, also=table))
    if group.decay_per_example and not arguments["lr"]:
        raise ZooError(f"{section}.decay_per_example is divided by lr, so lr cannot be 0.")
    return OptimizerConfig(name, arguments, group)


def _read_name(table: Table, known: dict[str, Any], section: str) -> str:
    return choose(table.get("name"), known, f"{section}.name")


def _given(arguments: Table) -> Table:
    return {name: value for name, value in arguments.items() if value is not None}
