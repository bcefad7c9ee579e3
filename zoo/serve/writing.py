"""Writes responses in blocks, so that a large one takes little memory and holds nobody up."""

import asyncio
import json
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from aiohttp import web

BLOCK = 2**16  # characters
UNREAD_SECONDS = 600  # after which a client that takes nothing is dropped

_ITEMS = 16  # of an iterator, in one piece
_UNSENT = 2**14  # bytes that the system, and then the transport, hold for a client


def json_pieces(value: Any) -> Iterator[str]:
    """JSON, in which an iterator is an array whose items are made only when they are written."""
    if isinstance(value, Iterator):
        yield "["
        separator = ""
        while items := list(islice(value, _ITEMS)):
            yield separator + json.dumps(items)[1:-1]
            separator = ", "
        yield "]"
    elif isinstance(value, dict) and value:
        for number, (key, item) in enumerate(value.items()):
            yield f"{', ' if number else '{'}{json.dumps(key)}: "
            yield from json_pieces(item)
        yield "}"
    elif isinstance(value, list) and value:
        for number, item in enumerate(value):
            yield ", " if number else "["
            yield from json_pieces(item)
        yield "]"
    else:
        yield json.dumps(value)


def next_block(pieces: Iterator[str]) -> bytes:
    """Shorter than BLOCK only if it is the last."""
    taken, size = [], 0
    for piece in pieces:
        taken.append(piece)
        if (size := size + len(piece)) >= BLOCK:
            break
    return "".join(taken).encode()


def hold_little(transport: asyncio.Transport) -> None:
    """By default the system takes megabytes, a whole reply, for a client that reads nothing."""
    transport.set_write_buffer_limits(_UNSENT)
    with suppress(OSError):  # The client may have left.
        if sys.platform in ("linux", "darwin"):
            option = socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT
        else:
            option = socket.SOL_SOCKET, socket.SO_SNDBUF
        transport.get_extra_info("socket").setsockopt(*option, _UNSENT)


class Writer:
    """Making JSON holds the interpreter's lock. All long responses together get half the time."""

    def __init__(self) -> None:
        self._resting = asyncio.Lock()

    async def write(
        self, request: web.Request, response: web.StreamResponse, pieces: Iterator[str]
    ) -> None:
        """Raises ConnectionError if the client has left, or takes nothing for too long."""
        while True:
            began = time.perf_counter()
            if not (block := next_block(pieces)):
                return
            spent = time.perf_counter() - began
            await _send(request.transport, response, block)
            if len(block) < BLOCK:
                return
            async with self._resting:
                await asyncio.sleep(spent)


async def _send(
    transport: asyncio.Transport | None, response: web.StreamResponse, block: bytes
) -> None:
    if transport is None or transport.get_write_buffer_size() + len(block) < _UNSENT // 2:
        await response.write(block)  # This cannot wait, and a timer costs as much as a token.
        return
    try:
        async with asyncio.timeout(UNREAD_SECONDS):
            await response.write(block)
    except TimeoutError:
        transport.abort()
        raise ConnectionResetError from None
