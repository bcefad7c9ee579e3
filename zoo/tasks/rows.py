"""What the tasks share that make one example of each row of the user's files."""

import hashlib
import logging
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeVar

from zoo.base.errors import ZooError
from zoo.config.schema import Config
from zoo.config.sections import TextData
from zoo.data.order import filled, sample
from zoo.data.sources import DataFile, Found, Row, read_rows
from zoo.data.text.fields import Ledger
from zoo.tasks.hub_task import HubTask
from zoo.tasks.model_builder import sequence_length
from zoo.tasks.task import DatasetInfo

Example = TypeVar("Example")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RowRecipe(Config):
    data: TextData


@dataclass(frozen=True)
class _Side(Generic[Example]):
    examples: list[Example]
    sources: list[int]  # Of each, the number of its --data.
    digest: str


class RowTask(HubTask, Generic[Example]):
    config: RowRecipe
    needs: ClassVar[tuple[str, ...]]  # The fields of every row.
    refused: ClassVar[Mapping[str, str]] = {}  # As a Ledger takes them.

    def __init__(self) -> None:
        self.ledger = Ledger(self.refused)
        self.truncated = 0  # The rows that `read` has cut.
        self._left_out = 0

    def rows(self, files: list[DataFile]) -> Iterator[Row]:
        return read_rows(files, self.needs)

    def read(self, row: Row) -> Example | None:
        """None if the context has no room for anything to learn from."""
        raise NotImplementedError

    def subject(self, example: Example) -> Hashable:
        """Examples with one subject are held out together, or the scores would flatter."""
        raise NotImplementedError

    def train_data(self) -> list[Example]:
        return self._sides[0]

    def validation_data(self) -> list[Example]:
        return self._sides[1]

    def dataset_info(self, download: bool) -> DatasetInfo:
        room = self._room  # First, or a row gets the model's fault.
        train, validation = len(self._train_examples), len(self._validation_examples)
        if not train:
            raise ZooError(
                f"{self._data_path()} has no row to train on that fits {room}. Check the rows, or "
                "raise --context."
            )
        self.report_losses()
        details = {
            "fields": self.ledger.used,
            **({"unused_fields": self.ledger.unknown} if self.ledger.unknown else {}),
            "splits": self._found.describe(self.config.data.validation_share),
            "context": self.context,
        }
        own, held = self._read_files
        return DatasetInfo(
            self._data_path(),
            train,
            validation,
            filled(train, self.config.train.examples_per_step),
            own.digest,
            details,
            validation_digest=held.digest,
        )

    def report_losses(self) -> None:
        """Of the rows that have been read."""
        if self.truncated:
            log.warning(f"Rows cut short by {self._room}: {self.truncated:,}.")
        if self._left_out:
            log.warning(f"Rows left out, as their prompts fill {self._room}: {self._left_out:,}.")

    @property
    def _room(self) -> str:
        return f"the context of {self.context:,} tokens"

    @cached_property
    def context(self) -> int:
        data = self.config.data
        return sequence_length(data.context, self._builder.source.context, data.CONTEXT)

    @cached_property
    def _found(self) -> Found:
        self._data_path()  # It refuses a run with none.
        return self.config.data.find()

    @cached_property
    def _read_files(self) -> tuple[_Side[Example], _Side[Example]]:
        return self._side(self._found.train), self._side(self._found.validation)

    @cached_property
    def _sides(self) -> tuple[list[Example], list[Example]]:
        (own, given), share = self._read_files, self.config.data.validation_share
        subjects = list(map(self.subject, own.examples))
        distinct, held = list(dict.fromkeys(subjects)), set()
        if share and len(distinct) > 1 and not self._found.validation:
            count = max(round(share * len(distinct)), 1)
            held = {distinct[number] for number in sample(len(distinct), count)}
        kept = [number for number, subject in enumerate(subjects) if subject not in held]
        mixed = self._found.mixed([own.sources[number] for number in kept])
        aside = [x for x, subject in zip(own.examples, subjects, strict=True) if subject in held]
        return [own.examples[kept[number]] for number in mixed], given.examples + aside

    def _side(self, files: list[DataFile]) -> _Side[Example]:
        examples: list[Any] = []
        sources, digest = [], hashlib.sha256()
        for row in self.rows(files):
            with row.blamed():
                example = self.read(row)
            digest.update(ascii(row.fields).encode())
            if example is None:
                self._left_out += 1
            else:
                examples.append(example)
                sources.append(row.file.source)
        return _Side(examples, sources, digest.hexdigest())
