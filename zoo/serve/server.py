"""Compiles the plans, listens, and shuts down."""

import asyncio
import gc
import logging
import signal
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from aiohttp import web
from aiohttp.http import HttpProcessingError

from zoo.decoding.capacity import PAGE, cache_bytes
from zoo.decoding.defaults import Defaults
from zoo.decoding.drafts import Draft, drafter_for
from zoo.decoding.runner import Runner
from zoo.decoding.scheduler import Scheduler
from zoo.decoding.sizing import Wishes, choose_capacity
from zoo.errors import ZooError
from zoo.models.decoders.interface import LanguageModel
from zoo.serve.exchanges import Exchanges
from zoo.serve.grammar import Grammars
from zoo.serve.guards import Access, is_loopback
from zoo.serve.job import Served
from zoo.serve.routes import Routes
from zoo.serve.spelling import Spelling
from zoo.serve.worker import Worker
from zoo.tokenizer import Tokenizer

IDLE_SECONDS = 75  # of a connection with no request; a proxy keeps one for 60

log = logging.getLogger(__name__)


def _is_our_fault(record: logging.LogRecord) -> bool:
    """A client's broken HTTP gets a 400, and needs no traceback here."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


log.addFilter(_is_our_fault)


@dataclass(frozen=True)
class Settings:
    access: Access = field(default_factory=Access)
    wishes: Wishes = field(default_factory=Wishes)
    queue: int = 256  # requests beyond the slots
    grace_seconds: float = 3.0  # for requests to finish in, after a signal
    model_defaults: bool = True  # whether the checkpoint's sampling settings apply


def bind(host: str, port: int) -> socket.socket:
    """Comes before loading, so that a wrong address fails at once. It does not listen yet."""
    listener = None
    try:
        family, kind, protocol, _, address = min(
            socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM)
        )
        listener = socket.socket(family, kind, protocol)
        if sys.platform != "win32":  # There it would let two servers take the same port.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        if listener:
            listener.close()
        raise ZooError(
            f"cannot listen on {host} at port {port} ({getattr(error, 'strerror', error)}). "
            "Pass another --host or --port."
        ) from error
    return listener


def _allow_many_files() -> None:
    """The usual limit of 1,024 is within one client's reach."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError):  # macOS may refuse even what it gives as the hard limit.
            most = 2**16 if hard == resource.RLIM_INFINITY else min(hard, 2**16)
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))


class Server:
    """Making one compiles every plan that a request could need."""

    def __init__(
        self,
        name: str,
        model: LanguageModel,
        tokenizer: Tokenizer,
        settings: Settings,
        draft: Draft | None = None,
    ) -> None:
        defaults = Defaults.of(model) if settings.model_defaults else Defaults()
        self.settings, capacity = settings, choose_capacity(model, settings.wishes, draft)
        log.info(
            f"Compiling for {model.device}: {capacity.slots} slots, a context of "
            f"{capacity.context:,} tokens, and a cache of {capacity.pages * PAGE:,} "
            f"({cache_bytes(model, capacity) / 2**20:,.0f} MiB)."
        )
        self.runner = runner = Runner(model, tokenizer.vocabulary, capacity)
        self.drafter = drafter_for(draft, runner)
        for each in filter(None, (runner, self.drafter)):
            each.compile()
        helpers = Spelling(tokenizer), Grammars(tokenizer), defaults
        self.served = Served(name, tokenizer, *helpers, runner.vocabulary, capacity.context)

    @asynccontextmanager
    async def listening(self, listener: socket.socket) -> AsyncIterator[str]:
        """Serves inside the block, and gives the address."""
        host, port = listener.getsockname()[:2]
        settings, loopback = self.settings, is_loopback(host)
        if not loopback and not settings.access.api_keys:
            log.warning("Anyone who can reach this machine can use the model. Pass --api-key.")
        scheduler = Scheduler(self.runner, self.drafter)
        worker = Worker(scheduler, asyncio.get_running_loop().call_soon_threadsafe)
        most_requests = self.runner.capacity.slots + settings.queue
        exchanges = Exchanges(self.served, worker, most_requests)
        routes = Routes(self.served, exchanges, settings.access, loopback)
        # A handler is cancelled when its client leaves, which frees the slot.
        http = web.AppRunner(
            routes.application(),
            handler_cancellation=True,
            logger=log,
            access_log=None,
            shutdown_timeout=1,
            keepalive_timeout=IDLE_SECONDS,
        )
        try:
            await http.setup()
            await web.SockSite(http, listener, backlog=1024).start()
            yield f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        finally:
            await exchanges.drain(settings.grace_seconds)
            await http.cleanup()
            worker.close()

    def run(self, listener: socket.socket) -> None:
        """Until SIGTERM or Ctrl-C."""
        _allow_many_files()
        gc.collect()
        gc.freeze()  # Or each full collection would pause all replies to walk the plans.
        asyncio.run(self._run(listener))

    async def _run(self, listener: socket.socket) -> None:
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            with suppress(NotImplementedError):  # On Windows, Ctrl-C cancels this task.
                asyncio.get_running_loop().add_signal_handler(number, stop.set)
        async with self.listening(listener) as url:
            log.info("Ready: %s is at %s/v1, and its chat page at %s/", self.served.name, url, url)
            await stop.wait()
            log.info("Shutting down.")
