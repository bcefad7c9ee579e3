"""How the ranks of a job without MPI find each other, given only where the first one is."""

from __future__ import annotations

import contextlib
import hashlib
import socket
import struct
import time
from collections.abc import Callable
from typing import TypeVar

from engine.base import settings
from engine.base.errors import DeviceError
from engine.base.launchers import Meeting

T = TypeVar("T")
LOOPBACK = "127.0.0.1"
_GREETING = struct.Struct("<16sII")  # a key that the job's ranks share, the rank, and a channel
_GREETING_SECONDS, _RETRY_SECONDS = 5, 0.05
_WELCOME = b"joined"
# torchrun's TCPStore: the first byte of each request, and what a client must begin with.
_VALIDATE, _SET, _GET, _WAIT = b"\0", b"\1", b"\3", b"\6"
_MAGIC = struct.pack("=I", 0x3C85F7CE)


def receive_into(connection: socket.socket, place: memoryview) -> None:
    while place:
        if not (count := connection.recv_into(place)):
            raise ConnectionResetError("the connection was closed")
        place = place[count:]


def receive(connection: socket.socket, nbytes: int) -> bytes:
    receive_into(connection, memoryview(found := bytearray(nbytes)))
    return bytes(found)


def framed(content: bytes) -> bytes:
    return struct.pack("=Q", len(content)) + content


def receive_framed(connection: socket.socket) -> bytes:
    return receive(connection, *struct.unpack("=Q", receive(connection, 8)))


def _ready(connection: socket.socket) -> socket.socket:
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def call(address: tuple[str, int], key: bytes, rank: int, channel: int) -> socket.socket:
    connection = _patiently(lambda seconds: socket.create_connection(address, seconds))
    connection.sendall(_GREETING.pack(key, rank, channel))
    return _ready(connection)


def _patiently(attempt: Callable[[float], T]) -> T:
    """The other end may not be listening yet. An attempt is told how many seconds it has."""
    deadline = time.monotonic() + settings.timeout()
    while True:
        try:
            return attempt(max(deadline - time.monotonic(), 1))
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(_RETRY_SECONDS)


class Listener:
    """It drops any caller that lacks the key. Other hosts reach it only if the job has some."""

    def __init__(self, is_local: bool, port: int = 0) -> None:
        both = not is_local and socket.has_dualstack_ipv6()
        self._socket = socket.create_server(
            (LOOPBACK if is_local else "", port),
            family=socket.AF_INET6 if both else socket.AF_INET,
            backlog=socket.SOMAXCONN,
            dualstack_ipv6=both,
        )
        self.port: int = self._socket.getsockname()[1]
        self.callers: dict[tuple[int, int], socket.socket] = {}  # by rank and channel

    def wait_for(self, key: bytes, wanted: list[tuple[int, int]], answer: bytes = b"") -> list[int]:
        """Returns the ranks that have not called in time."""
        deadline = time.monotonic() + settings.timeout()
        while missing := [each[0] for each in wanted if each not in self.callers]:
            if (left := deadline - time.monotonic()) <= 0:
                break
            self._socket.settimeout(left)
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                connection = stack.enter_context(self._socket.accept()[0])
                connection.settimeout(_GREETING_SECONDS)
                given, rank, channel = _GREETING.unpack(receive(connection, _GREETING.size))
                if given == key and (rank, channel) not in self.callers:
                    connection.sendall(answer)
                    self.callers[rank, channel] = _ready(connection)
                    stack.pop_all()
        return missing

    def close(self) -> None:
        self._socket.close()


def meet(meeting: Meeting, rank: int, size: int) -> dict[int, socket.socket]:
    """The first rank's connections to all others, or another's to the first; by rank."""
    key = hashlib.sha256(f"engine {size} {meeting.job}".encode()).digest()[:16]
    late = f"within {settings.timeout()} s (ENGINE_TIMEOUT)"
    try:
        if rank:
            return {0: _patiently(lambda seconds: _join(meeting, key, rank, seconds))}
        listener = Listener(meeting.is_local, 0 if meeting.is_store else meeting.port)
        if meeting.is_store:
            _patiently(lambda seconds: _through_store(meeting, key, seconds, listener.port))
    except OSError as error:
        deed = f"cannot reach rank 0 {late}" if rank else "cannot open the job"
        raise DeviceError(
            f"rank {rank} {deed} at {_place(meeting)}: {error.strerror or error}; check both, and "
            "that rank 0 runs there"
        ) from error
    with contextlib.closing(listener):
        if missing := listener.wait_for(key, [(other, 0) for other in range(1, size)], _WELCOME):
            raise DeviceError(
                f"rank {', '.join(map(str, missing))} of {size} did not join the job {late}; see "
                f"its own output, and check that it can reach {_place(meeting)}"
                + ", which is open only to this host"
                * meeting.is_local
            )
    return {other: listener.callers[other, 0] for other in range(1, size)}


def _place(meeting: Meeting) -> str:
    host = f"[{meeting.host}]" if ":" in meeting.host else meeting.host
    return f"{host}:{meeting.port} (MASTER_ADDR and MASTER_PORT)"


def _join(meeting: Meeting, key: bytes, rank: int, seconds: float) -> socket.socket:
    """After torchrun's restart, the store has the port of the last first rank for a while."""
    port = _through_store(meeting, key, seconds) if meeting.is_store else meeting.port
    address = LOOPBACK if meeting.is_local else meeting.host, port
    with contextlib.ExitStack() as stack:
        connection = stack.enter_context(socket.create_connection(address, seconds))
        with contextlib.suppress(ConnectionError):
            connection.sendall(_GREETING.pack(key, rank, 0))
            if receive(connection, len(_WELCOME)) == _WELCOME:
                stack.pop_all()
                return _ready(connection)
    if meeting.is_store:
        raise ConnectionRefusedError("it is turned away")
    raise DeviceError(
        f"rank {rank} is turned away at {_place(meeting)}; give each job a port of its own, and "
        "its processes one WORLD_SIZE and a RANK each"
    )


def _through_store(meeting: Meeting, key: bytes, seconds: float, port: int = 0) -> int:
    """torchrun has MASTER_PORT for a table of values, where the first rank leaves its own port."""
    name = framed(f"/engine/{key.hex()}".encode())
    with socket.create_connection((meeting.host, meeting.port), seconds) as store:
        store.sendall(_VALIDATE + _MAGIC)
        if port:
            store.sendall(_SET + name + framed(b"%d" % port))
        store.sendall(_WAIT + struct.pack("=Q", 1) + name)
        receive(store, 1)
        store.sendall(_GET + name)
        return int(receive_framed(store))
