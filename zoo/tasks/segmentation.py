"""Labelling each voxel of a scan: trained on patches, and applied through a sliding window."""

import hashlib
import logging
import os
import re
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

import engine
import engine.nn.functional as F
from engine import Tensor, nn
from zoo.base.errors import ZooError
from zoo.config.schema import Config
from zoo.config.sections import EvalConfig, OwnData, WorkerCount
from zoo.config.values import Range
from zoo.data.layout import describe_splits
from zoo.data.order import epoch_order, filled, sample, stratified
from zoo.data.volumes.cases import Case, prepare_cases, scan_file, split_cases
from zoo.data.volumes.patches import cut, random_patch, region, window_corners
from zoo.data.volumes.scans import Preparation, read_scan, write_labels
from zoo.data.workers import shared_workers
from zoo.report.slices import CASES_SHOWN, slice_figure, slice_section
from zoo.tasks.hub_task import HubTask
from zoo.tasks.task import Batch, DatasetInfo, Evaluation, Prediction, Query, scoring

SMOOTHING = 1e-6  # So that a class which is rightly found nowhere has a Dice score of 1.
WINDOW_DEVIATION = 1 / 8  # of a patch's length. A window counts for less towards its edges.

log = logging.getLogger(__name__)


def dice_and_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """MLPerf's loss of each patch: the mean of the two. Dice leaves out the background."""
    scores = F.log_softmax(logits.float(), dim=1).flatten(2)
    classes = engine.arange(scores.shape[1], device=logits.device)[:, None]
    truth, chances = (labels.flatten(1)[:, None] == classes).float(), scores.exp()
    dice = (2 * (chances * truth).sum(2) + SMOOTHING) / ((chances + truth).sum(2) + SMOOTHING)
    return (1 - dice[:, 1:].mean(1) - (scores * truth).sum(2).sum(1) / scores.shape[2]) / 2


@dataclass(frozen=True)
class VolumeData(OwnData):
    #: Mirror pictures at random.
    flip: bool = False
    #: Processes that prepare the data. 0 is one for each core, up to 16.
    workers: WorkerCount = 0

    WANTED = "a folder of cases in KiTS19's layout"
    RESUMABLE = ("workers",)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.refuse_all_but_folders("volumes")


@dataclass(frozen=True)
class WindowEval(EvalConfig):
    #: The least share of a window that the next one covers.
    overlap: Annotated[float, Range(0, 0.9)] = 0.5

    RESUMABLE = ("overlap",)


@dataclass(frozen=True)
class VolumeRecipe(Config):
    data: VolumeData
    eval: WindowEval


