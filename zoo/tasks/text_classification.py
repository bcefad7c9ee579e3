"""Telling a text's class, its several classes, or its score, from a table of texts and labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

import engine
import engine.nn.functional as F
from engine import Tensor, nn
from zoo.base.errors import ZooError
from zoo.data.sources import DataFile
from zoo.data.text.labelled import LabelledTexts, read_labelled, read_multilabel, read_scored
from zoo.models.encoders.interface import HEADS
from zoo.models.labels import told_apart
from zoo.report.classifier import quotation
from zoo.report.guesses import Guesses
from zoo.tasks.class_weights import ClassLoss, WeightedLoss, balanced
from zoo.tasks.encoder import run_encoder
from zoo.tasks.labelled import LabelRecipe, SeveralLabelsData, WholeTextTask
from zoo.tasks.losses import weighted_sum
from zoo.tasks.predictions import Labels, Scores
from zoo.tasks.scores import Tally, classifier_evaluation, regression_scores
from zoo.tasks.task import Batch, Evaluation, Query


@dataclass(frozen=True)
class ClassRecipe(LabelRecipe):
    loss: ClassLoss


class TextClassification(WholeTextTask):
    Recipe = ClassRecipe
    config: ClassRecipe
    head = "classes"

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor | int]:
        logits, smoothing = run_encoder(model, batch), self.config.loss.label_smoothing
        losses = F.cross_entropy(
            logits, batch["labels"], label_smoothing=smoothing, reduction="none"
        )
        return weighted_sum(losses, batch.get("weights"))

    def evaluate(self, model: nn.Module, final: bool) -> Evaluation:
        if not len(examples := self._validation):
            return Evaluation({}, 0)
        guesses = Guesses.of(examples.labels, [self._scores(model, self._validation_rows)])
        return classifier_evaluation(guesses, self._classes, lambda n: quotation(examples.shown(n)))

    def predict(self, model: nn.Module, query: Query) -> list[dict[str, float]]:
        rows = np.exp(self._scores(model, self._encode(query.inputs, query.seconds))).tolist()
        return [dict(zip(told_apart(self._classes), row, strict=True)) for row in rows]

    def _read(self, files: Sequence[DataFile], classes: Sequence[str]) -> LabelledTexts:
        data = self.config.data
        return read_labelled(files, data.named_columns, classes, data.label_case)

    def _targets(self, labels: NDArray[Any]) -> dict[str, NDArray[Any]]:
        weights = self._class_weights
        return {"labels": labels} | ({} if weights is None else {"weights": weights[labels]})

    def _outputs(self, model: nn.Module, batch: Batch) -> Tensor:
        return F.log_softmax(run_encoder(model, batch), dim=1)

    @cached_property
    def _class_weights(self) -> NDArray[np.float32] | None:
        counts = np.bincount(self._training.labels, minlength=len(self._classes))
        return self.config.loss.weights(self._classes, balanced(counts))


@dataclass(frozen=True)
class MultilabelRecipe(LabelRecipe):
    data: SeveralLabelsData
    loss: WeightedLoss


class MultilabelClassification(WholeTextTask):
    """Each class is told apart from the others: it is there if its probability is over a half."""

    Recipe = MultilabelRecipe
    config: MultilabelRecipe
    head = "multilabel"

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        logits, labels = run_encoder(model, batch), batch["labels"].float()
        losses = F.binary_cross_entropy_with_logits(logits, labels, reduction="none")
        return losses * batch["weights"] if "weights" in batch else losses

    def evaluate(self, model: nn.Module, final: bool) -> Evaluation:
        if not len(labels := self._validation.labels):
            return Evaluation({}, 0)
        present, absent = self._scores(model, self._validation_rows).transpose(1, 0, 2)
        guesses = present > absent
        tally = Tally(self._classes, (guesses & labels).sum(0), guesses.sum(0), labels.sum(0))
        metrics = {
            "val_loss": -float(np.mean(np.where(labels, present, absent), dtype=np.float64)),
            "accuracy": float((guesses == labels).all(1).mean()),
            "f1": tally.macro_f1,
            "micro_f1": tally.micro["f1"],
        }
        return Evaluation(metrics, len(labels), details={"per_class": tally.per_class})

    def predict(self, model: nn.Module, query: Query) -> list[Labels]:
        rows = np.exp(self._scores(model, self._encode(query.inputs, query.seconds))[:, 0]).tolist()
        return [Labels(dict(zip(told_apart(self._classes), row, strict=True))) for row in rows]

    def _read(self, files: Sequence[DataFile], classes: Sequence[str]) -> LabelledTexts:
        data = self.config.data
        return read_multilabel(
            files, data.named_columns, data.label_columns, classes, data.label_case
        )

    def _targets(self, labels: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """A class's weight is that of the rows which have it, as PyTorch's pos_weight."""
        if (weights := self._class_weights) is None:
            return {"labels": labels}
        return {"labels": labels, "weights": np.where(labels, weights, np.float32(1))}

    def _outputs(self, model: nn.Module, batch: Batch) -> Tensor:
        logits = run_encoder(model, batch)
        return F.logsigmoid(engine.stack([logits, -logits], dim=1))

    @cached_property
    def _class_weights(self) -> NDArray[np.float32] | None:
        present = self._training.labels.sum(0)
        odds = (len(self._training) - present).clip(min=1) / present.clip(min=1)
        return self.config.loss.weights(self._classes, odds)


@dataclass(frozen=True)
class RegressionRecipe(LabelRecipe):
    data: SeveralLabelsData


class Regression(WholeTextTask):
    Recipe = RegressionRecipe
    config: RegressionRecipe
    head = "scores"

    def initialize(self, model: nn.Module) -> None:
        """A new head starts at the labels' mean and scale, which small steps might never reach."""
        source = self._builder.source
        if self.config.finetune.model and (source.head, source.labels) == (
            self.head,
            self._classes,
        ):
            return
        layer, labels = model.get_submodule(HEADS[self.head].layer), self._training.labels
        mean, deviation = (
            engine.tensor(each, dtype=engine.float32, device="cpu")
            for each in (labels.mean(0, np.float64), labels.std(0, np.float64))
        )
        weight = layer.weight.detach().cpu() * deviation[:, None]
        with engine.no_grad():
            layer.weight.copy_(weight.realize())
            layer.bias.copy_(mean)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return F.mse_loss(run_encoder(model, batch), batch["labels"], reduction="none")

    def evaluate(self, model: nn.Module, final: bool) -> Evaluation:
        if not len(labels := self._validation.labels):
            return Evaluation({}, 0)
        scores = regression_scores(labels, self._scores(model, self._validation_rows))
        return Evaluation({"val_loss": scores["mse"], **scores}, len(labels))

    def predict(self, model: nn.Module, query: Query) -> list[Scores]:
        rows = self._scores(model, self._encode(query.inputs, query.seconds)).tolist()
        return [Scores(dict(zip(told_apart(self._classes), row, strict=True))) for row in rows]

    def _read(self, files: Sequence[DataFile], classes: Sequence[str]) -> LabelledTexts:
        data = self.config.data
        examples = read_scored(files, data.named_columns, data.label_columns)
        if classes and len(classes) != len(examples.classes):
            raise ZooError(
                f"the model gives {len(classes)} numbers for a text, and {files[0]} has "
                f"{len(examples.classes)}. Name their columns with --set data.label_columns=A,B."
            )
        return examples.numbered_as(classes or examples.classes)

    def _are_same(self, found: Sequence[str], known: Sequence[str]) -> bool:
        """A single output's name is only that of a column."""
        return len(found) == len(known) == 1 or super()._are_same(found, known)

    def _about_labels(self) -> dict[str, Any]:
        labels = self._training.labels
        return {"labels": f"numbers from {labels.min():g} to {labels.max():g}, for regression"}

    def _outputs(self, model: nn.Module, batch: Batch) -> Tensor:
        return run_encoder(model, batch)
