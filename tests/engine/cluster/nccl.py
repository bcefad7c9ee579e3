"""A stand-in for NCCL, whose ranks meet in a folder. It keeps the rules of NCCL's user guide.

As there, an exchange that some rank does not join, or joins with other arguments, never ends until
the communicator is aborted. A call takes effect only after the caller has polled for it.
"""

import contextlib
import ctypes
import functools
import pickle
import secrets
import threading
import time
from collections import Counter
from pathlib import Path

import ml_dtypes
import numpy as np

from engine.targets.nvidia.runtime import nccl
from tests.engine.cluster.driver import Functions, give, require

CUDA_ERROR, SYSTEM_ERROR, REMOTE_ERROR, IN_PROGRESS = 1, 2, 6, 7
ERRORS = {
    CUDA_ERROR: b"unhandled cuda error",
    SYSTEM_ERROR: b"unhandled system error",
    REMOTE_ERROR: b"remote process exited or there was a network error",
}
DTYPES = {1: "u1", 2: "i4", 4: "i8", 6: "f2", 7: "f4", 8: "f8", 9: ml_dtypes.bfloat16}


class Communicator:
    def __init__(self, folder, rank, count, card):
        self.folder, self.rank, self.count, self.card = folder, rank, count, card
        self.error, self.is_aborted, self.is_joined = 0, False, False
        self.unqueued, self.polls, self.turns = [], 0, Counter()
        self.user = threading.Lock()

    def post(self, name, content):
        (scratch := self.folder / secrets.token_hex(8)).write_bytes(pickle.dumps(content))
        scratch.rename(self.folder / name)

    def fetch(self, name, signature):
        """None after an abort."""
        while not self.is_aborted:
            with contextlib.suppress(FileNotFoundError):
                theirs, values = pickle.loads((self.folder / name).read_bytes())
                if theirs == signature:
                    return values
            time.sleep(0.001)
        return None

    def turn(self, kind):
        self.turns[kind] += 1
        return f"{kind} {self.turns[kind]}"


