"""`zoo eval`: scores a model, or several side by side."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from zoo import hub
from zoo.base.errors import ZooError
from zoo.cli.console import print_columns, print_json, print_results
from zoo.cli.streams import prints_aside
from zoo.config.overrides import Overrides, override, task_class
from zoo.config.schema import Config
from zoo.data.text.corpus import load_corpus
from zoo.data.text.splits import whole
from zoo.devices.hardware import choose_dtype, placement_for_use
from zoo.devices.placement import Placement
from zoo.loading import find_run, load
from zoo.loading.frozen import place_frozen
from zoo.loading.runs import load_model
from zoo.runs.folder import RunFolder
from zoo.tasks import make_task
from zoo.tasks.choices import is_embedder, published_config
from zoo.tasks.embedding import MatchData
from zoo.tasks.encoder import TableData
from zoo.tasks.language import LanguageModelling, LanguageRecipe, report_losses
from zoo.tasks.model_builder import ModelBuilder, sequence_length
from zoo.tasks.perplexity import Scorer
from zoo.tasks.rows import RowTask
from zoo.tasks.task import Progress

Flags = Mapping[str, Any]
Results = dict[str, Any]

_NO_DATA = "pass --data with the examples, text or chats to score the model on."
_OF_THE_MODEL = ("tokenizer", "chat_template", "image_size")  # Keys of [data].

log = logging.getLogger(__name__)


def eval_command(
    names: Sequence[str],
    code: Sequence[str],
    device: str | None,
    devices: int | None,
    quantize: str | None,
    flags: Flags,
    as_json: bool,
) -> None:
    folders = [find_run(name, code=code) for name in names]
    with prints_aside(as_json):
        configs = _configs(names, folders)
    if len(names) > 1:
        configs = _on_the_same_data(names, folders, configs, flags)
    elif flags["data.path"] is None and not folders[0].config.exists():
        raise ZooError(_NO_DATA)
    scores = []
    for folder, saved in zip(folders, configs, strict=True):
        placement = placement_for_use(device, devices, saved.model.kind)
        if isinstance(saved, LanguageRecipe) and saved.task.definition is LanguageModelling:
            scores.append(_score_language(folder, saved, placement, quantize, flags))
        elif quantize:
            raise ZooError(f"{folder.path} holds no language model, so leave out --quantize.")
        else:
            with prints_aside(as_json):
                scores.append(_score(folder, saved, placement, flags))
    if len({each.get("tokens") for each in scores}) > 1:
        log.warning("These models have different tokenizers, so their losses do not compare.")
    if len(names) == 1:
        print_results(scores[0], as_json)
    elif as_json:
        print_json({"models": [{"model": n} | each for n, each in zip(names, scores, strict=True)]})
    else:
        print_columns(names, scores)


def stored_config(folder: RunFolder, name: str) -> Config:
    """A run's own settings, or those by which a run would score a published model."""
    return folder.read_config() if folder.config.exists() else published_config(folder.path, name)


def _configs(names: Sequence[str], folders: list[RunFolder]) -> list[Config]:
    """Beside an embedder, a published model is scored as one, since it may be its base."""
    runs = [each.read_config() if each.config.exists() else None for each in folders]
    if any(runs):
        embeds = any(run and isinstance(run.data, MatchData) for run in runs)
    elif embedders := [n for n, x in zip(names, folders, strict=True) if is_embedder(x.path)]:
        log.info("%s is an embedder, so the scores are those of a search.", embedders[0])
        embeds = True
    else:
        embeds = False
    return [
        run or published_config(folder.path, name, embeds)
        for name, folder, run in zip(names, folders, runs, strict=True)
    ]


def on_device(saved: Config, placement: Placement, flags: Flags) -> Any:
    """The settings with the flags, for this machine: not the device or dtype that a run had."""
    chosen = {
        "train.device": placement.device,
        "train.dtype": choose_dtype(flags["train.dtype"], placement.device),
    }
    return override(saved, Overrides(flags={**flags, **chosen}))


def _on_the_same_data(
    names: Sequence[str], folders: list[RunFolder], configs: list[Config], flags: Flags
) -> list[Config]:
    """Where a run would be scored on what it held out, all are. Text is cut to one length."""
    path, tasks = flags["data.path"], {config.task.name for config in configs}
    are_writers = all(task_class(config).kinds == ("decoder",) for config in configs)
    if len(tasks) > 1 and are_writers and path is not None:  # Such as a model and its DPO run.
        configs = [
            config if config.task.name == "language" else published_config(folder.path, name)
            for name, folder, config in zip(names, folders, configs, strict=True)
        ]
    for name, config in zip(names, configs, strict=True):
        if config.task.name != configs[0].task.name:
            other = ", or pass --data with text or chats to compare them on" * are_writers
            raise ZooError(
                f"{names[0]} is for {configs[0].task.name} and {name} for {config.task.name}, so "
                f"their scores do not compare. Score them one at a time{other}."
            )
    is_language = isinstance(configs[0], LanguageRecipe)
    runs = [(n, c) for n, f, c in zip(names, folders, configs, strict=True) if f.config.exists()]
    for name, run in runs:
        if path is None or (_is_own(path, run) and not is_language):
            log.info("Scoring on what %s held out.", name)
            return [_with_data_of(run, config) for config in configs]
    if path is None:
        raise ZooError(_NO_DATA)
    alike = [_with_data_of(runs[0][1], config) for config in configs] if runs else configs
    if not is_language:
        return alike
    context = min(_context(*each) for each in zip(configs, folders, strict=True))
    return [override(config, Overrides(flags={"data.context": context})) for config in alike]


