"""Image classification on folders of pictures, which are decoded as they are needed."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray

import engine
import engine.nn.functional as F
from engine import Tensor, nn
from zoo.base.errors import ZooError
from zoo.config.schema import Config
from zoo.config.sections import Amount, Fraction, OwnData, WhiteLevel, WorkerCount
from zoo.config.values import Range
from zoo.data.images import imagenet
from zoo.data.images.folders import ImageFiles
from zoo.data.images.loader import Framing, Pixels, TrainingImages, centre_crops, scoring_images
from zoo.data.images.pictures import fault_of
from zoo.data.images.sets import PictureSet
from zoo.data.order import filled, sample, stratified
from zoo.data.workers import Workers, shared_workers
from zoo.models.images.interface import ImageSettings, normalized
from zoo.models.labels import same_classes
from zoo.report.classifier import picture
from zoo.report.guesses import Guesses
from zoo.tasks.class_weights import ClassLoss, balanced, described
from zoo.tasks.hub_task import HubTask
from zoo.tasks.losses import weighted_sum
from zoo.tasks.scores import classifier_evaluation
from zoo.tasks.task import Batch, DatasetInfo, Evaluation, Prediction, Query, around_faults, scoring

THUMBNAIL = Framing(124)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PhotoData(OwnData):
    #: Mirror pictures at random.
    flip: bool = False
    #: The input's side in pixels. 0 is the model's own, or 224.
    image_size: Annotated[int, Range(0, 4096)] = 0
    #: The least share of a picture that a random crop covers.
    least_area: Fraction = 0.08
    #: The alpha of mixup. 0 is off.
    mixup: Amount = 0.0
    #: Whether a folder's top folders may be splits, or are always classes.
    top_folders: Literal["auto", "classes"] = "auto"
    #: The value of white in pictures of over 8 bits. 0 is the format's.
    white_level: WhiteLevel = 0.0
    #: Processes that prepare the data. 0 is one for each core, up to 16.
    workers: WorkerCount = 0

    RESUMABLE = ("white_level", "workers")


@dataclass(frozen=True)
class PhotoRecipe(Config):
    data: PhotoData
    loss: ClassLoss


class PhotoClassification(HubTask):
    Recipe = PhotoRecipe
    config: PhotoRecipe
    kinds = ("image",)

    def dataset_info(self, download: bool) -> DatasetInfo:
        data, per_step = self.config.data, self.config.train.examples_per_step
        if not download and self._is_unfetched:
            limits = zip(
                imagenet.IMAGENETTE_COUNTS, (data.train_limit, data.test_limit), strict=True
            )
            count, held = (min(count, limit or count) for count, limit in limits)
            source = f"Imagenette, to be downloaded into {imagenet.imagenette_folder().parent}"
            return DatasetInfo(source, count, held, filled(count, per_step))
        train, validation = self._training, self._validation
        details = {
            **self._pictures.taken,
            "classes": len(train.classes),
            "class_names": list(train.classes),
            **described(self._classes, self._class_weights),
            "splits": self._pictures.describe(data.validation_share),
            "image_size": self._framing.size,
            "skipped_images": self._pictures.skipped,
        }
        source, size = data.source or str(train.root.parent), filled(len(train), per_step)
        counts = len(train), len(validation), size
        return DatasetInfo(
            source,
            *counts,
            train.content,
            details,
            former_digest=train.digest,
            validation_digest=validation.content,
        )

    def batch(self, epoch: int, index: int) -> Batch:
        pixels, labels = self._loader.batch(epoch, index)
        arrays: dict[str, NDArray[Any]] = {"pixels": pixels, "labels": labels}
        if self._class_weights is not None:
            arrays["weights"] = self._class_weights[labels]
        if alpha := self.config.data.mixup:
            share = np.random.default_rng([self.config.train.seed, epoch, index, 1]).beta(
                alpha, alpha
            )
            arrays["shares"] = np.full(len(labels), share, np.float32)
        return self.placement.batch(arrays, self.config.train.batch_size)

    def example_batch(self) -> None:
        """The pictures may not have been downloaded."""

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor | int]:
        """Mixup (Zhang et al., 2018) blends the batch with itself in reverse."""
        images, labels, shares = (
            self._normalize(batch["pixels"]),
            batch["labels"],
            batch.get("shares"),
        )
        if shares is not None:
            own = shares[:, None, None, None]
            images = own * images + (1 - own) * self._normalize(batch["pixels"].flip(0))
        logits, smoothing = model(images).float(), self.config.loss.label_smoothing

        def losses(targets: Tensor) -> Tensor:
            return F.cross_entropy(logits, targets, label_smoothing=smoothing, reduction="none")

        if shares is None:
            return weighted_sum(losses(labels), batch.get("weights"))
        weights = batch.get("weights", engine.ones_like(shares))
        first, second = shares * weights, (1 - shares) * weights.flip(0)
        return (first * losses(labels) + second * losses(labels.flip(0))).sum(), weights.sum()

    def evaluate(self, model: nn.Module, final: bool) -> Evaluation:
        if not len(files := self._validation):
            return Evaluation({}, 0)
        size = min(self.config.eval.batch_size, len(files))
        guesses = Guesses.of(files.labels, self._score_files(model, files, size))

        def show(index: int) -> str:
            return picture(centre_crops(THUMBNAIL, files.paths([index]))[0], files.shown(index))

        names, top5 = imagenet.class_names(self._classes), float(np.mean(guesses.ranks < 5))
        scored = classifier_evaluation(guesses, names, show if final else None, top5_accuracy=top5)
        skipped = {"skipped_images": self._pictures.skipped} if self._pictures.skipped else {}
        return replace(scored, details=scored.details | skipped)

    def predict(self, model: nn.Module, query: Query) -> list[Prediction]:
        check = partial(fault_of, white=self.config.data.white_level)
        return around_faults(query.inputs, check, partial(self._predict, model))

    def _predict(self, model: nn.Module, paths: list[str]) -> list[dict[str, float]]:
        names = imagenet.class_names(self._classes)
        size = min(self.config.eval.batch_size, len(paths))
        batches = (
            centre_crops(self._framing, paths[n : n + size]) for n in range(0, len(paths), size)
        )
        rows = (row for scores in self._scores(model, batches, size) for row in np.exp(scores))
        return [dict(zip(names, row.tolist(), strict=True)) for row in rows]

    def _score_files(self, model: nn.Module, files: ImageFiles, size: int) -> Iterator[Any]:
        """A rank decodes only its own rows. The last picture fills the last batch."""
        own, starts = self.placement.own_rows(size), range(0, len(files), size)
        rows = np.add.outer(starts, np.array(own, int)).ravel().clip(max=len(files) - 1)
        shares = scoring_images(files.take(rows), self._framing, self._pool, len(own) or 1)
        for start in scoring(starts):
            pixels = next(shares, self._framing.no_pixels)
            yield self._infer(model, {"pixels": pixels}, size)[: len(files) - start]

    def _scores(self, model: nn.Module, batches: Iterable[Pixels], size: int) -> Iterator[Any]:
        """A short batch is filled up, so that there is one plan."""
        for pixels in batches:
            whole = np.resize(pixels, (size, *pixels.shape[1:]))
            yield self._infer(model, {"pixels": whole})[: len(pixels)]

    def _outputs(self, model: nn.Module, batch: Batch) -> Tensor:
        return F.log_softmax(model(self._normalize(batch["pixels"])).float(), dim=1)

    def _normalize(self, pixels: Tensor) -> Tensor:
        return normalized(pixels, self._builder.architecture)

    def fit_architecture(self, architecture: ImageSettings) -> ImageSettings:
        classes = imagenet.IMAGENETTE_CLASSES if self._is_unfetched else self._split[0].classes
        if len(classes) < 2:
            raise ZooError(
                f"{self._split[0].place} has only the class {classes[0]!r}. Put the pictures of "
                "at least two classes in a folder each."
            )
        size = self.config.data.image_size or architecture.image_size
        architecture = architecture.with_image_size(size)
        known = imagenet.class_ids(architecture.labels, architecture.classes)
        if (self.config.finetune.model and same_classes(classes, known)) or classes == known:
            return architecture  # It keeps its head, and its order of the classes.
        return architecture.with_classes(classes)

    @property
    def _pool(self) -> Workers:
        return shared_workers(self.config.data.workers, self.placement.core_sharers)

    @property
    def _is_unfetched(self) -> bool:
        return not (self.config.data.path or imagenet.imagenette_folder().is_dir())

    @cached_property
    def _classes(self) -> tuple[str, ...]:
        shape = self._builder.architecture
        return imagenet.class_ids(shape.labels, shape.classes)

    @cached_property
    def _class_weights(self) -> NDArray[np.float32] | None:
        counts = np.bincount(self._training.labels, minlength=len(self._classes))
        return self.config.loss.weights(self._classes, balanced(counts))

    @cached_property
    def _framing(self) -> Framing:
        shape, data = self._builder.architecture, self.config.data
        scaling = shape.image_size, shape.interpolation, shape.crop
        return Framing(*scaling, data.least_area, data.flip, shape.crop_mode, data.white_level)

    @cached_property
    def _loader(self) -> TrainingImages:
        train = self.config.train
        sizes = train.batch_size, train.accumulate, self.placement.own_rows(train.batch_size)
        return TrainingImages(self._training, self._framing, self._pool, train.seed, *sizes)

    @cached_property
    def _pictures(self) -> PictureSet:
        data = self.config.data
        data = data if data.paths else replace(data, path=str(imagenet.fetch_imagenette()))
        return PictureSet(data, self._pool, data.top_folders, data.white_level)

    @cached_property
    def _split(self) -> tuple[ImageFiles, ImageFiles]:
        """Of the pictures that are given to train on: those to keep, and any to set aside."""
        files = self._pictures.train
        share = 0 if self._pictures.has_validation else self.config.data.validation_share
        kept, held = stratified(files.labels, share)
        if share:
            log.info(
                f"There is nothing to validate on, so {len(held):,} of {len(files):,} "
                f"pictures are held out: a seeded {share:.0%} of each class."
            )
        return files.take(kept), files.take(held)

    @cached_property
    def _training(self) -> ImageFiles:
        files = self._split[0].numbered_as(self._classes)
        files = files.take(self._pictures.mixed(files))
        return files.take(sample(len(files), self.config.data.train_limit))

    @cached_property
    def _validation(self) -> ImageFiles:
        files = (self._pictures.validation or self._split[1]).numbered_as(self._classes)
        return files.take(sample(len(files), self.config.data.test_limit))
