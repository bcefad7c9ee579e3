"""Contrastive training of an embedder: each anchor must pick its positive from all the batch's
positives and negatives (Henderson et al., 2017)."""

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import engine
import engine.nn.functional as F
from engine import Tensor, nn
from engine.utils.checkpoint import checkpoint
from zoo import hub
from zoo.base.errors import ZooError
from zoo.config.sections import Positive, TextData
from zoo.config.values import Range
from zoo.data.sources import DataFile, Row
from zoo.data.text import padding
from zoo.data.text.fields import is_blank
from zoo.data.text.matches import NEEDS, NEGATIVE, MatchReader, read_texts
from zoo.data.text.rows import RowError, cell_text
from zoo.devices.placement import replicated
from zoo.models.decoders.interface import LanguageSettings
from zoo.models.embedder import Embedder, pooling_files
from zoo.models.origin import Origin
from zoo.quantize.models import discard
from zoo.tasks.encoder import SHORTEST_CONTEXT
from zoo.tasks.rows import RowRecipe, RowTask
from zoo.tasks.task import Batch, DatasetInfo, Evaluation, Query, scoring

RANKED_AT_ONCE = 1024  # Anchors.
FEW_TEXTS = 10  # Among so few, any model has a recall at 10 of 100%.

log = logging.getLogger(__name__)


class Match(NamedTuple):
    anchor: str
    positive: str
    negatives: tuple[str, ...]


@dataclass(frozen=True)
class MatchData(TextData):
    WANTED = "rows of anchor, positive and any negative"
    CONTEXT = 512


@dataclass(frozen=True)
class MatchRecipe(RowRecipe):
    data: MatchData