def _with_data_of(run: Config, config: Config) -> Config:
    """The run's examples, each fitted to the model as when that is scored alone."""
    has_rows = isinstance(run.data, TableData | MatchData)
    keys = (*_OF_THE_MODEL, "context") if has_rows else _OF_THE_MODEL
    own = {key: getattr(config.data, key) for key in keys if hasattr(config.data, key)}
    return replace(config, data=replace(run.data, **own))


def _is_own(path: Sequence[str] | None, run: Config) -> bool:
    return override(run, Overrides(flags={"data.path": path})).data.paths == run.data.paths


def _names_a_part(flags: Flags) -> bool:
    return any(flags.get(key) is not None for key in ("data.subset", "data.validation_split"))


def _elsewhere(saved: Config, flags: Flags) -> Flags:
    """To validate on --data, or on a named part of the run's own. What chose among the run's data
    does not apply to other data."""
    unchosen = {"split": "", "validation_split": "", "weights": []}
    if not _is_own(flags["data.path"], saved):
        unchosen |= {"subset": "", "files": ["*"]}
    own = {f"data.{key}": each for key, each in unchosen.items() if hasattr(saved.data, key)}
    given = {key: each for key, each in flags.items() if each is not None}
    path = flags["data.path"] or saved.data.paths
    return {**flags, **own, **given, "data.validation_path": path, "data.test_limit": 0}


def _score(folder: RunFolder, saved: Config, placement: Placement, flags: Flags) -> Results:
    """Of a run's own data, what it held out is scored. Of other data, its held-out part or all."""
    if _names_a_part(flags) or not _is_own(flags["data.path"], saved):
        flags = (
            {**flags, "data.validation_path": ""} if saved.data.name else _elsewhere(saved, flags)
        )
    config = on_device(saved, placement, flags)
    task = make_task(config, folder.path, placement)
    if folder.config.exists():
        model = load_model(folder, config, placement)
        for last in folder.read_metrics()[-1:]:  # It is scored as at its end.
            task.progress = Progress(int(last["step"]), int(last["step"]), last.get("epoch", 0.0))
    else:
        model = load(folder.path, placement)
    began = time.perf_counter()
    place_frozen(task)
    task.begin(model)
    evaluation = task.evaluate(model, final=True)
    if isinstance(task, RowTask):
        task.report_losses()
    if not evaluation.examples and config.data.validation_path:
        raise ZooError("there is no example to score. Pass other --data, or a longer --context.")
    if not evaluation.examples:
        raise ZooError("the run held no data out. Pass --data with other data to score it on.")
    scores = {**evaluation.metrics, "examples": evaluation.examples, **evaluation.details}
    return scores | _circumstances(config, evaluation.examples, began)


def _score_language(
    folder: RunFolder,
    saved: LanguageRecipe,
    placement: Placement,
    quantize: str | None,
    flags: Flags,
) -> Results:
    is_given = flags["data.path"] is not None or _names_a_part(flags)
    config = on_device(saved, placement, _elsewhere(saved, flags) if is_given else flags)
    context = _context(config, folder)
    if is_given:
        data, tokenizer = config.data, hub.read_tokenizer(folder.path)
        corpus = load_corpus(data.held_out(), tokenizer, data.special_tokens)
        split = whole(corpus, context, data.separate_documents)
    elif context != saved.data.context:  # It decided what the run held out.
        raise ZooError("a run's validation data has its own context. Pass --data as well.")
    else:
        split = LanguageModelling().attach(config, folder.path, placement).validation
    if not split.examples:
        raise ZooError(
            "there is nothing to score: the run held no data out, or no chat has an answer within "
            f"{context:,} tokens. Pass other --data, or a longer --context."
        )
    report_losses(context, split)
    began = time.perf_counter()
    # A run keeps the float32 weights that it validated with. A published model takes half the room.
    dtype = "bf16" if config.train.dtype == "bf16" and not folder.config.exists() else "fp32"
    model = load(folder.chosen or folder.path, placement, dtype, quantize)
    scorer = Scorer(model, placement, config.train.dtype)
    return {
        **scorer.score(split, config.eval.batch_size, context),
        "tokens": scorer.tokens,
        "method": (
            f"the answers of chats, each alone and within {context:,} tokens"
            if split.corpus.chats
            else f"consecutive windows of {context:,} tokens, with no overlap"
        ),
        "examples": split.examples,
        **_circumstances(config, split.examples, began),
        **({"quantize": quantize} if quantize else {}),
    }


def _circumstances(config: Config, examples: int, began: float) -> Results:
    seconds = time.perf_counter() - began
    return {
        "seconds": seconds,
        "items_per_second": examples / seconds,
        "device": config.train.device,
        "dtype": config.train.dtype,
    }


def _context(config: Any, folder: RunFolder) -> int:
    return sequence_length(config.data.context, ModelBuilder(config, folder.path).source.context)
