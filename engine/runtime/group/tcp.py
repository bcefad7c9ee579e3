"""The processes of a job that torchrun started, or any launcher that sets its variables."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import pickle
import secrets
import socket
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn, TypeVar

from numpy.typing import NDArray

from engine.base.errors import DeviceError
from engine.base.launchers import Meeting
from engine.runtime.group import rendezvous
from engine.runtime.group.rendezvous import framed, receive_framed, receive_into
from engine.runtime.group.world import World

T = TypeVar("T")
_BEATS, _DATA = 0, 1  # channels. A beat is a zero byte; any other is a status to exit with.
_VERDICT_SECONDS = 2  # for the watch to say which rank was the first to go


class TcpWorld(World):
    """Values go through the first rank. Beats and tensors go straight to the rank they are for."""

    name = "TCP"

    def __init__(self, rank: int, size: int, meeting: Meeting) -> None:
        super().__init__(rank, size)
        self._star = rendezvous.meet(meeting, rank, size)
        self._listener = rendezvous.Listener(meeting.is_local)
        self._called: dict[tuple[int, int], socket.socket] = {}  # by rank and channel
        self._sender = ThreadPoolExecutor(1, "engine")
        own = self._star[0].getsockname()[0] if rank else rendezvous.LOOPBACK
        if not meeting.is_local and ipaddress.ip_address(own).is_loopback:
            own = meeting.host
        keys, self._addresses = zip(
            *self._all_gather((secrets.token_bytes(16), (own, self._listener.port))), strict=True
        )
        self._key = keys[0]
        self._following = self._to((rank + 1) % size, _BEATS)
        self._before = self._from((rank - 1) % size, _BEATS)
        self.begin()

    @contextlib.contextmanager
    def _talking_to(self, rank: int) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            time.sleep(_VERDICT_SECONDS)
            raise DeviceError(
                f"{self.title(self.rank)} has lost its connection to {self.title(rank)} "
                f"({error.strerror or error}); see that rank's output"
            ) from error

    def _to(self, rank: int, channel: int) -> socket.socket:
        if (rank, channel) not in self._called:
            with self._talking_to(rank):
                address = self._addresses[rank]
                self._called[rank, channel] = rendezvous.call(
                    address, self._key, self.rank, channel
                )
        return self._called[rank, channel]

    def _from(self, rank: int, channel: int) -> socket.socket:
        with self._talking_to(rank):
            if self._listener.wait_for(self._key, [(rank, channel)]):
                raise TimeoutError("it did not call in time")
        return self._listener.callers[rank, channel]

    def _all_gather(self, value: T) -> list[T]:
        if self.rank:
            with self._talking_to(0):
                self._star[0].sendall(framed(pickle.dumps(value)))
                return list(map(pickle.loads, pickle.loads(receive_framed(self._star[0]))))
        values = [pickle.dumps(value)]
        for rank, connection in self._star.items():
            with self._talking_to(rank):
                values.append(receive_framed(connection))
        answer = framed(pickle.dumps(values))
        for rank, connection in self._star.items():
            with self._talking_to(rank):
                connection.sendall(answer)
        return list(map(pickle.loads, values))

    def shift(self, outgoing: NDArray[Any], incoming: NDArray[Any], to: int, source: int) -> None:
        sending = self._sender.submit(self._to(to, _DATA).sendall, outgoing.data)
        connection = self._from(source, _DATA)
        with self._talking_to(source):
            receive_into(connection, incoming.data)
        with self._talking_to(to):
            sending.result()

    def _beat(self, seconds: float) -> bool:
        with contextlib.suppress(OSError):  # the rank after that one will tell
            self._following.send(b"\0")
        heard, end = False, time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            try:
                self._before.settimeout(left)
                beats = self._before.recv(4096)
            except TimeoutError:
                break
            except OSError:
                beats = b""
            if not beats and (self.is_ending or self._left):
                return self._stop.wait(seconds) or True
            if not beats:
                self.give_up(f"{self.title((self.rank - 1) % self.size)} has died")
            if status := max(beats):
                self.abort(status)
            heard = True
        return heard

    def _disconnect(self) -> None:
        self._listener.close()
        for table in (self._star, self._called, self._listener.callers):
            for connection in table.values():
                connection.close()

    def abort(self, status: int) -> NoReturn:
        with contextlib.suppress(OSError):
            self._following.send(bytes([status % 256 or 1]))
        os._exit(status)
