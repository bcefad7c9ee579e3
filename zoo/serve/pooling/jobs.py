"""Reads a request for embeddings, a ranking or classes, and writes its response."""

import base64
import math
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from zoo.base.errors import ZooError
from zoo.embed import Vectors
from zoo.serve.errors import ApiError
from zoo.serve.fields import Fields, mismatch
from zoo.serve.job import Json
from zoo.serve.pooling.batching import Input
from zoo.serve.pooling.inputs import check_texts, read_list, read_pictures
from zoo.serve.pooling.models import Abilities, PictureModel, TextEmbedder, TextPredictor
from zoo.tasks.predictions import Ranking

TOP = 3  # classes, as `zoo predict` shows


@dataclass(frozen=True)
class PoolingJob:
    inputs: Sequence[Input]
    tokens: int
    describe: Callable[[list[Any]], Json]  # from a result for each input

    def response(self, results: list[Any], model: str) -> Json:
        for number, result in enumerate(results):
            if isinstance(result, ZooError):
                raise ApiError(f"input[{number}]: {result}", f"input[{number}]")
        usage = {"prompt_tokens": self.tokens, "total_tokens": self.tokens}
        return self.describe(results) | {"model": model, "usage": usage}


def embeddings(body: Fields, abilities: Abilities, adapter: int) -> PoolingJob:
    """As OpenAI's."""
    embedder = abilities.embedder
    assert embedder
    as_text = body.choice("encoding_format", ("float", "base64"), "float") == "base64"
    body.refuse("embed_dtype", "Vectors are float32.", "float32")
    body.refuse("add_special_tokens", "A text has the marks that the model wants.", True)
    size, to_unit = body.integer("dimensions", 1), body.get("normalize", bool)
    if isinstance(embedder, TextEmbedder):
        given, prompt = read_list(body, "input"), _read_prompt(body, embedder)
        counted = embedder.inputs(body, given, "input", prompt, adapter)
        is_unit = embedder.vectors.embedder.normalizes
    else:
        counted, is_unit = embedder.inputs(read_pictures(body)), False
    if is_unit and to_unit is False:
        raise mismatch("normalize", "true with this model, whose files say so", to_unit)

    def entry(number: int, vector: Vectors) -> Json:
        vector = _unit(vector[:size]) if to_unit or (is_unit and size) else vector[:size]
        values = (
            base64.b64encode(vector.astype("<f4").tobytes()).decode()
            if as_text
            else vector.tolist()
        )
        return {"object": "embedding", "index": number, "embedding": values}

    def describe(vectors: list[Vectors]) -> Json:
        if size and size > len(vectors[0]):
            raise mismatch("dimensions", f"at most the model's {len(vectors[0])}", size)
        return {"object": "list", "data": (entry(*each) for each in enumerate(vectors))}

    return PoolingJob(*counted, describe)


def rerank(body: Fields, abilities: Abilities, adapter: int) -> PoolingJob:
    """As Jina's and Cohere's, which vLLM and llama.cpp follow."""
    query, count = body.require("query", str), body.integer("top_n", 0)
    shows, is_raw = body.get("return_documents", bool, True), body.get("raw_scores", bool)
    is_raw = is_raw or not body.get("use_activation", bool, True)
    body.refuse("rank_fields", "Give each document as one text.", [], ["text"])
    given = read_list(body, param := body.spelling("documents", "texts"))
    texts = [each.get("text") if isinstance(each, dict) else each for each in given]
    predictor, embedder = abilities.predictor, abilities.embedder
    if isinstance(predictor, TextPredictor) and predictor.is_reranker:
        check_texts([query], predictor.context, "query")
        pairs = [(query, text) for text in check_texts(texts, predictor.context, param)]
        inputs, tokens = predictor.inputs(body, pairs, param)
        scale = _sigmoid if predictor.wants_sigmoid and not is_raw else float

        def score(results: list[Any]) -> list[float]:
            return [scale(each.fields(1)["score"]) for each in results]
    else:
        assert isinstance(embedder, TextEmbedder)
        check_texts(texts, embedder.vectors.context, param)
        asked = embedder.inputs(body, [query], "query", _prompt_for(embedder, "query"), adapter)
        found = embedder.inputs(body, texts, param, _prompt_for(embedder, "document"), adapter)
        inputs, tokens = asked[0] + found[0], asked[1] + found[1]

        def score(results: list[Any]) -> list[float]:
            return [float(_unit(results[0]) @ _unit(each)) for each in results[1:]]

    def describe(results: list[Any]) -> Json:
        ranked = sorted(enumerate(score(results)), key=lambda item: -item[1])[: count or None]
        entries = (
            {"index": n, "relevance_score": x} | ({"document": {"text": texts[n]}} if shows else {})
            for n, x in ranked
        )
        return {"id": f"rerank-{secrets.token_hex(12)}", "object": "list", "results": entries}

    return PoolingJob(inputs, tokens, describe)


def classify(body: Fields, abilities: Abilities, adapter: int) -> PoolingJob:
    """As vLLM's, with the fields of `zoo predict` too."""
    predictor, top = abilities.predictor, body.integer(body.spelling("top", "top_k"), 1) or TOP
    body.refuse("use_activation", "Probabilities are all that is given.", True)
    if isinstance(predictor, PictureModel):
        counted = predictor.inputs(read_pictures(body))
    else:
        assert predictor
        given = read_list(body, "input")
        sides = [each if isinstance(each, list) and len(each) == 2 else [each] for each in given]
        for number, each in enumerate(sides):
            if not all(isinstance(text, str) for text in each):
                raise mismatch(f"input[{number}]", "a string or a pair of them", given[number])
        check_texts(["".join(each) for each in sides], predictor.context, "input")
        counted = predictor.inputs(body, sides, "input")

    def entry(number: int, result: Any) -> Json:
        result = Ranking(result) if isinstance(result, Mapping) else result
        found: Json = {"index": number}
        if isinstance(result, Ranking):
            odds = list(result.probabilities.values())
            found |= {"label": result.likeliest(1)[0][0], "probs": odds, "num_classes": len(odds)}
        return found | dict(result.fields(top))

    def describe(results: list[Any]) -> Json:
        identity = {"id": f"classify-{secrets.token_hex(12)}", "created": int(time.time())}
        return identity | {"object": "list", "data": (entry(*each) for each in enumerate(results))}

    return PoolingJob(*counted, describe)


def _read_prompt(body: Fields, embedder: TextEmbedder) -> str:
    own = embedder.vectors.embedder
    if body.get("prompt_name", str) is None:
        role = body.get("input_type", str, "").removeprefix("search_")  # as Cohere's begin
        return _prompt_for(embedder, role)
    if not own.prompts:
        body.refuse("prompt_name", "The model's files name no prompts. Put one before each text.")
    return own.prompts[body.choice("prompt_name", own.prompts)]


def _prompt_for(embedder: TextEmbedder, role: str) -> str:
    """The model's own for a query or a document, if it has one."""
    own = embedder.vectors.embedder
    names = ("document", "passage", "corpus") if role in ("document", "passage") else (role,)
    return next((own.prompts[name] for name in names if own.prompts.get(name)), own.default_prompt)


def _unit(vector: Vectors) -> Vectors:
    return vector / max(float(np.linalg.norm(vector)), 1e-12)


def _sigmoid(logit: float) -> float:
    return 1 / (1 + math.exp(-max(logit, -700)))
