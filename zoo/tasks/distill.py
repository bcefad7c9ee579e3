"""Distillation (Hinton et al., 2015): a student learns a teacher's distribution of each token."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any

import engine
from engine import Tensor, nn
from zoo import hub
from zoo.base.errors import ZooError
from zoo.config.sections import Fraction
from zoo.config.values import Range
from zoo.data.text.sequences import IGNORED
from zoo.models.decoders.interface import Hidden, LanguageSettings
from zoo.tasks.language import LanguageModelling
from zoo.tasks.perplexity import read_batch
from zoo.tasks.task import Batch, DatasetInfo, Evaluation, NamedModel, scoring


class Distillation(LanguageModelling):
    @dataclass(frozen=True)
    class Settings:
        #: The model to learn from.
        teacher: str = ""
        #: Divides both models' logits. As in trl, it does not scale the loss.
        temperature: Annotated[float, Range(0.01, 100)] = 1.0
        #: 0 is forward KL and 1 reverse KL. Between is trl's generalized Jensen-Shannon.
        beta: Fraction = 0.0

    @classmethod
    def settle(cls, config: Any) -> Any:
        if config.loss.label_smoothing:
            raise ZooError("distill has no labels to smooth. Raise task.temperature instead.")
        return super().settle(config)

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        counted, segments = batch["targets"] != IGNORED, batch.get("segments")
        with engine.no_grad():
            teacher = self._logps(self.frozen["teacher"], batch)[0]
        student, hidden = self._logps(model, batch)
        total = (divergence(student, teacher, self.settings.beta) * counted.flatten()).sum()
        penalty = model.penalty(hidden, counted if segments is None else segments > 0)
        if penalty is None or not model.training:
            return total, counted.sum()
        self.log(router_loss=penalty)
        return total + penalty * counted.sum(), counted.sum()

    def evaluate(self, model: nn.Module, final: bool) -> Evaluation:
        """`val_loss` is the divergence. The perplexity is that of the text itself."""
        scores, sequences = super().evaluate(model, final), self.validation.sequences
        if not scores.examples:
            return scores
        size, total, count = min(self.config.eval.batch_size, len(sequences)), 0.0, 0.0
        for start in scoring(range(0, len(sequences), size)):
            indices = range(start, len(sequences))[:size]
            batch = read_batch(sequences, indices, (size, self._context), self.placement)
            loss = self._scoring_loss(model, batch)
            total, count = total + loss.total.item(), count + float(loss.items)
        return replace(scores, metrics=scores.metrics | {"val_loss": total / (count or 1)})

    def frozen_models(self) -> dict[str, NamedModel]:
        dtype = "bf16" if self.config.train.dtype in ("bf16", "fp8") else "fp32"
        self._check_teacher()
        return {"teacher": NamedModel(self.settings.teacher, dtype)}

    def dataset_info(self, download: bool) -> DatasetInfo:
        self._check_teacher()  # Before the data is read.
        return super().dataset_info(download)

    def _logps(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Hidden]:
        segments = batch.get("segments")
        hidden = model.hidden(batch["tokens"], batch.get("positions"), documents=segments)
        logits = model.logits(hidden.features).flatten(0, 1)
        # Models with one tokenizer may pad their heads differently.
        shared = min(
            self.frozen["teacher"].config.vocabulary, self._builder.architecture.vocabulary
        )
        logits = logits[:, :shared]
        return (logits.float() / self.settings.temperature).log_softmax(1), hidden

    def _check_teacher(self) -> None:
        if not (name := self.settings.teacher):
            raise ZooError("pass --teacher with the model to learn from.")
        teacher = hub.read_config(folder := hub.resolve(name, weights=False))
        if not isinstance(teacher, LanguageSettings):
            raise ZooError(f"the teacher {name} is not a language model. Choose one that is.")
        own, other = (
            [each.spelling(token) for token in range(each.vocabulary)]
            for each in (self.tokenizer, hub.read_tokenizer(folder))
        )
        if own != other:
            raise ZooError(
                f"the teacher {name} has another vocabulary ({len(other):,} tokens) than the "
                f"student ({len(own):,}), so their distributions do not compare. Choose models "
                "with one tokenizer, or train with `sft` on text that the teacher has written."
            )
        if teacher.context < self._context:
            raise ZooError(f"the teacher reads only {teacher.context:,} tokens. Lower --context.")


def divergence(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """Of each row of log-probabilities. 0 gives KL(teacher, student) and 1 the reverse. Between
    them lies the generalized Jensen-Shannon divergence (Agarwal et al., 2024)."""
    if beta in (0, 1):
        return _kl(student, teacher) if beta else _kl(teacher, student)
    mixture = engine.logaddexp(student + math.log1p(-beta), teacher + math.log(beta))
    return beta * _kl(teacher, mixture) + (1 - beta) * _kl(student, mixture)


def _kl(first: Tensor, second: Tensor) -> Tensor:
    return (first.exp() * (first - second)).sum(1)
