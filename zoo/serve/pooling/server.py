"""Serves an encoder or an image model."""

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from zoo.base.errors import ZooError
from zoo.embed import PictureVectors, TextVectors
from zoo.lora.switched import BASE
from zoo.models.encoders.interface import Encoder
from zoo.models.images.interface import ImageModel
from zoo.serve.fields import Fields
from zoo.serve.intake import Intake
from zoo.serve.pooling.models import Abilities, PictureModel, TextEmbedder, TextPredictor
from zoo.serve.pooling.routes import pooling_routes
from zoo.serve.routes import Api
from zoo.serve.server import BaseServer, Settings
from zoo.serve.tokenizing import tokenizing_routes
from zoo.tasks.task import Task
from zoo.tokenizer.pairs import PairTokenizer

MAX_PICTURES_BYTES = 2**24  # of a body

log = logging.getLogger(__name__)


class PoolingServer(BaseServer):
    """A plan is compiled when a batch first has its shape."""

    def __init__(
        self,
        name: str,
        model: Any,
        tokenizer: PairTokenizer | None,
        task: Task | None,
        dtype: str | None,
        settings: Settings,
    ) -> None:
        """A model with a head comes with the `task` that reads its outputs."""
        self.name, self.settings, self._tokenizer = name, settings, tokenizer
        on_cpu = next(model.parameters()).device.type == "cpu"
        self._context: int | None = None
        if isinstance(model, Encoder) and tokenizer:
            predictor = TextPredictor(task, model, tokenizer) if task else None
            try:
                vectors = TextVectors(model, tokenizer, dtype)
            except ZooError as error:  # A CrossEncoder's modules.json has no pooling.
                if not predictor:
                    raise
                log.warning(f"There is no /v1/embeddings: {error}")
                self._context, self.abilities = (
                    predictor.context,
                    Abilities(on_cpu, None, predictor),
                )
                return
            self._context = (predictor if model.head_layers and predictor else vectors).context
            self.abilities = Abilities(
                on_cpu, TextEmbedder(vectors), predictor, not model.head_layers
            )
        else:
            has_vectors = isinstance(model, ImageModel)
            embedder = PictureModel(PictureVectors(model, dtype).of) if has_vectors else None
            self.abilities = Abilities(
                on_cpu, embedder, PictureModel.classifying(task, model) if task else None
            )

    def make_intake(self) -> Intake:
        access, most = self.settings.access, 1 + self.settings.queue
        return Intake(access, most) if self._tokenizer else Intake(access, most, MAX_PICTURES_BYTES)

    @contextmanager
    def api(self, intake: Intake) -> Iterator[Api]:
        with ThreadPoolExecutor(1, "model") as thread:
            routes = pooling_routes(self.abilities, self._choose, intake, thread.submit)
            if (tokenizer := self._tokenizer) and self._context:
                routes += tokenizing_routes(intake, lambda body: tokenizer, self._context)
            yield Api(routes, {self.name: {"max_model_len": self._context, "chat": False}})

    def _choose(self, body: Fields) -> tuple[str, Abilities, int]:
        body.get("model", str)
        return self.name, self.abilities, BASE
