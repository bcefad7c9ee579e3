"""What the encoders' tasks share: the tokenizer, the files, and batches of rows of like length."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from engine import Tensor, nn
from zoo.base.errors import ZooError
from zoo.config.schema import Config
from zoo.config.sections import TextData
from zoo.data.order import Indices
from zoo.data.sources import DataFile, Found
from zoo.data.text.padding import Row, pad_rows, scoring_batches, training_batches
from zoo.tasks.hub_task import HubTask
from zoo.tasks.model_builder import sequence_length
from zoo.tasks.task import Batch, scoring
from zoo.tokenizer.pairs import PairTokenizer

SHORTEST_CONTEXT = 8


@dataclass(frozen=True)
class TableData(TextData):
    #: The column of texts.
    text_column: str = ""
    #: The column of a pair's second texts.
    pair_column: str = ""


@dataclass(frozen=True)
class EncoderRecipe(Config):
    data: TextData


class EncoderTask(HubTask):
    config: EncoderRecipe
    kinds = ("encoder",)

    def __init__(self) -> None:
        self._batches: tuple[int, Indices] | None = None  # An epoch, and its rows.

    @cached_property
    def _tokenizer(self) -> PairTokenizer:
        return cast(PairTokenizer, self._builder.tokenizer)

    @cached_property
    def _context(self) -> int:
        data = self.config.data
        context = sequence_length(data.context, self._builder.source.context, data.CONTEXT)
        if context < SHORTEST_CONTEXT:
            raise ZooError(
                f"an encoder needs a --context of at least {SHORTEST_CONTEXT}, not {context}."
            )
        return context

    @cached_property
    def _found(self) -> Found:
        self._data_path()  # It refuses a run with none.
        return self.config.data.find()

    @cached_property
    def _files(self) -> tuple[list[DataFile], list[DataFile]]:
        """Those to train on, and any to validate on."""
        return self._found.train, self._found.validation

    @cached_property
    def _validation_files(self) -> list[DataFile]:
        """If there are none, a share of the training files is held out."""
        data = self.config.data
        return data.held_out() if data.validation_paths else self._files[1]

    @property
    def _held_share(self) -> float:
        return 0 if self._validation_files else self.config.data.validation_share

    @property
    def _splits_in_words(self) -> str:
        return Found(self._files[0], self._validation_files).describe(self._held_share)

    def _choose(self, rows: Sequence[Row], epoch: int, index: int) -> Indices:
        """The rows of a training batch."""
        if self._batches is None or self._batches[0] != epoch:
            train, lengths = self.config.train, np.array([len(row.tokens) for row in rows])
            sizes = train.batch_size, train.accumulate
            self._batches = epoch, training_batches(lengths, *sizes, train.seed, epoch)
        chosen: Indices = self._batches[1][index]
        return chosen

    def _infer_rows(
        self, model: nn.Module, rows: Sequence[Row]
    ) -> Iterator[tuple[int, NDArray[Any]]]:
        """Each row's number and outputs, in no order."""
        size = min(self.config.eval.batch_size, len(rows))
        for indices in scoring(scoring_batches(rows, size), -(-len(rows) // size)):
            arrays = pad_rows([rows[index] for index in indices], size, self._context)
            yield from zip(indices.tolist(), self._infer(model, arrays), strict=False)


def run_encoder(model: nn.Module, batch: Batch) -> Tensor:
    return model(batch["tokens"], batch["mask"], batch["segments"], batch.get("chosen")).float()
