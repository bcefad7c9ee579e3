"""Telling the tag of each word, such as the kind of name that it is part of."""

import logging
import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

import engine.nn.functional as F
from engine import Tensor, nn
from zoo.base.errors import ZooError
from zoo.data.sources import DataFile
from zoo.data.spool import Spool
from zoo.data.text.padding import Row, pad_rows
from zoo.data.text.sequences import IGNORED
from zoo.data.text.tagged import TaggedTexts, read_tagged
from zoo.data.text.words import word_places
from zoo.tasks.class_weights import balanced
from zoo.tasks.encoder import run_encoder
from zoo.tasks.labelled import TOKENIZED_AT_ONCE, LabelledTask, spooled_rows
from zoo.tasks.losses import weighted_sum
from zoo.tasks.predictions import Stretch, Tags
from zoo.tasks.scores import Tally, are_entities, entities
from zoo.tasks.task import Batch, Evaluation, Query
from zoo.tasks.text_classification import ClassRecipe
from zoo.tokenizer.pairs import Spans

Numbers = NDArray[Any]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Windows:
    """A sentence beyond the context is cut between words, and each part is a row."""

    rows: Sequence[Row]
    targets: Sequence[Numbers]  # A word's tag is on its first token. The others are IGNORED.
    sentences: list[int]  # Which each is of.


