"""The HTTP routes, and the guards before them."""

import logging
import time
from importlib.resources import files

from aiohttp import web
from aiohttp.typedefs import Handler

from zoo.serve.chat import ChatJob
from zoo.serve.completions import CompletionJob
from zoo.serve.errors import ApiError, server_failed, shutting_down
from zoo.serve.exchanges import Exchanges
from zoo.serve.guards import Access
from zoo.serve.job import Json, Served
from zoo.serve.metrics import CONTENT_TYPE

_PAGE = {
    "/": ("chat.html", "text/html"),
    "/chat.js": ("chat.js", "text/javascript"),
    "/chat.css": ("chat.css", "text/css"),
}
_WITHOUT_KEY = {*_PAGE, "/health"}
_HEADERS = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}

log = logging.getLogger(__name__)


class Routes:
    def __init__(
        self, served: Served, exchanges: Exchanges, access: Access, loopback: bool
    ) -> None:
        self._served, self._exchanges, self._access = served, exchanges, access
        self._metrics, self._loopback, self._started = exchanges.metrics, loopback, int(time.time())

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._guard])
        app.on_response_prepare.append(self._add_headers)
        app.router.add_post("/v1/chat/completions", self._chat)
        app.router.add_post("/v1/completions", self._complete)
        app.router.add_get("/v1/models", self._list_models)
        app.router.add_get("/v1/models/{name:.+}", self._show_model)
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._show_metrics)
        for path in _PAGE:
            app.router.add_get(path, _show_page)
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if self._loopback:
                self._access.check_host(request)
            self._access.check_origin(request)
            if request.method == "OPTIONS" and "Origin" in request.headers:
                return web.Response(status=204)
            if request.path not in _WITHOUT_KEY:
                self._access.check_key(request)
            return await handler(request)
        except ApiError as error:
            return _refusal(error)
        except web.HTTPMethodNotAllowed as error:
            message = f"{request.path} takes {' or '.join(sorted(error.allowed_methods))}."
            response = _refusal(ApiError(message, code="method_not_allowed", status=405))
            response.headers["Allow"] = error.headers["Allow"]
            return response
        except web.HTTPNotFound:
            routes = "/v1/chat/completions, /v1/completions and /v1/models"
            message = f"there is no {request.path}. The API's routes are {routes}."
            return _refusal(ApiError(message, code="unknown_url", status=404))
        except Exception:
            log.exception("A request failed.")
            return _refusal(server_failed())

    async def _add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(_HEADERS | self._access.cross_origin_headers(request))
        resource = request.match_info.route.resource  # Never the path, which the client makes up.
        route = resource.canonical if resource else "other"
        self._metrics.requests.labels(route, response.status).inc()

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        return await self._exchanges.answer(request, ChatJob, self._access.identify(request))

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        return await self._exchanges.answer(request, CompletionJob, self._access.identify(request))

    async def _list_models(self, request: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [self._model()]})

    async def _show_model(self, request: web.Request) -> web.Response:
        if (name := request.match_info["name"]) != self._served.name:
            message = f"the model {name!r} is not served here, but {self._served.name!r} is."
            raise ApiError(message, "model", "model_not_found", 404)
        return web.json_response(self._model())

    def _model(self) -> Json:
        return {
            "id": self._served.name,
            "object": "model",
            "created": self._started,
            "owned_by": "zoo",
            "max_model_len": self._served.context,
            "chat": self._served.tokenizer.chat_template is not None,
        }

    async def _health(self, request: web.Request) -> web.Response:
        if not self._exchanges.is_open:
            raise shutting_down()
        return web.json_response({"status": "ok"})

    async def _show_metrics(self, request: web.Request) -> web.Response:
        return web.Response(body=self._metrics.render(), headers={"Content-Type": CONTENT_TYPE})


async def _show_page(request: web.Request) -> web.Response:
    name, kind = _PAGE[request.path]
    content = files("zoo.serve").joinpath("page", name).read_bytes()
    return web.Response(body=content, content_type=kind, charset="utf-8")


def _refusal(error: ApiError) -> web.Response:
    headers = _ERROR_HEADERS.get(error.status)
    return web.json_response(error.body(), status=error.status, headers=headers)
