"""Finding a question's answer in a passage."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

import engine
import engine.nn.functional as F
from engine import Tensor, nn
from zoo.base.errors import ZooError
from zoo.config.schema import Config
from zoo.data.former import FORMER
from zoo.data.order import filled, sample, stratified
from zoo.data.spool import Spool
from zoo.data.text.fields import Ledger
from zoo.data.text.padding import Row, pad_rows
from zoo.data.text.questions import Question, digest, read_questions
from zoo.data.text.spans import Window, best_spans, make_windows, score_answer
from zoo.models.encoders.interface import EncoderSettings
from zoo.report.samples import sample_section
from zoo.tasks.encoder import EncoderRecipe, EncoderTask, TableData, run_encoder
from zoo.tasks.task import Batch, DatasetInfo, Evaluation, Query

CANDIDATES = 20  # of a question's answers are weighed against one another.
ANSWERS_SHOWN = 8
NO_ANSWER = "(no answer)"
_NEVER = -1e4  # The logit of padding.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class QuestionData(TableData):
    #: Whether the model may say `(no answer)`.
    unanswerable: bool = False

    WANTED = "questions in SQuAD's format"
    CONTEXT = 384


@dataclass(frozen=True)
class QuestionRecipe(EncoderRecipe):
    data: QuestionData


class QuestionAnswering(EncoderTask):
    Recipe = QuestionRecipe
    config: QuestionRecipe

    @classmethod
    def settle(cls, config: QuestionRecipe) -> Config:
        """Using the model depends on whether it has learnt to find no answer."""
        data, has_some = config.data, False
        if data.unanswerable and data.paths:
            files = data.find(quiet=True).train
            has_some = not all(each.answers for each in read_questions(files))
        return replace(config, data=replace(data, unanswerable=has_some))

    def dataset_info(self, download: bool) -> DatasetInfo:
        questions, windows = self._training, len(self._training_windows)
        details = {
            "text": "each question, and its context",
            "labels": "the answers",
            "splits": self._splits_in_words,
            "context": self._context,
            "train_sequences": windows,
        }
        size = filled(windows, self.config.train.examples_per_step)
        counts = len(questions), len(self._validation), size
        return DatasetInfo(self.config.data.source, *counts, digest(questions), details)

    def batch(self, epoch: int, index: int) -> Batch:
        chosen = [self._training_windows[n] for n in self._choose(self._rows, epoch, index)]
        arrays = pad_rows([window.row for window in chosen], len(chosen), self._context)
        arrays["answers"] = np.array([window.answer for window in chosen], np.int64)
        return self.placement.batch(arrays)

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, int]:
        """The mean of the losses of an answer's start and of its end."""
        logits = _logits(model, batch)
        return F.cross_entropy(logits, batch["answers"], reduction="sum") / 2, len(logits)

    def evaluate(self, model: nn.Module, final: bool) -> Evaluation:
        if not (questions := self._validation):
            return Evaluation({}, 0)
        may_lack = self.config.data.unanswerable or not all(each.answers for each in questions)
        rankings, loss = self._answer(model, questions, may_lack)
        guesses = [next(iter(ranking)) for ranking in rankings]
        pairs = list(zip(guesses, questions, strict=True))
        scores = [score_answer(guess, each.answers or [""]) for guess, each in pairs]
        exact, f1 = np.mean(scores, axis=0)
        shown = [
            (f"{each.text}\n", f"{guess or NO_ANSWER}\n(given: {(*each.answers, 'none')[0]})")
            for guess, each in pairs[:: -(-len(pairs) // ANSWERS_SHOWN)]
        ]
        metrics = {"val_loss": loss, "exact_match": float(exact), "f1": float(f1)}
        return Evaluation(metrics, len(questions), {"Answers": sample_section(shown)})

    def predict(self, model: nn.Module, query: Query) -> list[dict[str, float]]:
        if not query.seconds:
            raise ZooError("this model answers questions about a text. Give that with --passage.")
        questions = list(map(Question, query.inputs, query.seconds))
        rankings = self._answer(model, questions, self.config.data.unanswerable)[0]
        return [{text or NO_ANSWER: odds for text, odds in each.items()} for each in rankings]

    def _answer(
        self, model: nn.Module, questions: Sequence[Question], may_lack: bool
    ) -> tuple[list[dict[str, float]], float]:
        """Each question's answers with their probabilities, the best first, and the mean loss.

        If a passage `may_lack` the answer, the empty one scores as [CLS] does in the window where
        that is least likely (Devlin et al., 2019).
        """
        windows, loss = self._windows(questions), 0.0
        found: list[list[tuple[float, int, int]]] = [[] for _ in questions]
        lacking = np.full(len(questions), np.inf)
        for number, outputs in self._infer_rows(model, [window.row for window in windows]):
            window = windows[number]
            found[window.question] += best_spans(window, outputs[:, :2], CANDIDATES)
            lacking[window.question] = min(lacking[window.question], outputs[0, :2].sum())
            loss -= float(outputs[window.answer, (2, 3)].mean())
        rankings = []
        for question, spans, none in zip(questions, found, lacking.tolist(), strict=True):
            best = sorted([*spans, (none, 0, 0)] if may_lack else spans, reverse=True)[:CANDIDATES]
            odds: dict[str, float] = {}
            for score, start, end in best:  # Windows overlap, so an answer may be found twice.
                odds.setdefault(question.passage[start:end], np.exp(score - best[0][0]))
            rankings.append({text: float(each / sum(odds.values())) for text, each in odds.items()})
        return rankings, loss / len(windows)

    def _windows(self, questions: Sequence[Question]) -> Sequence[Window]:
        return make_windows(questions, self._tokenizer, self._context, self.config.data.rules)

    def _outputs(self, model: nn.Module, batch: Batch) -> Tensor:
        """[row, time, 4]. Logits compare across windows, and log probabilities give the loss."""
        logits = _logits(model, batch)
        return engine.cat([logits, F.log_softmax(logits, dim=1)], dim=2)

    def fit_architecture(self, architecture: EncoderSettings) -> EncoderSettings:
        if architecture.segments < 2:
            raise ZooError("this model takes single texts, and no question with a passage.")
        return architecture.with_head("spans")

    def _answered(self, questions: Spool[Question]) -> Spool[Question]:
        """Those that a model can get right. Only some learn to say that there is no answer."""
        may_lack = self.config.data.unanswerable
        kept = questions.take(np.flatnonzero([may_lack or bool(x.answers) for x in questions]))
        if len(kept) < len(questions):
            log.warning(f"Questions left out, with no answer: {len(questions) - len(kept):,}.")
        return kept

    @cached_property
    def _split(self) -> tuple[Spool[Question], Spool[Question]]:
        """Whole passages are held out, so that none has been seen in training."""
        questions = read_questions(self._files[0], ledger := Ledger({}))
        if ledger.unknown:
            log.info(f"Fields that are not used: {ledger.unknown}.")
        questions, numbers = self._answered(questions), dict[bytes, int]()
        digests = (hashlib.sha256(question.passage.encode()).digest() for question in questions)
        passages = np.fromiter((numbers.setdefault(x, len(numbers)) for x in digests), np.intp)
        if len(held := stratified(np.zeros(len(numbers)), self._held_share)[1]):
            log.info(f"Holding out the questions on {len(held):,} of {len(numbers):,} passages.")
        is_held = np.isin(passages, held)
        return questions.take(np.flatnonzero(~is_held)), questions.take(np.flatnonzero(is_held))

    @cached_property
    def _training(self) -> Sequence[Question]:
        questions = self._split[0]
        mixed = self._found.mixed([question.source for question in questions])
        return questions.take(mixed[sample(len(mixed), self.config.data.train_limit)])

    @cached_property
    def _validation(self) -> Sequence[Question]:
        questions = read_questions(files) if (files := self._validation_files) else self._split[1]
        if self.config.data.rules == FORMER:
            questions = self._answered(questions)
        return questions.take(sample(len(questions), self.config.data.test_limit))

    @cached_property
    def _training_windows(self) -> Sequence[Window]:
        return self._windows(self._training)

    @cached_property
    def _rows(self) -> Sequence[Row]:
        (rows := Spool.of_objects()).extend(window.row for window in self._training_windows)
        return rows


def _logits(model: nn.Module, batch: Batch) -> Tensor:
    """Padding takes no probability, so a row's loss does not depend on its batch."""
    return run_encoder(model, batch).masked_fill(batch["mask"][:, :, None] == 0, _NEVER)