class Nccl:
    """`faults` has, by card: set-up or network, which may be silent; hidden cards; endless
    abort; or bits."""

    def __init__(self, cuda, folder, faults):
        self._cuda, self._folder, self.faults = cuda, Path(folder), faults
        self._own, self.communicators, self._streams = threading.local(), {}, {}

    def ncclGetVersion(self, version):
        give(version, 22703)

    def ncclGetErrorString(self, status):
        return ERRORS[status]

    def ncclGetLastError(self, communicator):
        return b"as the stand-in was told"

    def ncclGetUniqueId(self, identity):
        identity._obj.internal[:16] = secrets.token_hex(8).encode()

    def ncclCommInitRankConfig(self, handle, count, identity, rank, config):
        config, card = config._obj, self._cuda.card
        require(config.magic == 0xCAFEBEEF, "a config is made by NCCL_CONFIG_INITIALIZER")
        require(config.size == ctypes.sizeof(config), "a config has its size")
        require(config.blocking == 0, "only a communicator that does not block may be aborted")
        (folder := self._folder / bytes(identity)[:16].decode()).mkdir(parents=True, exist_ok=True)
        require(not list(folder.glob(f"member *:{card}")), "no card is two ranks")
        made = Communicator(folder, rank, count, card)
        self.communicators[id(made)] = made
        give(handle, id(made))
        if self.faults.get(card) == "set-up":
            made.error = SYSTEM_ERROR
        elif self.faults.get(card) != "silent set-up":
            made.post(f"member {rank}:{card}", None)
        return IN_PROGRESS

    @contextlib.contextmanager
    def _using(self, handle):
        communicator = self.communicators[handle.value]
        require(not communicator.is_aborted, "a communicator is not used after its abort")
        require(communicator.user.acquire(blocking=False), "one thread at a time")
        try:
            yield communicator
        finally:
            communicator.user.release()

    def ncclCommGetAsyncError(self, handle, state):
        with self._using(handle) as own:
            members = [] if own.is_joined else list(own.folder.glob("member *"))
            own.is_joined |= len(members) == own.count
            own.polls += 1
            if own.unqueued and own.polls > 1:
                self._queue(own)
            give(state, own.error or IN_PROGRESS * bool(own.unqueued or not own.is_joined))

    def ncclCommAbort(self, handle):
        with self._using(handle) as communicator:
            while self.faults.get(communicator.card) == "endless abort":
                time.sleep(1)
            communicator.is_aborted = True

    def ncclGroupStart(self):
        require(getattr(self._own, "group", None) is None, "groups are ended")
        self._own.group = []

    def ncclGroupEnd(self):
        group, self._own.group = self._own.group, None
        for communicator, *call in group:
            communicator.unqueued.append(call)
            communicator.polls = 0
        return IN_PROGRESS * bool(group)

    def _add(self, handle, stream, make):
        """`make` gives the two halves of the work: what never waits, and what does."""
        with self._using(handle) as own:
            require(self._own.group is not None, "sends and receives are in one group")
            require(own.is_joined and not own.unqueued, "a call waits until the last has succeeded")
            require(self._cuda.card == own.card, "the communicator's card is the current one")
            is_ordered = self._streams.setdefault(own.card, stream) == stream
            require(is_ordered, "a card's communicators do not run side by side")
            self._own.group.append((own, self._cuda.stream(stream), *make(own)))

    def _queue(self, own):
        calls, own.unqueued = own.unqueued, []
        fault = self.faults.get(own.card, "")
        if len(self._cuda.cards) == 1 and own.count > 1 and fault == "hidden cards":
            own.error = CUDA_ERROR
        elif fault == "network":
            own.error = REMOTE_ERROR
        if own.error or fault in ("silent network", "endless abort"):
            calls[0][0].add(lambda: own.fetch("nothing", None))
            return
        for half in (1, 2):
            for call in calls:
                call[0].add(call[half])

    def _collective(self, name, places, counts, dtype, handle, stream, combine):
        def make(own):
            kind, turn = np.dtype(DTYPES[dtype]), own.turn("collective")
            sent, received = (
                self._cuda.bytes_at(place, count(own) * kind.itemsize, own.card).view(kind)
                for place, count in zip(places, counts, strict=True)
            )
            signature = name, len(sent), dtype

            def finish():
                parts = [own.fetch(f"{turn} of {rank}", signature) for rank in range(own.count)]
                if not own.is_aborted:
                    received[:] = combine(np.stack(parts), own.rank)
                    received.view(np.uint8)[-1] ^= self.faults.get(own.card) == "bits"

            return lambda: own.post(f"{turn} of {own.rank}", (signature, sent)), finish

        self._add(handle, stream, make)

    def ncclAllReduce(self, sent, received, count, dtype, operation, handle, stream):
        require(operation == 0, "only sums")
        given = (sent, received), [lambda _: count] * 2, dtype, handle, stream
        self._collective("all-reduce", *given, lambda parts, rank: parts.sum(0))

    def ncclReduceScatter(self, sent, received, count, dtype, operation, handle, stream):
        require(operation == 0, "only sums")
        counts = lambda own: count * own.count, lambda _: count
        given = (sent, received), counts, dtype, handle, stream
        self._collective("scatter", *given, lambda x, rank: x.sum(0).reshape(-1, count)[rank])

    def ncclAllGather(self, sent, received, count, dtype, handle, stream):
        counts = lambda _: count, lambda own: count * own.count
        given = (sent, received), counts, dtype, handle, stream
        self._collective("all-gather", *given, lambda parts, rank: parts.ravel())

    def ncclSend(self, sent, count, dtype, peer, handle, stream):
        def make(own):
            name, values = (
                own.turn(f"{own.rank} to {peer}"),
                self._cuda.bytes_at(sent, count, own.card),
            )
            return lambda: own.post(name, (count, values)), lambda: None

        self._add(handle, stream, make)

    def ncclRecv(self, received, count, dtype, peer, handle, stream):
        def make(own):
            name = own.turn(f"{peer} to {own.rank}")
            place = self._cuda.bytes_at(received, count, own.card)

            def finish():
                if (values := own.fetch(name, count)) is not None:
                    place[:] = values

            return lambda: None, finish

        self._add(handle, stream, make)


def install(cuda, folder, faults, patch=setattr):
    """With no `folder`, NCCL is not installed."""

    def open_library():
        if folder is None:
            raise OSError("libnccl.so.2: cannot open shared object file")
        return Functions(library)

    library = Nccl(cuda, folder or "", faults)
    patch(nccl, "_open", open_library)
    patch(nccl, "library", functools.cache(nccl.library.__wrapped__))
    return library
