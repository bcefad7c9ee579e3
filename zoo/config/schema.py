"""Every setting of a run, with its type, range and default. docs/recipes.md explains each."""

from dataclasses import asdict, dataclass, fields, replace
from typing import Annotated, Any, Literal

from zoo.config.toml import Table
from zoo.config.values import Range, as_table, check_keys, choose, convert, read_arguments
from zoo.data import DATA_SETS
from zoo.errors import ZooError
from zoo.models import MODELS
from zoo.optim import OPTIMIZERS

FORMAT = 1

Count = Annotated[int, Range(0)]
Positive = Annotated[int, Range(1)]
Amount = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(0, 1)]
Precision = Literal["fp32", "bf16", "fp16"]


@dataclass(frozen=True)
class ModelConfig:
    name: str
    arguments: Table


@dataclass(frozen=True)
class DataConfig:
    name: str
    path: str = ""
    train_limit: Count = 0
    test_limit: Count = 0
    flip: bool = False
    shift: Annotated[int, Range(0, 16)] = 0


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
    dtype: Precision = "fp32"
    device: str = "auto"
    checkpoint_every: Count = 0
    checkpoint_seconds: Count = 60
    log_every: Positive = 1
    tune: bool = False

    @property
    def examples_per_step(self) -> int:
        return self.batch_size * self.accumulate


@dataclass(frozen=True)
class EvalConfig:
    batch_size: Positive = 500
    every_epochs: Amount = 1.0
    views: Literal[1, 2, 6] = 1


@dataclass(frozen=True)
class GroupConfig:
    """What the trainer adds to an optimizer's own arguments."""

    parameters: tuple[str, ...] = ("*",)
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    schedule_epochs: Amount = 0.0
    warmup: Fraction = 0.0
    final_factor: Fraction = 0.0
    decay_per_example: Amount = 0.0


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
    loss: LossConfig
    train: TrainConfig
    eval: EvalConfig
    optimizer: dict[str, OptimizerConfig]

    @classmethod
    def from_table(cls, table: Table) -> "Config":
        version = convert(table.get("format", FORMAT), int, "format")
        if version != FORMAT:
            raise ZooError(f"format is {version}, and this zoo reads format {FORMAT}. Upgrade zoo.")
        _check_sections(table)
        sections = {
            name: kind(**read_arguments(kind, table.get(name, {}), name))
            for name, kind in _PLAIN_SECTIONS.items()
        }
        data = sections.pop("data")
        return cls(
            description=convert(table.get("description", ""), str, "description"),
            model=_read_model(as_table(table.get("model", {}), "model")),
            data=replace(data, name=choose(data.name, DATA_SETS, "data.name")),
            optimizer=_read_optimizers(as_table(table.get("optimizer", {}), "optimizer")),
            **sections,
        )

    def to_table(self) -> Table:
        return {
            "format": FORMAT,
            "description": self.description,
            "model": {"name": self.model.name, **self.model.arguments},
            **{name: asdict(getattr(self, name)) for name in _PLAIN_SECTIONS},
            "optimizer": {
                label: {"name": entry.name, **_given(entry.arguments), **asdict(entry.group)}
                for label, entry in self.optimizer.items()
            },
        }


_PLAIN_SECTIONS: dict[str, type] = {
    "data": DataConfig,
    "loss": LossConfig,
    "train": TrainConfig,
    "eval": EvalConfig,
}


def _check_sections(table: Table) -> None:
    known = ["format", *(field.name for field in fields(Config))]
    for section, kind in _PLAIN_SECTIONS.items():
        if stray := [field.name for field in fields(kind) if field.name in table]:
            raise ZooError(f"{stray[0]} belongs in a section. Did you mean {section}.{stray[0]}?")
    check_keys(table, known, "")


def _read_model(table: Table) -> ModelConfig:
    name = _read_name(table, MODELS, "model")
    # The data set decides how many classes there are.
    return ModelConfig(name, read_arguments(MODELS[name], table, "model", ["classes"], ["name"]))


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
    group_keys = [field.name for field in fields(GroupConfig)]
    arguments = read_arguments(OPTIMIZERS[name], table, section, ["params"], ["name", *group_keys])
    group = GroupConfig(**read_arguments(GroupConfig, table, section, also=table))
    if group.decay_per_example and not arguments["lr"]:
        raise ZooError(f"{section}.decay_per_example is divided by lr, so lr cannot be 0.")
    return OptimizerConfig(name, arguments, group)


def _read_name(table: Table, known: dict[str, Any], section: str) -> str:
    return choose(table.get("name"), known, f"{section}.name")


def _given(arguments: Table) -> Table:
    return {name: value for name, value in arguments.items() if value is not None}
