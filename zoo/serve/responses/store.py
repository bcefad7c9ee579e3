"""Keeps recent responses in memory, so that a later request can go on from one."""

import json
import threading
from collections import Counter
from typing import Any, NamedTuple

from zoo.serve.errors import ApiError
from zoo.serve.tools import Message

MOST_BYTES = 2**26


class Stored(NamedTuple):
    response: dict[str, Any]
    messages: list[Message]  # The conversation to its end, without the instructions.


class Store:
    """A response is only its client's to see. When the room runs out, the client that holds the
    most loses its stalest. Any thread may use it."""

    def __init__(self) -> None:
        self._kept: dict[bytes, dict[str, str]] = {}  # JSON by client and id, the stalest first
        self._sizes: Counter[bytes] = Counter()
        self._total, self._lock = 0, threading.Lock()

    def put(self, client: bytes, stored: Stored) -> None:
        text = json.dumps(stored)
        with self._lock:
            self._add(client, stored.response["id"], text)
            while self._total > MOST_BYTES:
                ((largest, _),) = self._sizes.most_common(1)
                self._remove(largest, next(iter(self._kept[largest])))

    def get(self, client: bytes, identity: str, param: str | None = None) -> Stored:
        with self._lock:
            self._add(client, identity, text := self._remove(client, identity, param))
        return Stored(*json.loads(text))

    def delete(self, client: bytes, identity: str) -> None:
        with self._lock:
            self._remove(client, identity)

    def _add(self, client: bytes, identity: str, text: str) -> None:
        self._kept.setdefault(client, {})[identity] = text
        self._sizes[client] += len(text)
        self._total += len(text)

    def _remove(self, client: bytes, identity: str, param: str | None = None) -> str:
        if (text := self._kept.get(client, {}).pop(identity, None)) is None:
            raise not_stored(identity, param)
        self._sizes[client] -= len(text)
        self._total -= len(text)
        if not self._kept[client]:
            del self._kept[client], self._sizes[client]
        return text


def not_stored(identity: str, param: str | None) -> ApiError:
    return ApiError(
        f"{identity[:100]!r} is not stored for this client. Responses stay only until their room "
        "is needed or the server ends. Send the whole conversation as input.",
        param,
        "previous_response_not_found" if param == "previous_response_id" else "not_found",
        404,
    )
