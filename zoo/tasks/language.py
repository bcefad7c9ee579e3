"""Predicting the next token of a text, or of a chat's answers."""

import logging
import os
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine import Tensor, nn
from zoo.base.errors import ZooError, check_format
from zoo.config.overrides import read_config
from zoo.config.schema import Config
from zoo.config.sections import SmoothedLoss, TextData
from zoo.data.order import filled
from zoo.data.sources import DataFile, Found
from zoo.data.text.corpus import load_corpus
from zoo.data.text.files import standard_library
from zoo.data.text.splits import Split, load_splits
from zoo.data.text.token_cache import Corpus
from zoo.files.json_file import read_object, write_object
from zoo.report.samples import sample_section
from zoo.tasks.hub_task import HubTask
from zoo.tasks.model_builder import sequence_length
from zoo.tasks.perplexity import Scorer, penalized_loss, read_batch
from zoo.tasks.samples import SampleEval, draw_samples, first_example
from zoo.tasks.task import Batch, DatasetInfo, Evaluation, Query
from zoo.tokenizer import Tokenizer
from zoo.tokenizer.chat_template import PLAIN_TEMPLATE

DATE_FILE = "template_date.json"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LanguageData(TextData):
    #: Whether attention stops at a document's start.
    separate_documents: bool = True
    #: Whether a special token's spelling in a document is that token.
    special_tokens: bool = True
    #: A `.jinja` file, or a model, whose chat template replaces the model's own.
    chat_template: str = ""

    NAMES = ("", "stdlib")  # With no path, Python's standard library.
    WANTED = "a file or a folder of text or chats"


@dataclass(frozen=True)
class LanguageRecipe(Config):
    data: LanguageData
    loss: SmoothedLoss
    eval: SampleEval


class LanguageModelling(HubTask):
    Recipe = LanguageRecipe
    config: LanguageRecipe
    kinds = ("decoder",)
    may_join_batches = True

    def __init__(self) -> None:
        self._order: tuple[int, NDArray[Any], int] | None = None  # An epoch, its order and shift.
        self._scorer: Scorer | None = None

    def dataset_info(self, download: bool) -> DatasetInfo:
        per_step = self.config.train.examples_per_step
        train, validation = self._splits
        if not train.examples:
            raise ZooError(
                f"no chat in {self._source} has an answer within its first {self._context:,} "
                "tokens. Check the answers, or raise data.context."
            )
        report_losses(self._context, train, validation)
        tokenizer, fields = self._builder.tokenizer, train.corpus.fields
        kind = "pairs" if train.corpus.joined else "chats" if train.corpus.chats else "documents"
        unused = fields["unused"] or validation.corpus.fields["unused"]
        details = {
            "text": f"{kind} from the fields {fields['used']}" if fields["used"] else "plain text",
            **({"unused_fields": unused} if unused else {}),
            **({"loss": _describe_loss(tokenizer, train.corpus)} if train.corpus.chats else {}),
            "splits": self._found.describe(self.config.data.validation_share),
            "context": self._context,
            "train_sequences": len(train.sequences),
            **{f"train_{name}": count for name, count in train.counts.items()},
            **{f"test_{name}": count for name, count in validation.counts.items()},
            "example": first_example(train, tokenizer),
        }
        # An epoch leaves no sequence out: its last step is filled with empty sequences.
        epoch_size = filled(len(train.sequences), per_step)
        counts = train.examples, validation.examples
        digest, changed = train.corpus.digest, self._last_changed()
        return DatasetInfo(
            self._source,
            *counts,
            epoch_size,
            digest,
            details,
            last_changed=changed,
            example_tokens=self._context,
        )

    def describe(self, folder: Path) -> None:
        super().describe(folder)
        keep_day(self.tokenizer, folder)

    def batch(self, epoch: int, index: int) -> Batch:
        train, sequences = self.config.train, self._splits[0].sequences
        if self._order is None or self._order[0] != epoch:
            random = np.random.default_rng([train.seed, epoch])
            shift = int(random.integers(self._context)) if epoch else 0
            self._order = epoch, random.permutation(len(sequences)), shift
        _, order, shift = self._order
        indices = order[index * train.batch_size :][: train.batch_size].tolist()
        shape = train.batch_size, self._context
        return read_batch(sequences, indices, shape, self.placement, shift)

    def example_batch(self) -> Batch:
        if not self.config.data.is_missing:
            return self.batch(0, 0)
        tokens = np.zeros((self.config.train.batch_size, self._context), np.int32)
        return self.placement.batch({"tokens": tokens, "targets": tokens})

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        total, count, penalty = penalized_loss(model, batch, self.config.loss.label_smoothing)
        if penalty is None:
            return total, count
        self.log(router_loss=penalty)
        return total + penalty * count, count

    def evaluate(self, model: nn.Module, final: bool) -> Evaluation:
        config, (train, validation) = self.config, self._splits
        if self._scorer is None or self._scorer.model is not model:
            self._scorer = Scorer(model, self.placement, config.train.dtype)
        metrics = {}
        if validation.examples:
            metrics = self._scorer.score(validation, config.eval.batch_size, self._context)
        if not (final and config.eval.samples):
            return Evaluation(metrics, validation.examples)
        split = validation if validation.examples else train
        samples = draw_samples(model, self.tokenizer, split, config.eval, config.train)
        sections = {"Samples": sample_section(samples)} if samples else {}
        sample = "".join(samples[0]) if samples else ""
        return Evaluation(metrics, validation.examples, sections, sample)

    def predict(self, model: nn.Module, query: Query) -> list[dict[str, float]]:
        raise ZooError("a language model has no classes to predict. Use `zoo generate`.")

    @property
    def validation(self) -> Split:
        return self._splits[1]

    @cached_property
    def _context(self) -> int:
        return sequence_length(self.config.data.context, self._builder.architecture.context)

    @cached_property
    def _source(self) -> str:
        """Where the data is."""
        data = self.config.data
        return str(standard_library()[0]) if data.name and not data.paths else self._data_path()

    @cached_property
    def _found(self) -> Found:
        data = self.config.data
        if data.name == "stdlib" and not data.paths:
            return Found(list(map(DataFile, standard_library()[1])), data.held_out())
        self._data_path()  # It says what to pass, if nothing was.
        return data.find()

    @cached_property
    def _splits(self) -> tuple[Split, Split]:
        data = self.config.data
        manner = self._context, data.separate_documents, data.validation_share
        return load_splits(self._found, self._corpus, *manner, (data.train_limit, data.test_limit))

    def _last_changed(self) -> float | None:
        """Of the files to train on and their folders, if they are where the run first had them."""
        paths = self.config.data.paths
        if not (self.home and (stored := self.home / "config.toml").exists()):
            return None
        if read_config(stored).data.paths != paths or not all(map(os.path.exists, paths)):
            return None
        files = [file.path for file in self._found.train]
        inner = (file.parent for file in files if str(file) not in paths)
        return max(path.stat().st_mtime for path in {*files, *inner, *map(Path, paths)})

    def _corpus(self, files: list[DataFile]) -> Corpus:
        tokenizer = self._builder.tokenizer
        if day := tokenizer.template_date:
            tokenizer.today = first_day(self.home) or day
        return load_corpus(files, tokenizer, self.config.data.special_tokens)


