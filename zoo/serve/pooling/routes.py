"""The routes that a model's abilities give it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from aiohttp import web

from zoo.serve.fields import Fields, parse_json
from zoo.serve.intake import Intake
from zoo.serve.pooling import jobs
from zoo.serve.pooling.batching import Batcher, Submit
from zoo.serve.pooling.jobs import PoolingJob
from zoo.serve.pooling.models import Abilities

Read = Callable[[Fields, Abilities, int], PoolingJob]
Choose = Callable[[Fields], tuple[str, Abilities, int]]  # the name, abilities and adapter asked for


def pooling_routes(
    abilities: Abilities, choose: Choose, intake: Intake, submit: Submit
) -> list[web.RouteDef]:
    batcher = Batcher(submit, abilities.on_cpu)

    async def answer(read: Read, request: web.Request) -> web.StreamResponse:
        def make(body: Fields, client: bytes) -> tuple[PoolingJob, str, bytes]:
            name, own, adapter = choose(body)
            return read(body, own, adapter), name, client

        is_picture = request.content_type.startswith("image/")
        parse: Callable[[bytes], Any] = (lambda x: {"input": x}) if is_picture else parse_json
        async with intake.admit(request, make, parse) as admitted:
            job, name, client = admitted.job
            results = await batcher.results(job.inputs, client, admitted.inbox)
            intake.metrics.record(admitted.arrival, job.tokens)
            return await intake.send(request, job.response(results, name))

    is_reranker = getattr(abilities.predictor, "is_reranker", False) or abilities.ranks_by_vectors
    table: list[tuple[Any, Read, tuple[str, ...]]] = [
        (abilities.embedder, jobs.embeddings, ("/v1/embeddings",)),
        (is_reranker, jobs.rerank, ("/v1/rerank", "/v2/rerank", "/rerank")),
        (abilities.predictor, jobs.classify, ("/v1/classify", "/classify")),
    ]
    return [
        web.post(path, partial(answer, read))
        for is_able, read, paths in table
        for path in paths
        if is_able
    ]