class Embedding(RowTask[Match]):
    @dataclass(frozen=True)
    class Settings:
        #: Multiplies the cosines.
        scale: Annotated[float, Range(1e-3, 1e3)] = 20.0
        #: Texts whose activations are held at once. It changes no gradient.
        mini_batch_size: Positive = 32

    Recipe = MatchRecipe
    kinds = ("encoder", "decoder")
    needs = NEEDS
    refused = dict.fromkeys(("label", "score"), "grades the pair, but every pair is taken to match")
    monitor = "recall_at_1"

    def __init__(self) -> None:
        super().__init__()
        self._matches = MatchReader()

    def fit_architecture(self, architecture: Any) -> Any:
        is_decoder = isinstance(architecture, LanguageSettings)  # Its head is never called.
        return architecture if is_decoder else architecture.with_head("none")

    def loss(self, model: nn.Module, batch: dict[str, Any]) -> tuple[Tensor, int]:
        count, total = batch["rivals"].shape
        anchors = self._vectors(batch["anchors"])[:count]
        candidates = self._vectors(batch["candidates"])[:total]
        with engine.autocast(anchors.device.type, enabled=False):
            scores = self.settings.scale * anchors @ candidates.T
        scores = scores.masked_fill(~replicated(batch["rivals"]), -1e9)
        own = engine.arange(count, device=scores.device)
        return F.cross_entropy(scores, own, reduction="sum"), count

    def _vectors(self, texts: Batch) -> Tensor:
        """Of tokens [text, mini-batch, time]. Only the vectors of a mini-batch are kept, and it is
        computed again once their gradients are known (Gao et al., 2021)."""
        pairs = list(zip(texts["tokens"].unbind(1), texts["mask"].unbind(1), strict=True))
        if len(pairs) == 1:
            return replicated(self._unit_vectors(*pairs[0]))
        parts = (checkpoint(self._unit_vectors, *pair, use_reentrant=False) for pair in pairs)
        return engine.cat([replicated(each) for each in parts])

    def _unit_vectors(self, tokens: Tensor, mask: Tensor) -> Tensor:
        return F.normalize(self._embedder(tokens, mask).float(), dim=1)

    def evaluate(self, model: nn.Module, final: bool) -> Evaluation:
        """Each held-out anchor searches all held-out positives and negatives."""
        matches, texts = self._search
        if len(texts) < 2:
            return Evaluation({}, len(matches), details={"searched": 1} if texts else {})
        numbers, relevant = {text: n for n, text in enumerate(texts)}, dict[str, list[int]]()
        for match in matches:
            relevant.setdefault(match.anchor, []).append(numbers[match.positive])
        anchors, corpus = self._embed(model, list(relevant)), self._embed(model, list(texts))
        ranks = _ranks(anchors, corpus, list(relevant.values()))
        metrics = {f"recall_at_{most}": float(np.mean(ranks <= most)) for most in (1, 10)}
        if len(texts) <= FEW_TEXTS and self.config.eval.monitor != "recall_at_10":
            del metrics["recall_at_10"]
        metrics["mrr_at_10"] = float(np.mean((ranks <= 10) / ranks))
        scores = super().evaluate(model, final)
        return replace(scores, metrics=metrics | scores.metrics, details={"searched": len(texts)})

    @cached_property
    def _search(self) -> tuple[list[Match], list[str]]:
        """The held-out rows, and the texts that their anchors search."""
        matches = [self.validation_data()[n] for n in self._validation_examples.indices]
        texts = list(dict.fromkeys(x for each in matches for x in (each.positive, *each.negatives)))
        if 0 < len(texts) <= FEW_TEXTS:
            log.warning(
                f"Held-out texts to search: {len(texts)}, too few to judge a model by. Hold out "
                "more, with --validation or data.validation_share."
            )
        return matches, texts

    def predict(self, model: nn.Module, query: Query) -> list[dict[str, float]]:
        raise ZooError("an embedder has no classes to predict. Use `zoo embed`.")

    def dataset_info(self, download: bool) -> DatasetInfo:
        info = super().dataset_info(download)
        if self.config.train.batch_size == 1 and not any(x.negatives for x in self.train_data()):
            raise ZooError(
                "in a batch of one pair, an anchor has nothing to tell its positive from. Raise "
                "--batch-size, and to save memory lower task.mini_batch_size."
            )
        taken = {"columns": words} if (words := str(self._matches)) else {}
        return replace(info, details=taken | info.details)

    def rows(self, files: list[DataFile]) -> Iterator[Row]:
        return self._matches.rows(files)

    def read(self, row: Row) -> Match:
        fields = row.fields
        names = [x for x in fields if NEGATIVE.fullmatch(x) and not is_blank(fields[x])]
        self.ledger.enter(fields, {*self.needs, *names})
        anchor, positives = cell_text(fields["anchor"], "anchor"), read_texts(row, "positive")
        if not (anchor.strip() and positives):
            raise RowError("its anchor or its positive is empty")
        positive, *others = positives
        if others:
            raise RowError(
                "it has several positives. Give each a row, or take the first with --column "
                "'positive=COLUMN[0]'"
            )
        negatives = tuple(each for name in names for each in read_texts(row, name))
        self.truncated += max(map(len, self._encode([anchor, positive, *negatives]))) > self.context
        return Match(anchor, positive, negatives)

    def subject(self, example: Match) -> str:
        return example.positive

    def collate(self, rows: list[Match]) -> dict[str, Any]:
        """An anchor's `rivals` are its own positive, and the texts that are not its positives."""
        texts = [row.positive for row in rows] + [x for row in rows for x in row.negatives]
        numbers = {text: number for number, text in enumerate(texts)}
        positives: dict[str, list[int]] = {}
        for row in rows:
            positives.setdefault(row.anchor, []).append(numbers[row.positive])
        # Rows may differ in their negatives. Blanks fill them up, so that there are few shapes.
        spare = len(rows) * (1 + max(len(row.negatives) for row in rows)) - len(texts)
        named = np.array([numbers[text] for text in texts] + [-1] * spare)
        rivals = np.stack([~np.isin(named, [-1, *positives[row.anchor]]) for row in rows])
        np.fill_diagonal(rivals, True)
        return {
            "anchors": self._mini_batches([row.anchor for row in rows]),
            "candidates": self._mini_batches(texts + texts[:1] * spare),
            "rivals": rivals,
        }

    def begin(self, model: nn.Module) -> None:
        self._embedder = self._pooled(model)

    def describe(self, folder: Path) -> None:
        """With sentence-transformers' files, which say how the vectors were made."""
        architecture, name = self._builder.architecture, "sentence_bert_config.json"
        files = self._own_files or pooling_files(architecture.width, self._reader.poolings[0])
        settings = json.loads(files.get(name, "{}")) | {"max_seq_length": self.context}
        if isinstance(architecture, LanguageSettings) and not self._own_files:
            end = self.tokenizer.spelling(self.tokenizer.end_token)  # Many have no padding token.
            settings["tokenizer_args"] = {"pad_token": end, "padding_side": "right"}
        self._builder.describe(folder, {**files, name: json.dumps(settings, indent=2).encode()})

    @cached_property
    def context(self) -> int:
        own = self._reader.context or self._builder.source.context
        context = min(super().context, own)
        if context < SHORTEST_CONTEXT:
            raise ZooError(f"an embedder needs a --context of at least {SHORTEST_CONTEXT}.")
        return int(context)

    @cached_property
    def _own_files(self) -> dict[str, bytes]:
        files = self._builder.origin.files
        return dict(files) if "modules.json" in files else {}

    @cached_property
    def _reader(self) -> Embedder:
        """For its settings alone: it has no weights."""
        discard(outline := hub.outline(self._builder.architecture))
        return self._pooled(outline)

    def _pooled(self, model: Any) -> Embedder:
        embedder = Embedder(model, Origin(self._builder.origin.path, files=self._own_files))
        if self.home and not (self.home / "config.toml").exists():  # Published, and only scored.
            if embedder.default_prompt and not embedder.includes_prompt:
                raise ZooError(f"{self.home} pools without its prompt, and cannot be scored.")
        elif list(embedder.steps.parameters()) or not embedder.includes_prompt:
            raise ZooError(
                "this embedder has a Dense module, or pools without its prompt, and embed trains "
                "neither. Start from another model."
            )
        return embedder

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        spell = str.lower if self._reader.lowercases else str
        return self.tokenizer.encode_batch(spell(self._reader.default_prompt + x) for x in texts)

    def _rows(self, texts: Sequence[str]) -> list[padding.Row]:
        rows = (self.tokenizer.shortened(each, self.context) for each in self._encode(texts))
        return [padding.Row(np.array(each, np.int32)) for each in rows]

    def _mini_batches(self, texts: list[str]) -> padding.Arrays:
        """The texts of a mini-batch come first, as that is what devices share out."""
        size = min(self.settings.mini_batch_size, len(texts))
        rows = self._rows(texts + texts[:1] * (-len(texts) % size))
        arrays = padding.pad_rows(rows, len(rows), self.context)
        shape = len(rows) // size, size, -1
        return {x: arrays[x].reshape(shape).swapaxes(0, 1).copy() for x in ("tokens", "mask")}

    def _embed(self, model: nn.Module, texts: list[str]) -> NDArray[np.float32]:
        rows, size = self._rows(texts), min(self.settings.mini_batch_size, len(texts))
        found: dict[int, NDArray[np.float32]] = {}
        for indices in scoring(padding.scoring_batches(rows, size), -(-len(rows) // size)):
            arrays = padding.pad_rows([rows[index] for index in indices], size, self.context)
            found |= dict(zip(indices.tolist(), self._infer(model, arrays), strict=False))
        return np.stack([found[index] for index in range(len(rows))])

    def _outputs(self, model: nn.Module, batch: Batch) -> Tensor:
        return self._unit_vectors(batch["tokens"], batch["mask"])


def _ranks(anchors: NDArray[Any], corpus: NDArray[Any], relevant: list[list[int]]) -> NDArray[Any]:
    """Of each anchor's nearest positive, from 1. A tie counts against it."""
    ranks = []
    for start in range(0, len(anchors), RANKED_AT_ONCE):
        cosines = anchors[start : start + RANKED_AT_ONCE] @ corpus.T
        for row, own in zip(cosines, relevant[start:], strict=False):
            ranks.append(1 + np.count_nonzero(np.delete(row, own) >= row[own].max()))
    return np.array(ranks)
