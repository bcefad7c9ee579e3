"""The routes of a language model and its adapters."""

from collections.abc import Callable, Sequence
from functools import partial

from aiohttp import web

from zoo.serve.chat import ChatJob
from zoo.serve.completions import CompletionJob
from zoo.serve.errors import ApiError
from zoo.serve.exchanges import Exchanges
from zoo.serve.fields import Fields
from zoo.serve.intake import Intake
from zoo.serve.job import Job, Json
from zoo.serve.pooling.models import Abilities
from zoo.serve.pooling.routes import pooling_routes
from zoo.serve.responses.job import ResponseJob
from zoo.serve.responses.store import Store
from zoo.serve.routes import Api
from zoo.serve.served import Served, choose_model
from zoo.serve.tokenizing import tokenizing_routes
from zoo.serve.worker import Worker


def language_api(
    models: Sequence[Served], abilities: Abilities, intake: Intake, worker: Worker
) -> Api:
    """The base comes first among the `models`."""
    exchanges, store, base = Exchanges(intake, worker), Store(), models[0]

    async def generate(
        kind: Callable[[Fields, Served, bytes], Job], request: web.Request
    ) -> web.StreamResponse:
        def read(body: Fields, client: bytes) -> Job:
            return kind(body, choose_model(body, models), client)

        return await exchanges.answer(request, read)

    async def show_response(request: web.Request) -> web.StreamResponse:
        if request.query.get("stream") == "true":
            message = "a stored response cannot be streamed again. Leave stream out."
            raise ApiError(message, "stream", "unsupported_parameter")
        stored = store.get(intake.access.identify(request), request.match_info["id"])
        return await intake.send(request, stored.response)

    async def delete_response(request: web.Request) -> web.Response:
        store.delete(intake.access.identify(request), identity := request.match_info["id"])
        return web.json_response({"id": identity, "object": "response", "deleted": True})

    def choose(body: Fields) -> tuple[str, Abilities, int]:
        served = choose_model(body, models)
        return served.name, abilities, served.adapter

    routes = [
        web.post("/v1/chat/completions", partial(generate, ChatJob)),
        web.post("/v1/completions", partial(generate, CompletionJob)),
        web.post("/v1/responses", partial(generate, partial(ResponseJob, store=store))),
        web.get("/v1/responses/{id}", show_response),
        web.delete("/v1/responses/{id}", delete_response),
        *pooling_routes(abilities, choose, intake, worker.call),
        *tokenizing_routes(intake, lambda body: choose_model(body, models).tokenizer, base.context),
    ]
    return Api(routes, {each.name: _card(each, base) for each in models}, lambda: worker.is_alive)


def _card(served: Served, base: Served) -> Json:
    return {
        "parent": None if served is base else base.name,
        "max_model_len": served.context,
        "chat": served.tokenizer.chat_template is not None,
    }
