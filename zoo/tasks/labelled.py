"""What the tasks share that fit an encoder's head to the labels of a table."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Generic, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from engine import nn
from zoo.base.errors import ZooError
from zoo.config.schema import Config
from zoo.data.former import FORMER
from zoo.data.layout import UNLABELLED, some, split_named
from zoo.data.order import filled, sample, stratified
from zoo.data.sources import DataFile, Found
from zoo.data.spool import Spool
from zoo.data.text.columns import Columns
from zoo.data.text.detection import with_score_column
from zoo.data.text.labelled import LabelledTexts, lacks_labels
from zoo.data.text.padding import Row, marked_row, pad_rows
from zoo.data.text.tagged import TaggedTexts
from zoo.models.encoders.interface import EncoderSettings
from zoo.models.labels import same_classes
from zoo.tasks import class_weights
from zoo.tasks.encoder import EncoderRecipe, EncoderTask, TableData
from zoo.tasks.task import Batch, DatasetInfo

TOKENIZED_AT_ONCE = 1024

Examples = TypeVar("Examples", LabelledTexts, TaggedTexts)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LabelData(TableData):
    #: The column of labels.
    label_column: str = ""
    #: Whether `M` and `m` are two classes.
    label_case: Literal["auto", "distinct", "merged"] = "auto"

    WANTED = "a table of texts and labels"
    CONTEXT = 128

    @property
    def named_columns(self) -> Columns:
        return Columns(self.text_column, self.label_column, self.pair_column, rules=self.rules)


@dataclass(frozen=True)
class SeveralLabelsData(LabelData):
    #: A column for each class or amount.
    label_columns: tuple[str, ...] = ()

    @property
    def named_columns(self) -> Columns:
        return replace(super().named_columns, label=(*self.label_columns, self.label_column)[0])


@dataclass(frozen=True)
class LabelRecipe(EncoderRecipe):
    data: LabelData


class LabelledTask(EncoderTask, Generic[Examples]):
    """A subclass reads its kind of labels, and has their loss and their scores."""

    config: LabelRecipe
    head: ClassVar[str]

    def dataset_info(self, download: bool) -> DatasetInfo:
        train, rows = self._training, self._training_rows
        if not self.config.finetune.model:
            log.info("This starts from random weights. --from bert does far better on few rows.")
        details = {
            **train.taken,
            **self._about_labels(),
            "splits": self._labelled_files.describe(self._share),
            "context": self._context,
            "train_tokens": sum(len(row.tokens) for row in rows),
        }
        size = filled(len(rows), self.config.train.examples_per_step)
        counts = len(train), len(self._validation), size
        held = self._validation.digest if self._labelled_files.validation else ""
        source = self.config.data.source
        return DatasetInfo(source, *counts, train.digest, details, validation_digest=held)

    def fit_architecture(self, architecture: EncoderSettings) -> EncoderSettings:
        """A head for the data's classes keeps their names and their order."""
        labels = ("0", "1") if self.config.data.is_missing else self._split[0].classes
        if architecture.head == self.head and self._are_same(labels, architecture.labels):
            labels = architecture.labels
        return architecture.with_head(self.head, labels)

    def _read(self, files: Sequence[DataFile], classes: Sequence[str]) -> Examples:
        """With no `classes`, it finds them."""
        raise NotImplementedError

    def _is_unlabelled(self, file: DataFile) -> bool:
        return False

    def _are_same(self, found: Sequence[str], known: Sequence[str]) -> bool:
        return bool(same_classes(found, known))

    def _about_labels(self) -> dict[str, Any]:
        weights = class_weights.described(self._classes, self._class_weights)
        return {"classes": len(self._classes), "class_names": list(self._classes), **weights}

    @cached_property
    def _class_weights(self) -> NDArray[np.float32] | None:
        return None

    @cached_property
    def _training_rows(self) -> Sequence[Row]:
        raise NotImplementedError

    @property
    def _classes(self) -> tuple[str, ...]:
        return tuple(self._builder.architecture.labels)

    @property
    def _share(self) -> float:
        """Of the training files' rows, that is held out."""
        return 0 if self._labelled_files.validation else self.config.data.validation_share

    @cached_property
    def _labelled_files(self) -> Found:
        """Less those that are named for testing or as unlabelled, and have no labels."""
        data, found = self.config.data, self._found
        if data.rules == FORMER:
            return found
        named = [file for file in found.train if split_named(file.name)[0] == UNLABELLED]
        doubtful = named + (
            [] if data.validation_paths or data.validation_split else found.validation
        )
        if unlabelled := list(filter(self._is_unlabelled, doubtful)):
            log.info(f"Not using {some(file.name for file in unlabelled)}, with no labels.")
        train, held = (
            [f for f in side if f not in unlabelled] for side in (found.train, found.validation)
        )
        return replace(found, train=train or found.train, validation=held)

    @cached_property
    def _split(self) -> tuple[Examples, Examples]:
        """The training files' rows: those to train on, and any that are set aside."""
        is_begun = self.home and (self.home / "config.json").exists()
        known = self._builder.source.labels if is_begun else ()
        examples = self._read(self._labelled_files.train, known)
        if len(examples.classes) < (2 if self.head in ("classes", "tags") else 1):
            found = f"the label {examples.classes[0]!r}" if examples.classes else "no label"
            raise ZooError(
                f"every row of {self._data_path()} has {found}. Give at least two classes."
            )
        kept, held = stratified(examples.strata, share := self._share)
        if share:
            of = "each class" if self.head == "classes" else "them"
            log.info(f"Holding out {len(held):,} rows: a seeded {share:.0%} of {of}.")
        return examples.take(kept), examples.take(held)

    @cached_property
    def _training(self) -> Examples:
        examples = self._split[0].numbered_as(self._classes)
        examples = examples.take(sample(len(examples), self.config.data.train_limit))
        return examples.take(self._labelled_files.mixed(examples.sources))

    @cached_property
    def _validation(self) -> Examples:
        data = self.config.data  # `zoo eval` needs nothing but what it is given.
        if files := data.held_out() if data.validation_paths else self._labelled_files.validation:
            examples = self._read(files, self._classes)
            taken = (f"{key.replace('_', ' ')}: {names}" for key, names in examples.taken.items())
            log.info(f"In {files[0].name}, {'; '.join(taken)}.")
        else:
            examples = self._split[1].numbered_as(self._classes)
        return examples.take(sample(len(examples), self.config.data.test_limit))


