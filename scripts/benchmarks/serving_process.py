"""A server in a process of its own, so that it shares no interpreter lock with its clients."""

import multiprocessing
import subprocess
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import engine
from benchmarks.decode_models import language_model
from benchmarks.occupancy import Watch
from zoo.base.errors import ZooError
from zoo.base.logs import show_logs
from zoo.cli.console import explain_errors
from zoo.serve.server import BaseServer, Server, Settings, bind


class Running(NamedTuple):
    url: str  # on loopback
    pipe: Connection

    def watch(self, method: str, *arguments: Any) -> Any:
        """Calls a method of a `Watch` in the server, which makes one at the first call."""
        self.pipe.send((method, arguments))
        return self.pipe.recv()


def running_server(
    name: str, device: str, dtype: str, quantize: str | None, settings: Settings
) -> AbstractContextManager[Running]:
    return running(partial(_language_server, settings, name, device, dtype, quantize))


def _language_server(settings: Settings, name: str, *how: str) -> Server:
    return Server(name, *language_model(name, *how), settings)


@contextmanager
def running(make: Callable[[], BaseServer]) -> Iterator[Running]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    (process := context.Process(target=_serve, args=(theirs, make))).start()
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


@contextmanager
def running_llama(program: str, file: str, slots: int, tokens: int, on_gpu: bool) -> Iterator[str]:
    """llama.cpp's server with as many threads as ours, and `tokens` of cache for each slot."""
    with bind("127.0.0.1", 0) as listener:
        port = listener.getsockname()[1]
    machine = "-t", engine.device_info("cpu")["threads"], "-ngl", 999 if on_gpu else 0
    room = "-np", slots, "-c", slots * tokens
    command = program, "-m", file, "--host", "127.0.0.1", "--port", port, *machine, *room
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        try:
            while not _is_ready(url := f"http://127.0.0.1:{port}"):
                if process.poll() is not None:
                    log.seek(0)
                    raise ZooError(f"{program} did not start: {log.read().strip()[-500:]}")
                time.sleep(0.2)
            yield url
        finally:
            process.terminate()
            process.wait()


def _is_ready(url: str) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with suppress(OSError), direct.open(f"{url}/health", timeout=5):
        return True
    return False


def _serve(parent: Connection, make: Callable[[], BaseServer]) -> None:
    with show_logs(), explain_errors(), bind("127.0.0.1", 0) as listener:
        server = make()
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
