"""Resolves a run's settings: the recipe's table, then `--set`, then the flags."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from zoo.config.kinds import KINDS
from zoo.config.recipes import anchor_paths, merge, read_recipe
from zoo.config.schema import Amount, Config, DataConfig
from zoo.config.toml import MAX_DEPTH, MAX_LINE_LENGTH, Table, read_toml
from zoo.config.values import Typed, check_keys, convert
from zoo.data.former import CURRENT
from zoo.errors import ZooError
from zoo.models import FAMILIES
from zoo.models.settings import TUNABLE

# What may differ between a run and its continuation.
_RESUMABLE = {
    *("data.path", "train.device", "train.epochs", "train.steps", "train.log_every"),
    *("train.checkpoint_every", "train.checkpoint_seconds", "eval.batch_size", "eval.every_epochs"),
    *("data.validation_path", "eval.times", "eval.samples", "eval.sample_tokens", "eval.prompts"),
    *("data.workers", "eval.overlap", "train.devices", "train.strategy"),
    *("train.keep_best", "train.patience", "train.keep_checkpoints", "eval.every_steps"),
    *("train.log", "train.peak_tflops", "data.validation_split"),
    # These say how to read the data, whose digest must come out the same.
    *("data.files", "data.white_level"),
}


@dataclass(frozen=True)
class Overrides:
    assignments: Sequence[str] = ()  # Each is "section.key=value".
    flags: Mapping[str, Any] = field(default_factory=dict)  # By "section.key"; None if not given.
    lr: float | None = None

    def sets(self, key: str) -> bool:
        return self.flags.get(key) is not None or key in dict(map(_split, self.assignments))


def resolve(path: Path, overrides: Overrides) -> Config:
    """A new run's settings. It takes today's rules for data, even from an old run's config."""
    config = first_reading(path, overrides)
    conditions = [_data_name(config.data)]
    overrides = replace(overrides, flags={**overrides.flags, "data.name": conditions[0]})
    if not config.finetune.model:
        conditions += [config.model.arguments.get("size", "")]
    else:
        conditions += ["from", "lora"] if config.finetune.lora_rank else ["from"]
        for key, _ in map(_split, overrides.assignments):
            if key == "data.tokenizer" or (key.startswith("model.") and key[6:] not in TUNABLE):
                remedy = "Use --context" if key == "model.context" else "Leave it out"
                raise ZooError(f"{key} comes from the model that --from names. {remedy}.")
    recipe = read_config(path, conditions)
    config = override(replace(recipe, data=replace(recipe.data, rules=CURRENT)), overrides)
    return replace(config, data=_with_findings(config.data))


def first_reading(path: Path, overrides: Overrides) -> Config:
    """Enough to tell the model, the kind of data and which [when] tables apply."""
    # Those tables may choose another optimizer, whose arguments the first one would refuse.
    others = [each for each in overrides.assignments if not each.strip().startswith("optimizer.")]
    return override(read_config(path), replace(overrides, assignments=others))


def _data_name(data: DataConfig) -> str:
    if data.name != "detect":
        return data.name
    from zoo.data.text.detection import detect_kind  # The tokenizers library is slow to import.

    return detect_kind(next(iter(data.paths), ""), data.files, data.text_column, data.label_column)


def _with_findings(data: DataConfig) -> DataConfig:
    """What using the trained model depends on: that it takes pairs, or may find no answer."""
    if data.name not in ("labelled_text", "questions") or not data.paths:
        return replace(data, unanswerable=False)
    from zoo.data.text.columns import Columns
    from zoo.data.text.files import data_files
    from zoo.data.text.questions import read_questions

    files = data_files(data.paths, data.files, data.rules, quiet=True)[0]
    if data.name == "questions":
        has_some = data.unanswerable and not all(each.answers for each in read_questions(files))
        return replace(data, unanswerable=has_some)
    named = Columns(data.text_column, data.label_column, data.pair_column, rules=data.rules)
    found = named.chosen(files[0])
    return replace(data, text_column=found.text, pair_column=found.pair) if found.pair else data