def keep_day(tokenizer: Tokenizer, folder: Path) -> None:
    if day := tokenizer.template_date:
        write_object(folder / DATE_FILE, {"format": 1, "date": day.isoformat()})


def first_day(home: Path | None) -> date | None:
    """Some templates write the date into each chat. A run keeps its first, and so its tokens."""
    if not (home and all((home / name).exists() for name in ("config.toml", "tokenizer.json"))):
        return None
    if not (stored := read_object(home / DATE_FILE, optional=True)):  # As a run of 0.1.0 is.
        return date.fromtimestamp((home / "tokenizer.json").stat().st_mtime)
    check_format(stored.get("format"), 1, home / DATE_FILE)
    try:
        return date.fromisoformat(str(stored.get("date")))
    except ValueError as error:
        raise ZooError(f"{home / DATE_FILE} has no date such as 2026-01-31. Mend it.") from error


def _describe_loss(tokenizer: Tokenizer, corpus: Corpus) -> str:
    if corpus.joined:
        return "on the completions, which go straight on from their prompts, with no template added"
    whose = "the plain" if tokenizer.chat_template == PLAIN_TEMPLATE else "the model's"
    end = tokenizer.turn_format.end
    return f"on the answers, in {whose} chat template" + (f", each up to {end!r}" if end else "")


def report_losses(context: int, *splits: Split) -> None:
    """Says how many chats the context has cut, and how many have nothing to learn from."""
    truncated, dropped = (
        sum(split.counts.get(name, 0) for split in splits)
        for name in ("truncated", "without_answer")
    )
    if truncated:
        log.warning(f"Chats cut short by the context of {context:,} tokens: {truncated:,}.")
    if empty := sum(split.unanswered for split in splits):
        places = (split.corpus.fields.get("unanswered") for split in splits if split.unanswered)
        first = next((f", from {place}" for place in places if place), "")
        log.warning(f"Chats left out, whose answers are empty or weigh 0: {empty:,}{first}.")
    if dropped := dropped - empty:
        log.warning(f"Chats left out, with no answer in {context:,} tokens: {dropped:,}.")
