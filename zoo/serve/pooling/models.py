"""What a served model can compute for a whole input, and how a batch takes such inputs."""

import json
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from engine import nn
from zoo.base.errors import ZooError
from zoo.data.text.padding import marked_row, padded_length
from zoo.embed import TextVectors
from zoo.models.origin import origin_of
from zoo.serve.errors import ApiError
from zoo.serve.fields import Fields, mismatch
from zoo.serve.pooling.batching import Group, Input
from zoo.serve.pooling.inputs import check_texts, read_cut, too_long
from zoo.serve.tokenizing import read_tokens
from zoo.tasks.model_builder import sequence_length
from zoo.tasks.task import Query, Task
from zoo.tokenizer.pairs import PairTokenizer

PICTURE_TOKENS = 256  # A picture is about as much work.

Counted = tuple[list[Input], int]  # with the tokens of them all


class TextEmbedder:
    def __init__(self, vectors: TextVectors) -> None:
        self.vectors = vectors

    def inputs(
        self, body: Fields, given: list[Any], param: str, prompt: str, adapter: int
    ) -> Counted:
        vectors, context = self.vectors, self.vectors.context
        if all(isinstance(each, list) for each in given):
            rows, unpooled = [self._checked(x, f"{param}[{n}]") for n, x in enumerate(given)], 0
        else:
            texts = check_texts(given, context, param)
            rows, unpooled = _encoded(partial(vectors.encode, texts, prompt), param)
        cut, inputs = read_cut(body, context), []
        for number, tokens in enumerate(rows):
            if not (tokens and given[number]):
                raise mismatch(f"{param}[{number}]", "a text that is not empty", given[number])
            if len(tokens) > context and not cut:
                raise too_long(f"{param}[{number}]", len(tokens), context)
            row = vectors.row(tokens, cut or context)
            length = padded_length(len(row.tokens), context)
            inputs.append(Input(Group(vectors.of, length, (unpooled, adapter)), row))
        return inputs, sum(len(each.value.tokens) for each in inputs)

    def _checked(self, tokens: list[Any], param: str) -> list[int]:
        """Some clients send the ids of OpenAI's tokenizer, whose vectors would be nonsense."""
        tokenizer = self.vectors.tokenizer
        is_known = all(type(x) is not int or x < tokenizer.vocabulary for x in tokens)
        if not is_known or tokenizer.start_token not in (None, *tokens[:1]):
            raise ApiError(
                f"{param} is not token ids as this model's /tokenize gives them. Send text: with "
                "LangChain, pass check_embedding_ctx_length=False.",
                param,
                "invalid_value",
            )
        return read_tokens(tokens, tokenizer.vocabulary, param)


class TextPredictor:
    """Gives what `zoo predict` does."""

    def __init__(self, task: Task, model: Any, tokenizer: PairTokenizer) -> None:
        self._task, self._model, self._tokenizer = task, model, tokenizer
        data: Any = task.config.data
        self.context = sequence_length(data.context, model.config.context, data.CONTEXT)
        self.is_reranker = model.config.head == "scores" and len(model.config.labels) == 1
        self._reads_in_parts = model.config.head in ("tags", "spans")
        self._takes_pairs = bool(getattr(data, "pair_column", ""))

    @property
    def wants_sigmoid(self) -> bool:
        """As sentence-transformers' CrossEncoder does, unless the files name the identity."""
        origin = origin_of(self._model)
        own = origin.settings.get("sentence_transformers", {})
        named = json.dumps([own, origin.settings.get("sbert_ce_default_activation_function")])
        named += origin.files.get("config_sentence_transformers.json", b"").decode(errors="replace")
        return ".Identity" not in named

    def inputs(self, body: Fields, sides: Sequence[Sequence[str]], param: str) -> Counted:
        """Each of the `sides` is one text, or a pair."""
        tokenizer, cut = self._tokenizer, read_cut(body, self.context)
        if cut not in (None, self.context):
            name = body.spelling("truncate_prompt_tokens", "max_tokens_per_doc")
            raise mismatch(name, f"-1, or at least the context of {self.context}", cut)
        texts = list({text: None for each in sides for text in each})
        rows = _encoded(partial(tokenizer.encode_batch, texts, start=False), param)
        tokens, marks = (
            dict(zip(texts, rows, strict=True)),
            (tokenizer.opening, tokenizer.separator),
        )
        inputs, total = [], 0
        for number, each in enumerate(sides):
            if self._takes_pairs and len(each) == 1:
                raise mismatch(f"{param}[{number}]", "a pair of texts, for this model", each[0])
            parts = [tokens[text] for text in each]
            length = len(marked_row(parts, *marks, 2**31, tokenizer.joint)[0].tokens)
            if length > self.context and not (cut or self._reads_in_parts):
                raise too_long(f"{param}[{number}]", length, self.context)
            total += length if self._reads_in_parts else min(length, self.context)
            padded = padded_length(length, self.context)
            inputs.append(Input(Group(self._predict, padded, (len(each),)), each))
        return inputs, total

    def _predict(self, inputs: list[Sequence[str]], size: int, count: int) -> Sequence[Any]:
        filled = [*inputs, *inputs[:1] * (size - len(inputs))]
        sides = [[each[side] for each in filled] for side in range(count)]
        return self._task.predict(self._model, Query(sides[0], sides[1] if count > 1 else ()))


class PictureModel:
    """Gives what `compute` does, from the pictures' files and the batch's size."""

    def __init__(self, compute: Callable[[list[str], int], Any], white: float = 0) -> None:
        self._compute, self._white = compute, white

    @classmethod
    def classifying(cls, task: Task, model: nn.Module) -> "PictureModel":
        def predict(paths: list[str], size: int) -> Sequence[Any]:
            return task.predict(model, Query(paths + paths[:1] * (size - len(paths))))

        return cls(predict, getattr(task.config.data, "white_level", 0))

    def inputs(self, pictures: Sequence[bytes]) -> Counted:
        """A picture's fault is found here, where it holds up no other request."""
        from zoo.data.images.pictures import fault_of  # Pillow is slow to import.

        with tempfile.TemporaryDirectory() as folder:
            for number, path in enumerate(_as_files(pictures, folder)):
                if fault := fault_of(path, self._white):
                    param = f"input[{number}]"
                    raise ApiError(str(fault).replace(path, param), param, "invalid_image")
        return [Input(Group(self._run, PICTURE_TOKENS), each) for each in pictures], 0

    def _run(self, pictures: list[bytes], size: int) -> Sequence[Any]:
        with tempfile.TemporaryDirectory() as folder:
            return self._compute(_as_files(pictures, folder), size)


@dataclass(frozen=True)
class Abilities:
    on_cpu: bool
    embedder: TextEmbedder | PictureModel | None = None
    predictor: TextPredictor | PictureModel | None = None
    ranks_by_vectors: bool = False  # Only a model that is meant for embedding can.


def _as_files(pictures: Sequence[bytes], folder: str) -> list[str]:
    paths = [Path(folder, str(number)) for number in range(len(pictures))]
    for path, content in zip(paths, pictures, strict=True):
        path.write_bytes(content)
    return list(map(str, paths))


def _encoded(encode: Callable[[], Any], param: str) -> Any:
    try:
        return encode()
    except ZooError as error:
        raise ApiError(f"{param}: {error}", param) from error