def read_config(path: Path, conditions: Sequence[str] = ()) -> Config:
    table = read_recipe(path, conditions)
    sizes = [size for family in FAMILIES.values() for size in family.config.PRESETS]
    try:
        config = Config.from_table(table)  # First, since it checks the file's format.
        check_keys(read_toml(path).get("when", {}), ["from", "lora", *sizes, *KINDS], "when")
    except ZooError as error:
        raise ZooError(f"{path}: {error}") from error
    return config


def override(config: Config, overrides: Overrides) -> Config:
    changes: Table = dict(map(_split, overrides.assignments))
    changes |= {key: value for key, value in overrides.flags.items() if value is not None}
    if "train.epochs" in changes:  # A number of steps would otherwise win over it.
        changes.setdefault("train.steps", 0)
    if config.finetune.commit and changes.get("finetune.model") not in (
        None,
        config.finetune.model,
    ):
        changes.setdefault("finetune.commit", "")
    if "," in (listed := str(changes.get("train.device"))):
        changes.setdefault("train.devices", listed.count(",") + 1)
    table = config.to_table()
    for key, value in changes.items():
        table = merge(table, _nest(key, value))
    _adapt_optimizers(table, config, changes)
    table = Config.from_table(table).to_table()
    anchor_paths(table, Path())
    config = Config.from_table(table)
    return config if overrides.lr is None else _with_rate(config, overrides.lr)


def check_resumable(saved: Config, wanted: Config) -> None:
    """Refuses changes that would make the rest of a run a different experiment."""
    before, after = _flatten(saved.to_table()), _flatten(wanted.to_table())
    for key in (key for key in before | after if key not in _RESUMABLE):
        if before.get(key) != after.get(key):
            raise ZooError(
                f"the run was started with {key} = {before.get(key)}, and cannot be resumed with "
                f"{after.get(key)}. Leave that setting out, or start a new run in another --out."
            )


def with_assignments(flags: Mapping[str, Any], assignments: Sequence[str]) -> Table:
    """For a trained model, of which --set may change only how data is read and scored."""
    changes = dict(map(_split, assignments))
    if other := [
        key for key in changes if key == "data.name" or not key.startswith(("data.", "eval."))
    ]:
        raise ZooError(f"{other[0]} belongs to the model. Here --set takes keys of data and eval.")
    return {**flags, **{key: value for key, value in changes.items() if flags.get(key) is None}}


def _split(assignment: str) -> tuple[str, Typed]:
    key, equals, value = assignment.partition("=")
    if len(assignment) > MAX_LINE_LENGTH or key.count(".") >= MAX_DEPTH:
        raise ZooError(
            f"--set takes at most {MAX_LINE_LENGTH:,} characters and {MAX_DEPTH} levels."
        )
    if not equals or not key.strip():
        raise ZooError(f"--set takes section.key=value, as in train.seed=1, not {assignment!r}.")
    return key.strip(), Typed(value.strip())


def _nest(key: str, value: Any) -> Table:
    for part in reversed(key.split(".")):
        value = {part: value}
    return value


def _adapt_optimizers(table: Table, config: Config, changes: Mapping[str, Any]) -> None:
    """Catches misspelt groups, and drops the old optimizer's arguments when a group gets a new one.

    Only the rate carries over: the other arguments may not exist there, or mean something else.
    """
    groups = table["optimizer"] if isinstance(table["optimizer"], dict) else {}
    for label, group in groups.items():
        if not isinstance(group, dict):
            continue
        if "name" not in group:
            check_keys({label: group}, config.optimizer, "optimizer")
        old = config.optimizer.get(label)
        if old and str(group["name"]).lower() != old.name:
            for name in old.arguments.keys() - {"lr"}:
                if f"optimizer.{label}.{name}" not in changes:
                    group.pop(name, None)


def _with_rate(config: Config, rate: float) -> Config:
    """The first group gets the rate, and the others keep their ratio to it."""
    rate = convert(rate, Amount, "--lr")
    first = next(iter(config.optimizer.values())).arguments["lr"]
    if rate == first:
        return config
    table = config.to_table()
    for group in table["optimizer"].values():
        group["lr"] = rate * (group["lr"] / first if first else 1)
    return Config.from_table(table)


def _flatten(table: Table, prefix: str = "") -> Table:
    flat: Table = {}
    for key, value in table.items():
        is_table = isinstance(value, dict)
        flat |= _flatten(value, f"{prefix}{key}.") if is_table else {prefix + key: value}
    return flat