class Tagging(LabelledTask[TaggedTexts]):
    Recipe = ClassRecipe
    config: ClassRecipe
    head = "tags"

    def batch(self, epoch: int, index: int) -> Batch:
        windows, weights = self._training_windows, self._class_weights
        chosen = self._choose(windows.rows, epoch, index)
        arrays = pad_rows([windows.rows[n] for n in chosen], len(chosen), self._context)
        labels = np.full(arrays["tokens"].shape, IGNORED, np.int64)
        for row, number in zip(labels, chosen, strict=True):
            targets = windows.targets[number]
            row[: len(targets)] = targets
        shares = np.float32(1) if weights is None else weights[labels.clip(min=0)]
        return self.placement.batch(arrays | {"labels": labels, "weights": (labels >= 0) * shares})

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor | int]:
        losses = F.cross_entropy(
            run_encoder(model, batch).flatten(0, 1),
            batch["labels"].flatten(),
            ignore_index=IGNORED,
            label_smoothing=self.config.loss.label_smoothing,
            reduction="none",
        )
        return weighted_sum(losses, batch["weights"].flatten())

    def evaluate(self, model: nn.Module, final: bool) -> Evaluation:
        """Where the tags mark entities, the scores are of whole entities, as CoNLL's are."""
        if not len(self._validation):
            return Evaluation({}, 0)
        windows, loss = self._validation_windows, 0.0
        found: dict[int, Numbers] = {}  # Of each window: its words' tags, and the guesses.
        for number, outputs in self._infer_rows(model, windows.rows):
            places = np.flatnonzero((targets := windows.targets[number]) != IGNORED)
            found[number] = np.stack([targets[places], outputs[places].argmax(1)])
            loss -= float(outputs[places, targets[places]].sum(dtype=np.float64))
        parts = groupby(range(len(found)), windows.sentences.__getitem__)
        sentences = [np.hstack([found[number] for number in numbers]) for _, numbers in parts]
        labels, guesses = np.hstack(sentences)
        if are_entities(self._classes):
            tally = self._entity_tally(sentences)
            scores = tally.micro
        else:
            tally = Tally.of(self._classes, labels, guesses)
            scores = {"f1": tally.macro_f1}
        metrics = {"val_loss": loss / len(labels), "accuracy": float(np.mean(labels == guesses))}
        return Evaluation(metrics | scores, len(sentences), details={"per_class": tally.per_class})

    def predict(self, model: nn.Module, query: Query) -> list[Tags]:
        """A word has the tag of its first token, as in training."""
        if query.seconds:
            raise ZooError("words are tagged in single texts, and these are pairs.")
        tokenizer, rows, texts_places = self._tokenizer, [], []
        owners: list[tuple[int, Numbers]] = []  # Of each row: its text, and its words' places.
        for number, (tokens, spans) in enumerate(tokenizer.encode_with_spans(query.inputs)):
            words = query.words[number] if query.words else ()
            firsts, places = word_places(query.inputs[number], words, spans)
            texts_places.append(places)
            for part in _parts(firsts, len(tokens), self._context - 2):
                marked = [tokenizer.opening, *tokens[part], tokenizer.separator]
                rows.append(Row(np.array(marked, np.int32)))
                inside = firsts[(firsts >= part.start) & (firsts < part.stop)]
                owners.append((number, inside - part.start + 1))
        found = {n: x[owners[n][1]] for n, x in (self._infer_rows(model, rows) if rows else ())}
        guesses: list[list[tuple[int, float]]] = [[] for _ in query.inputs]
        for row, (number, _) in enumerate(owners):
            guesses[number] += [(int(x.argmax()), math.exp(x.max())) for x in found[row]]
        return list(map(self._tags, query.inputs, texts_places, guesses))

    def _tags(self, text: str, places: Spans, guesses: Sequence[tuple[int, float]]) -> Tags:
        words = [
            Stretch(text[start:end], self._classes[tag], probability, start, end)
            for (start, end), (tag, probability) in zip(places, guesses, strict=True)
        ]
        if not (words and are_entities(self._classes)):
            return Tags(words, [] if are_entities(self._classes) else None)
        found = []
        for kind, first, after in sorted(entities([x.label for x in words]), key=itemgetter(1)):
            start, end = words[first].start, words[after - 1].end
            mean = statistics.fmean(each.probability for each in words[first:after])
            found.append(Stretch(text[start:end], kind, mean, start, end))
        return Tags(words, found)

    def _entity_tally(self, sentences: Sequence[Numbers]) -> Tally:
        counts = Counter[str](), Counter[str](), Counter[str]()
        for sentence in sentences:
            given, guessed = (entities([self._classes[n] for n in side]) for side in sentence)
            for count, found in zip(counts, (given & guessed, guessed, given), strict=True):
                count.update(kind for kind, _, _ in found)
        kinds = sorted({name[2:] for name in self._classes if name != "O"})
        return Tally(kinds, *([count[kind] for kind in kinds] for count in counts))

    def _read(self, files: Sequence[DataFile], classes: Sequence[str]) -> TaggedTexts:
        data = self.config.data
        if data.pair_column:
            raise ZooError("words are tagged in single texts. Leave data.pair_column out.")
        return read_tagged(files, data.text_column, data.label_column, classes, data.label_case)

    def _outputs(self, model: nn.Module, batch: Batch) -> Tensor:
        return F.log_softmax(run_encoder(model, batch), dim=2)

    def _windows(self, examples: TaggedTexts) -> _Windows:
        """The words are tokenized with spaces between them, as a text to predict for will be."""
        tokenizer, lost = self._tokenizer, 0
        rows, targets, sentences = spooled_rows(), Spool.of_numbers(), list[int]()
        for start in range(0, len(examples), TOKENIZED_AT_ONCE):
            group = examples.words[start : start + TOKENIZED_AT_ONCE]
            encoded = tokenizer.encode_with_spans([" ".join(words) for words in group])
            for number, (tokens, spans) in enumerate(encoded, start):
                words = group[number - start]
                own = _first_tokens_tags(words, examples.tags(number), spans)
                firsts = np.flatnonzero(own != IGNORED)
                lost += len(words) - len(firsts)
                for part in _parts(firsts, len(own), self._context - 2):
                    marked = [tokenizer.opening, *tokens[part], tokenizer.separator]
                    rows.extend([Row(np.array(marked, np.int32))])
                    targets.extend([[IGNORED, *own[part], IGNORED]])
                    sentences.append(number)
        if lost:
            log.warning(f"Words left out, of which the tokenizer makes no token: {lost:,}.")
        if not rows:
            raise ZooError(f"no word of {self._data_path()} gives a token. Check its words.")
        return _Windows(rows, targets, sentences)

    @cached_property
    def _class_weights(self) -> NDArray[np.float32] | None:
        examples, counts = self._training, np.zeros(len(self._classes), np.int64)
        for index in range(len(examples) * (self.config.loss.class_weights == "balanced")):
            counts += np.bincount(examples.tags(index), minlength=len(counts))
        return self.config.loss.weights(self._classes, balanced(counts))

    @cached_property
    def _training_windows(self) -> _Windows:
        return self._windows(self._training)

    @cached_property
    def _validation_windows(self) -> _Windows:
        return self._windows(self._validation)

    @cached_property
    def _training_rows(self) -> Sequence[Row]:
        return self._training_windows.rows


def _first_tokens_tags(words: Sequence[str], tags: Numbers, spans: Spans) -> Numbers:
    """A token that begins with the space before a word is that word's."""
    ends = np.cumsum([len(word) + 1 for word in words]) - 1
    owners = np.searchsorted(ends, [start for start, _ in spans], side="right")
    owners = owners.clip(max=len(words) - 1)
    return np.where(np.diff(owners, prepend=-1) > 0, tags[owners], IGNORED)


def _parts(firsts: Numbers, length: int, room: int) -> Iterator[slice]:
    """As many whole words as fit. One that fills a part alone loses its end."""
    bounds, word = np.append(firsts, length), 0
    while word < len(firsts):
        after = max(int(np.searchsorted(bounds, bounds[word] + room, side="right")) - 1, word + 1)
        yield slice(bounds[word], min(bounds[after], bounds[word] + room))
        word = after