class WholeTextTask(LabelledTask[LabelledTexts]):
    """Its labels are of a whole text, or of a pair."""

    @classmethod
    def settle(cls, config: LabelRecipe) -> Config:
        """Using the model depends on whether it takes pairs."""
        if not (data := config.data).paths:
            return config
        file = data.find(quiet=True).train[0]
        if (named := with_score_column(data.named_columns, file)) != data.named_columns:
            data = replace(data, label_column=named.label)
        if (found := named.chosen(file)).pair:
            data = replace(data, text_column=found.text, pair_column=found.pair)
        return replace(config, data=data)

    def batch(self, epoch: int, index: int) -> Batch:
        chosen = self._choose(self._training_rows, epoch, index)
        arrays = pad_rows([self._training_rows[n] for n in chosen], len(chosen), self._context)
        return self.placement.batch(arrays | self._targets(self._training.labels[chosen]))

    def _targets(self, labels: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """What a batch has of its rows' labels."""
        return {"labels": labels}

    def _is_unlabelled(self, file: DataFile) -> bool:
        return lacks_labels(file, self.config.data.named_columns)

    def _scores(self, model: nn.Module, rows: Sequence[Row]) -> NDArray[Any]:
        scores = dict(self._infer_rows(model, rows))
        return np.stack([scores[index] for index in range(len(rows))])

    def _encode(self, texts: Sequence[str], seconds: Sequence[str]) -> Sequence[Row]:
        if seconds and self._builder.source.segments < 2:
            raise ZooError("this model takes single texts, and the data has pairs.")
        tokenizer, rows, cut = self._tokenizer, spooled_rows(), 0
        marks = tokenizer.opening, tokenizer.separator
        for start in range(0, len(texts), TOKENIZED_AT_ONCE):
            parts = (side[start : start + TOKENIZED_AT_ONCE] for side in (texts, seconds) if side)
            sides = [tokenizer.encode_batch(part, start=False, special=True) for part in parts]
            for tokens in zip(*sides, strict=True):
                row, is_cut = marked_row(
                    tokens, *marks, self._context, tokenizer.joint, tokenizer.keeps_ends
                )
                rows.extend([row])
                cut += is_cut
        if cut:
            log.warning(f"Texts cut short by the --context of {self._context:,} tokens: {cut:,}.")
        return rows

    @cached_property
    def _training_rows(self) -> Sequence[Row]:
        return self._encode(self._training.texts, self._training.seconds)

    @cached_property
    def _validation_rows(self) -> Sequence[Row]:
        return self._encode(self._validation.texts, self._validation.seconds)


def spooled_rows() -> Spool[Row]:
    def decode(stored: bytes) -> Row:
        numbers = np.frombuffer(stored, np.int32)
        return Row(numbers[1:], int(numbers[0]))

    return Spool(lambda row: np.int32(row.second).tobytes() + row.tokens.tobytes(), decode)
