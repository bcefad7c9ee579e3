"""Telling a text's class, from a table of texts and labels."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import engine.nn.functional as F
from engine import Tensor, nn
from zoo.config.schema import Config
from zoo.config.sections import (
    SmoothedLoss,
)
from zoo.data.former import FORMER
from zoo.data.layout import UNLABELLED, some, split_named
from zoo.data.order import filled, sample, stratified
from zoo.data.text.columns import Columns
from zoo.data.text.files import data_files
from zoo.data.text.labelled import LabelledTexts, lacks_labels, read_labelled
from zoo.data.text.padding import Row, marked_row, pad_rows
from zoo.errors import ZooError
from zoo.models.encoders.interface import EncoderSettings
from zoo.models.labels import same_classes, told_apart
from zoo.report.classifier import classifier_sections, quotation
from zoo.report.guesses import Guesses
from zoo.tasks.encoder import EncoderRecipe, EncoderTask, LabelData, run_encoder
from zoo.tasks.task import Batch, DatasetInfo, Evaluation, Query

_TOKENIZED_AT_ONCE = 4096

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LabelRecipe(EncoderRecipe):
    data: LabelData
    loss: SmoothedLoss


class TextClassification(EncoderTask):
    Recipe = LabelRecipe
    config: LabelRecipe

    @classmethod
    def settle(cls, config: LabelRecipe) -> Config:
        """Using the model depends on whether it takes pairs."""
        if not (data := config.data).paths:
            return config
        files = data_files(data.paths, data.files, data.rules, quiet=True)[0]
        named = Columns(data.text_column, data.label_column, data.pair_column, rules=data.rules)
        if not (found := named.chosen(files[0])).pair:
            return config
        return replace(config, data=replace(data, text_column=found.text, pair_column=found.pair))

    def dataset_info(self, download: bool) -> DatasetInfo:
        train, per_step = self._training, self.config.train.examples_per_step
        if not self.config.finetune.model:
            log.info("This starts from random weights. --from bert does far better on few rows.")
        details = {
            **train.taken,
            "classes": len(train.classes),
            "class_names": list(train.classes),
            "splits": self._splits_in_words,
            "context": self._context,
            "train_tokens": sum(len(row.tokens) for row in self._training_rows),
        }
        counts = len(train), len(self._validation), filled(len(train), per_step)
        return DatasetInfo(self.config.data.source, *counts, train.digest, details)

    def batch(self, epoch: int, index: int) -> Batch:
        chosen = self._choose(self._training_rows, epoch, index)
        arrays = pad_rows([self._training_rows[n] for n in chosen], len(chosen), self._context)
        arrays["labels"] = self._training.labels[chosen]
        return self.placement.batch(arrays)

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, int]:
        logits, smoothing = run_encoder(model, batch), self.config.loss.label_smoothing
        total = F.cross_entropy(logits, batch["labels"], label_smoothing=smoothing, reduction="sum")
        return total, len(logits)

    def evaluate(self, model: nn.Module, final: bool) -> Evaluation:
        if not len(examples := self._validation):
            return Evaluation({}, 0)
        guesses = Guesses.of(examples.labels, [self._scores(model, self._validation_rows)])
        sections = classifier_sections(
            guesses, examples.classes, lambda index: quotation(examples.shown(index))
        )
        return Evaluation(guesses.metrics(), len(examples), sections)

    def predict(self, model: nn.Module, query: Query) -> list[dict[str, float]]:
        rows = np.exp(self._scores(model, self._encode(query.inputs, query.seconds))).tolist()
        names = told_apart(self._builder.architecture.labels)
        return [dict(zip(names, row, strict=True)) for row in rows]

    def _scores(self, model: nn.Module, rows: Sequence[Row]) -> NDArray[Any]:
        scores = dict(self._infer_rows(model, rows))
        return np.stack([scores[index] for index in range(len(rows))])

    def _outputs(self, model: nn.Module, batch: Batch) -> Tensor:
        return F.log_softmax(run_encoder(model, batch), dim=1)

    def fit_architecture(self, architecture: EncoderSettings) -> EncoderSettings:
        """A classifier of the data's classes keeps their names and their order."""
        labels = ("0", "1") if self.config.data.is_missing else self._split[0].classes
        if architecture.head == "classes" and same_classes(labels, architecture.labels):
            labels = architecture.labels
        return architecture.with_head("classes", labels)

    def _encode(self, texts: Sequence[str], seconds: Sequence[str]) -> list[Row]:
        if seconds and self._builder.source.segments < 2:
            raise ZooError("this model takes single texts, and the data has pairs.")
        tokenizer, rows, cut = self._tokenizer, [], 0
        marks = tokenizer.opening, tokenizer.separator
        for start in range(0, len(texts), _TOKENIZED_AT_ONCE):
            parts = (side[start : start + _TOKENIZED_AT_ONCE] for side in (texts, seconds) if side)
            sides = [tokenizer.encode_batch(part, start=False, special=True) for part in parts]
            for tokens in zip(*sides, strict=True):
                row, is_cut = marked_row(tokens, *marks, self._context, tokenizer.joint)
                rows.append(row)
                cut += is_cut
        if cut:
            log.warning(f"Texts cut short by the --context of {self._context:,} tokens: {cut:,}.")
        return rows

    @property
    def _columns(self) -> Columns:
        data = self.config.data
        return Columns(data.text_column, data.label_column, data.pair_column, rules=data.rules)

    @cached_property
    def _files(self) -> tuple[list[Path], list[Path]]:
        """Less those that are named for testing or as unlabelled, and have no labels."""
        train, held_out = super()._files
        if self.config.data.rules == FORMER:
            return train, held_out
        named = [file for file in train if split_named(file.name)[0] == UNLABELLED]
        if unlabelled := [file for file in named + held_out if lacks_labels(file, self._columns)]:
            log.info(f"Not using {some(file.name for file in unlabelled)}, with no labels.")
        kept = [file for file in train if file not in unlabelled]
        return kept or train, [f for f in held_out if f not in unlabelled]

    @cached_property
    def _split(self) -> tuple[LabelledTexts, LabelledTexts]:
        """The training files' rows: those to train on, and any that are set aside."""
        is_begun = self.home and (self.home / "config.json").exists()
        known = self._builder.source.labels if is_begun else ()
        examples = read_labelled(self._files[0], self._columns, known, self.config.data.label_case)
        if len(examples.classes) < 2:
            raise ZooError(
                f"every row of {self._data_path()} has the label {examples.classes[0]!r}. Give at "
                "least two classes."
            )
        kept, held = stratified(examples.labels, share := self._held_share)
        if share:
            log.info(f"Holding out {len(held):,} rows: a seeded {share:.0%} of each class.")
        return examples.take(kept), examples.take(held)

    @cached_property
    def _training(self) -> LabelledTexts:
        examples = self._split[0].numbered_as(self._builder.architecture.labels)
        return examples.take(sample(len(examples), self.config.data.train_limit))

    @cached_property
    def _validation(self) -> LabelledTexts:
        classes = self._builder.architecture.labels
        if files := self._validation_files:
            examples = read_labelled(files, self._columns, classes)
            taken = (f"{key.replace('_', ' ')}: {names}" for key, names in examples.taken.items())
            log.info(f"In {files[0].name}, {'; '.join(taken)}.")
        else:
            examples = self._split[1].numbered_as(classes)
        return examples.take(sample(len(examples), self.config.data.test_limit))

    @cached_property
    def _training_rows(self) -> list[Row]:
        return self._encode(self._training.texts, self._training.seconds)

    @cached_property
    def _validation_rows(self) -> list[Row]:
        return self._encode(self._validation.texts, self._validation.seconds)
