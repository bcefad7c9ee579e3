"""A server in a process of its own, so that it shares no interpreter lock with its clients."""

import multiprocessing
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from benchmarks.decode_models import language_model
from benchmarks.occupancy import Watch
from zoo.cli.console import explain_errors
from zoo.errors import ZooError
from zoo.messages import show_logs
from zoo.serve.server import Server, Settings, bind


class Running(NamedTuple):
    url: str  # on loopback
    pipe: Connection

    def watch(self, method: str, *arguments: Any) -> Any:
        """Calls a method of a `Watch` in the server, which makes one at the first call."""
        self.pipe.send((method, arguments))
        return self.pipe.recv()


@contextmanager
def running_server(
    name: str, device: str, dtype: str, quantize: str | None, settings: Settings
) -> Iterator[Running]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    arguments = theirs, settings, name, device, dtype, quantize
    (process := context.Process(target=_serve, args=arguments)).start()
    theirs.close()
    try:
        try:
            url = ours.recv()
        except EOFError:
            raise ZooError("the server did not start.") from None
        yield Running(url, ours)
    finally:
        process.terminate()
        process.join()


def _serve(parent: Connection, settings: Settings, name: str, *how: str) -> None:
    with show_logs(), explain_errors(), bind("127.0.0.1", 0) as listener:
        server = Server(name, *language_model(name, *how), settings)
        listener.listen()
        parent.send(f"http://127.0.0.1:{listener.getsockname()[1]}")
        threading.Thread(target=_answer, args=(parent,), daemon=True).start()
        server.run(listener)


def _answer(parent: Connection) -> None:
    watch = None
    with suppress(EOFError):
        while True:
            method, arguments = parent.recv()
            parent.send(getattr(watch := watch or Watch(), method)(*arguments))
