"""Errors as OpenAI's API reports them."""

import reprlib
from collections.abc import Sequence
from typing import Any

from zoo.base.errors import ZooError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(ZooError):
    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.param, self.code, self.status = param, code, status

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        details = {"type": _TYPES.get(self.status, kind), "param": self.param, "code": self.code}
        return {"error": {"message": str(self), **details}}


def server_failed() -> ApiError:
    return ApiError("the server failed. Its log has the cause.", status=500)


def model_not_found(name: str, known: Sequence[str]) -> ApiError:
    message = f"the model {reprlib.repr(name)} is not served here. Ask for {' or '.join(known)}."
    return ApiError(message, "model", "model_not_found", 404)


def shutting_down() -> ApiError:
    return ApiError("the server is shutting down. Try again later.", None, "shutting_down", 503)
