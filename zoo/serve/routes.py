"""The HTTP routes, and the guards before them."""

import base64
import hashlib
import logging
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import PurePath

from aiohttp import web
from aiohttp.typedefs import Handler

from zoo.serve.errors import ApiError, model_not_found, server_failed, shutting_down
from zoo.serve.intake import Intake
from zoo.serve.job import Json
from zoo.serve.metrics import CONTENT_TYPE

_FOLDER = files("zoo.serve").joinpath("page")
_PAGE = {"/": "chat.html"} | {f"/{each.name}": each.name for each in _FOLDER.iterdir()}
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
_WITHOUT_KEY = {*_PAGE, "/health"}
_OF_SOME_MODELS = (
    *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings"),
    *("/v1/rerank", "/v1/classify", "/tokenize", "/detokenize"),
)
(_INLINE,) = re.findall(rb"<script>(.*?)</script>", _FOLDER.joinpath("chat.html").read_bytes())
_INLINE_HASH = base64.b64encode(hashlib.sha256(_INLINE).digest()).decode()
_HEADERS = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": f"default-src 'none'; script-src 'self' 'sha256-{_INLINE_HASH}'; "
    "style-src 'self'; connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Api:
    """What a kind of model brings to a server."""

    routes: Sequence[web.RouteDef]
    models: Mapping[str, Json]  # what /v1/models says of each name
    is_alive: Callable[[], bool] = lambda: True

    @property
    def paths(self) -> list[str]:
        return [path for path in _OF_SOME_MODELS if any(x.path == path for x in self.routes)]


class Routes:
    def __init__(self, api: Api, intake: Intake, loopback: bool) -> None:
        self._api, self._intake, self._access = api, intake, intake.access
        self._metrics, self._loopback, self._started = intake.metrics, loopback, int(time.time())

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._guard])
        app.on_response_prepare.append(self._add_headers)
        app.add_routes(self._api.routes)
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
            return _refusal(self._no_route(request.path))
        except Exception:
            log.exception("A request failed.")
            return _refusal(server_failed())

    async def _add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(_HEADERS | self._access.cross_origin_headers(request))
        resource = request.match_info.route.resource  # Never the path, which the client makes up.
        route = resource.canonical if resource else "other"
        self._metrics.requests.labels(route, response.status).inc()

    def _no_route(self, path: str) -> ApiError:
        routes = f"Its routes are {', '.join(self._api.paths)} and /v1/models."
        if path in _OF_SOME_MODELS:
            return ApiError(f"this kind of model has no {path}. {routes}", code="unsupported_route")
        return ApiError(f"this server has no {path}. {routes}", code="unknown_url", status=404)

    async def _list_models(self, request: web.Request) -> web.Response:
        return web.json_response(
            {"object": "list", "data": list(map(self._card, self._api.models))}
        )

    async def _show_model(self, request: web.Request) -> web.Response:
        if (name := request.match_info["name"]) not in self._api.models:
            raise model_not_found(name, list(self._api.models))
        return web.json_response(self._card(name))

    def _card(self, name: str) -> Json:
        usual = {"id": name, "object": "model", "created": self._started, "owned_by": "zoo"}
        return usual | self._api.models[name] | {"routes": self._api.paths}

    async def _health(self, request: web.Request) -> web.Response:
        if self._intake.is_closing or not self._api.is_alive():
            raise shutting_down()
        return web.json_response({"status": "ok"})

    async def _show_metrics(self, request: web.Request) -> web.Response:
        return web.Response(body=self._metrics.render(), headers={"Content-Type": CONTENT_TYPE})


async def _show_page(request: web.Request) -> web.Response:
    name = _PAGE[request.path]
    content, kind = _FOLDER.joinpath(name).read_bytes(), _TYPES[PurePath(name).suffix]
    return web.Response(body=content, content_type=kind, charset="utf-8")


def _refusal(error: ApiError) -> web.Response:
    headers = _ERROR_HEADERS.get(error.status)
    return web.json_response(error.body(), status=error.status, headers=headers)
