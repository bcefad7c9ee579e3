"""BERT's pretraining: guessing the tokens that have been hidden in a text."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

import engine
import engine.nn.functional as F
from engine import Tensor, nn
from zoo.base.errors import ZooError
from zoo.config.sections import SmoothedLoss, TextData
from zoo.data.order import Indices, epoch_order, filled
from zoo.data.sources import DataFile
from zoo.data.text.corpus import load_corpus
from zoo.data.text.masking import MARKS_AND_OVERLAP, masked_batch
from zoo.data.text.padding import marked_row, pad_rows
from zoo.data.text.sequences import IGNORED
from zoo.data.text.splits import Split, load_splits, whole
from zoo.data.text.token_cache import Corpus
from zoo.models.encoders.interface import EncoderSettings
from zoo.tasks.encoder import EncoderRecipe, EncoderTask, run_encoder
from zoo.tasks.task import Batch, DatasetInfo, Evaluation, Prediction, Query, scoring

CANDIDATES = 100  # tokens, of which a prediction is made


@dataclass(frozen=True)
class MaskedData(TextData):
    WANTED = "text, a table of texts and labels, or questions in SQuAD's format"
    CONTEXT = 512


@dataclass(frozen=True)
class MaskedRecipe(EncoderRecipe):
    data: MaskedData
    loss: SmoothedLoss


class MaskedLanguageModelling(EncoderTask):
    Recipe = MaskedRecipe
    config: MaskedRecipe

    def dataset_info(self, download: bool) -> DatasetInfo:
        train, validation = self._split[0], self._validation
        details = {
            "labels": "none: tokens of the text are hidden, and guessed",
            "splits": self._splits_in_words,
            "context": self._context,
            "train_tokens": train.counts["tokens"],
        }
        size = filled(train.examples, self.config.train.examples_per_step)
        counts = train.examples, validation.examples, size
        return DatasetInfo(
            self.config.data.source,
            *counts,
            train.corpus.digest,
            details,
            example_tokens=self._context,
        )

    def batch(self, epoch: int, index: int) -> Batch:
        train, windows = self.config.train, self._split[0].sequences
        if self._batches is None or self._batches[0] != epoch:
            order: Indices = epoch_order(len(windows), train.examples_per_step, train.seed, epoch)
            self._batches = epoch, order.reshape(-1, train.batch_size)
        shape, seed = (train.batch_size, self._context), (train.seed, epoch, 1)
        chosen = self._batches[1][index].tolist()
        return self.placement.batch(masked_batch(windows, chosen, shape, self._tokenizer, seed))

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        return masked_loss(run_encoder(model, batch), batch, self.config.loss.label_smoothing)

    def evaluate(self, model: nn.Module, final: bool) -> Evaluation:
        """The same tokens are hidden every time, whatever the run's seed."""
        if not (count := len(windows := self._validation.sequences)):
            return Evaluation({}, 0)
        size, sums = min(self.config.eval.batch_size, count), np.zeros(3)
        for start in scoring(range(0, count, size)):
            indices, shape = range(start, count)[:size], (size, self._context)
            sums += self._infer(model, masked_batch(windows, indices, shape, self._tokenizer, [0]))
        loss, accuracy = (sums[:2] / max(sums[2], 1)).tolist()
        return Evaluation({"val_loss": loss, "accuracy": accuracy}, count)

    def predict(self, model: nn.Module, query: Query) -> list[Prediction]:
        return [self._fill_in(model, text) for text in query.inputs]

    def _fill_in(self, model: nn.Module, text: str) -> Prediction:
        tokenizer = self._tokenizer
        marks = tokenizer.opening, tokenizer.separator
        text = text.replace("[MASK]", tokenizer.spelling(tokenizer.mask))  # RoBERTa's is <mask>.
        row, is_cut = marked_row([tokenizer.encode(text, start=False)], *marks, self._context)
        if is_cut or len(hidden := np.flatnonzero(row.tokens == tokenizer.mask)) != 1:
            return ZooError(
                f"this model fills in one [MASK], within {self._context:,} tokens, as in "
                "'Paris is the [MASK] of France.' To classify texts, fine-tune it: "
                "`zoo train classify --from MODEL --data labelled.csv`."
            )
        arrays = pad_rows([row], 1, self._context) | {"chosen": hidden[None].astype(np.int32)}
        scores = self._infer(model, arrays)[0, 0, : tokenizer.vocabulary]
        best = np.argsort(-scores, kind="stable")[:CANDIDATES].tolist()
        odds: dict[str, float] = {}
        for token in best:  # A word may have one token with a space before it, and one without.
            word = tokenizer.decode([token]).strip() or tokenizer.spelling(token)
            odds[word] = odds.get(word, 0.0) + math.exp(scores[token])
        return odds

    def _outputs(self, model: nn.Module, batch: Batch) -> Tensor:
        """With targets: their summed loss, how many are guessed, and how many there are."""
        logits = run_encoder(model, batch)
        if "targets" not in batch:
            return F.log_softmax(logits, dim=2)
        total, count = masked_loss(logits, batch)
        right = (logits.argmax(2) == batch["targets"]).sum()
        return engine.stack([total, right.float(), count.float()])

    def fit_architecture(self, architecture: EncoderSettings) -> EncoderSettings:
        return architecture.with_head("tokens")

    def _corpus(self, files: list[DataFile]) -> Corpus:
        corpus = load_corpus(files, self._tokenizer, special=False)
        if corpus.chats:
            raise ZooError(f"{files[0]} holds chats. Give plain text, or rows with a text field.")
        return corpus

    @cached_property
    def _split(self) -> tuple[Split, Split]:
        data, length = self.config.data, self._context - MARKS_AND_OVERLAP
        found, limits = replace(self._found, validation=[]), (data.train_limit, data.test_limit)
        return load_splits(found, self._corpus, length, False, self._held_share, limits)

    @cached_property
    def _validation(self) -> Split:
        if not (files := self._validation_files):
            return self._split[1]
        length = self._context - MARKS_AND_OVERLAP
        return whole(self._corpus(files), length, False, self.config.data.test_limit)


def masked_loss(logits: Tensor, batch: Batch, smoothing: float = 0.0) -> tuple[Tensor, Tensor]:
    """Summed over the hidden tokens, and their number."""
    targets = batch["targets"].flatten().long()
    total = F.cross_entropy(
        logits.flatten(0, 1),
        targets,
        ignore_index=IGNORED,
        reduction="sum",
        label_smoothing=smoothing,
    )
    return total, (targets != IGNORED).sum()