class Segmentation(HubTask):
    Recipe = VolumeRecipe
    config: VolumeRecipe
    kinds = ("volume",)

    def dataset_info(self, download: bool) -> DatasetInfo:
        """A dry run only counts the cases, since preparing them takes long."""
        train, validation = self._training_folders, self._validation_folders
        counts = (
            len(train),
            len(validation),
            filled(len(train), self.config.train.examples_per_step),
        )
        details = {
            "labels": "each case's segmentation",
            "classes": self._preparation.classes,
            "splits": describe_splits(train, validation, 0),
        }
        if not download:
            return DatasetInfo(self.config.data.source, *counts, details=details)
        digest, held = (
            hashlib.sha256("".join(case.digest for case in cases).encode()).hexdigest()
            for cases in (self._training, self._validation)
        )
        return DatasetInfo(
            self.config.data.source, *counts, digest, details, validation_digest=held
        )

    def batch(self, epoch: int, index: int) -> Batch:
        """An epoch takes one patch from each case."""
        train, cases, patch = self.config.train, self._training, self._builder.architecture.patch
        order = epoch_order(len(cases), train.examples_per_step, train.seed, epoch)
        chosen, air = order.reshape(-1, train.batch_size)[index], self._preparation.air
        own, flip = self.placement.own_rows(train.batch_size), self.config.data.flip
        images, labels = (np.empty((len(own), *patch), kind) for kind in (np.float32, np.uint8))
        for n, row in enumerate(own):
            random = np.random.default_rng([train.seed, epoch, index, 1 + row])
            images[n], labels[n] = random_patch(cases[chosen[row]], patch, air, random, flip)
        arrays = {"images": images[:, None], "labels": labels}
        return self.placement.batch(arrays, train.batch_size)

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, int]:
        losses = dice_and_cross_entropy(model(batch["images"]), batch["labels"])
        return losses.sum(), len(losses)

    def evaluate(self, model: nn.Module, final: bool) -> Evaluation:
        if not (cases := self._validation):
            return Evaluation({}, 0)
        losses, scores, figures = [], [], list[str]()
        for case in scoring(cases):
            image, labels = case.array("image"), case.array("labels")
            chances = self._slide(model, image)
            guesses, classes = chances.argmax(0), range(1, len(chances))
            scores.append([_dice(guesses == n, labels == n) for n in classes])
            own = np.take_along_axis(chances, labels[None], 0).clip(min=1e-30)
            soft = np.mean([_dice(chances[n], labels == n) for n in classes])
            losses.append((1 - soft - np.log(own).mean(dtype=np.float64)) / 2)
            if final and len(figures) < CASES_SHOWN:
                figures.append(slice_figure(case.name, image, labels, guesses, scores[-1]))
        each = {f"dice_{n}": score for n, score in enumerate(np.mean(scores, 0).tolist(), 1)}
        metrics = {"val_loss": float(np.mean(losses)), "dice": float(np.mean(scores)), **each}
        return Evaluation(metrics, len(cases), {"Cases": slice_section(figures)} if final else {})

    def predict(self, model: nn.Module, query: Query) -> list[Prediction]:
        """Writes each scan's labels, and returns the share of its voxels in each class."""
        scans = [scan_file(Path(name)) or Path(name) for name in query.inputs]
        targets = [Path(query.out or "", f"{_case_name(scan)}.labels.nii.gz") for scan in scans]
        for target in targets:
            if os.path.lexists(target) or targets.count(target) > 1:
                raise ZooError(f"{target} would be overwritten. Choose another --out.")
        return [self._label(model, *each) for each in zip(scans, targets, strict=True)]

    def _label(self, model: nn.Module, scan: Path, target: Path) -> Prediction:
        try:
            image, source = read_scan(scan, self._preparation)
        except ZooError as error:
            return error
        labels = self._slide(model, image).argmax(0).astype(np.uint8)
        write_labels(labels, source, target)
        log.info("Wrote %s.", target)
        counts = np.bincount(labels.ravel(), minlength=self._preparation.classes)
        return {f"class {n}": count / labels.size for n, count in enumerate(counts.tolist())}

    def _slide(self, model: nn.Module, image: NDArray[np.float32]) -> NDArray[np.float32]:
        """The probabilities [class, ...]: of all windows over a voxel, a weighted mean."""
        patch, how = self._builder.architecture.patch, self._preparation
        corners = window_corners(image.shape, patch, self.config.eval.overlap)
        sums = np.zeros((how.classes, *np.maximum(image.shape, patch)), np.float32)
        size = self.config.eval.batch_size
        for start in range(0, len(corners), size):
            group = corners[start : start + size]
            windows = [cut(image, corner, patch, how.air) for corner in group]
            outputs = self._infer(model, {"images": np.resize(windows, (size, 1, *patch))})
            for corner, weighted in zip(group, outputs, strict=False):
                sums[:, *region(corner, patch)] += weighted
        sums /= sums.sum(0)
        return sums[:, *region((0, 0, 0), image.shape)]

    def _outputs(self, model: nn.Module, batch: Batch) -> Tensor:
        logits = model(batch["images"]).float()
        distances = (
            (engine.arange(size, device=logits.device) - (size - 1) / 2) / (size * WINDOW_DEVIATION)
            for size in logits.shape[2:]
        )
        depth, height, width = ((-each * each / 2).exp() for each in distances)
        return F.softmax(logits, dim=1) * (depth[:, None, None] * height[:, None] * width)

    @cached_property
    def _preparation(self) -> Preparation:
        shape = self._builder.architecture
        return Preparation(*(getattr(shape, field.name) for field in fields(Preparation)))

    @cached_property
    def _split(self) -> tuple[list[Path], list[Path]]:
        data = self.config.data
        self._data_path()  # It refuses a run with none.
        cases, held_out = split_cases(data.paths, data.rules)
        if held_out or data.validation_path:
            return cases, held_out
        kept, held = stratified(np.zeros(len(cases)), data.validation_share)
        log.info(f"Holding out {len(held):,} of {len(cases):,} cases, picked alike in every run.")
        return [cases[n] for n in kept], [cases[n] for n in held]

    @cached_property
    def _training_folders(self) -> list[Path]:
        folders = self._split[0]
        return [folders[n] for n in sample(len(folders), self.config.data.train_limit)]

    @cached_property
    def _validation_folders(self) -> list[Path]:
        data = self.config.data
        found = (split_cases([path], data.rules) for path in data.validation_paths)
        given = [case for whole, held_out in found for case in held_out or whole]
        folders = given or self._split[1]
        return [folders[n] for n in sample(len(folders), data.test_limit)]

    @cached_property
    def _training(self) -> list[Case]:
        return self._prepare(self._training_folders)

    @cached_property
    def _validation(self) -> list[Case]:
        return self._prepare(self._validation_folders)

    def _prepare(self, folders: list[Path]) -> list[Case]:
        workers = shared_workers(self.config.data.workers, self.placement.core_sharers)
        return prepare_cases(folders, self._preparation, workers)


def _dice(found: NDArray[Any], truth: NDArray[np.bool_]) -> float:
    shared, total = found[truth].sum(dtype=np.float64), found.sum(dtype=np.float64) + truth.sum()
    return float((2 * shared + SMOOTHING) / (total + SMOOTHING))


def _case_name(scan: Path) -> str:
    stem = re.sub(r"\.nii(\.gz)?$", "", scan.name, flags=re.IGNORECASE)
    return scan.absolute().parent.name if stem == "imaging" else stem
