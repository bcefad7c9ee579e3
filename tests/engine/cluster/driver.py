"""A stand-in for the CUDA driver. Its memory is the host's, and its kernels are the CPU's.

It keeps the manual's rules: a call needs its context current, and a stream runs its work later, in
order, on a thread of its own. New memory is NaN, so work that does not wait for its input shows.
"""

import ctypes
import itertools
import queue
import threading
from dataclasses import replace

import numpy as np

from engine.runtime.device import Device, Executable
from engine.targets import cpu, nvidia
from engine.targets.cpu.runtime.device import CpuExecutable
from engine.targets.nvidia import runtime
from engine.targets.nvidia.runtime.device import CudaDevice
from engine.targets.nvidia.runtime.driver import Driver

NOT_READY = 600
ATTRIBUTES = {16: 132, 75: 9, 76: 0, 97: 227 << 10}
_kernels = threading.Lock()  # they share the CPU's pool


class BrokenRule(AssertionError):
    pass


broken = []  # also those that the engine caught


def require(condition, rule):
    if not condition:
        broken.append(rule)
        raise BrokenRule(rule)


def give(reference, value):
    reference._obj.value = value


class Stream:
    def __init__(self, card):
        self.card, self._work = card, queue.SimpleQueue()
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self):
        while True:
            self._work.get()()

    def add(self, work):
        self._work.put(work)

    def mark(self):
        self.add((reached := threading.Event()).set)
        return reached


class Functions:
    """What `ctypes.CDLL` is to the engine: functions that take attributes, and give a status."""

    def __init__(self, library):
        self._library = library

    def __getattr__(self, name):
        method = getattr(self._library, name)

        def function(*given):
            require(len(given) == len(getattr(function, "argtypes", given)), f"{name}'s signature")
            return method(*given) or 0

        setattr(self, name, function)
        return function


class Cuda:
    """`cards` are the numbers, in the whole cluster, of those that this process sees."""

    def __init__(self, cards):
        self.cards, self._own = cards, threading.local()
        self._handles, self._numbers = {}, itertools.count(1000)
        self.opened = set()  # the cards with a context, which takes their memory
        self._blocks = {}  # by address: the array, and its card

    @property
    def _contexts(self):
        return vars(self._own).setdefault("contexts", [])

    @property
    def card(self):
        require(self._contexts, "a call needs a current context")
        return self._contexts[-1] - 1

    def _new(self, reference, thing):
        give(reference, number := next(self._numbers))
        self._handles[number] = thing

    def stream(self, handle):
        require(self._handles[handle].card == self.card, "a stream is of the current context")
        return self._handles[handle]

    def bytes_at(self, address, nbytes, card):
        for start, (block, owner) in list(self._blocks.items()):
            if start <= address and address + nbytes <= start + len(block) and owner == card:
                return block[address - start :][:nbytes]
        return require(False, "a buffer lies within an allocation on its card")

    def cuInit(self, flags):
        pass

    def cuDriverGetVersion(self, version):
        give(version, 12080)

    def cuDeviceGetCount(self, count):
        give(count, len(self.cards))

    def cuDeviceGet(self, card, index):
        give(card, self.cards[index])

    def cuDeviceGetName(self, text, length, card):
        text.value = b"Stand-in"

    def cuDeviceGetUuid_v2(self, text, card):
        text.value = b"card %d" % card

    def cuDeviceGetAttribute(self, value, attribute, card):
        give(value, ATTRIBUTES.get(attribute, 0))

    def cuDevicePrimaryCtxRetain(self, context, card):
        self.opened.add(card)
        give(context, card + 1)

    def cuCtxPushCurrent_v2(self, context):
        self._contexts.append(context)

    def cuCtxPopCurrent_v2(self, context):
        self._contexts.pop()

    def cuCtxEnablePeerAccess(self, other, flags):
        pass

    def cuMemGetInfo_v2(self, free, total):
        give(free, 1 << 30)
        give(total, 1 << 30)

    def cuMemAlloc_v2(self, address, nbytes):
        block = np.full(nbytes + 256, 0xFF, np.uint8)
        block = block[-block.ctypes.data % 256 :][:nbytes]
        self._blocks[block.ctypes.data] = block, self.card
        give(address, block.ctypes.data)

    def cuMemHostAlloc(self, address, nbytes, flags):
        self.cuMemAlloc_v2(address, nbytes)

    def cuMemFree_v2(self, address):
        self._blocks[address][0][:] = 0xFF

    def cuStreamCreate(self, stream, flags):
        self._new(stream, Stream(self.card))

    def cuStreamSynchronize(self, stream):
        self.stream(stream).mark().wait()

    def cuEventCreate(self, event, flags):
        (done := threading.Event()).set()
        self._new(event, [done, self.card])

    def cuEventRecord(self, event, stream):
        require(self._handles[event][1] == self.card, "an event is recorded in its own context")
        self._handles[event][0] = self.stream(stream).mark()

    def cuEventQuery(self, event):
        return 0 if self._handles[event][0].is_set() else NOT_READY

    def cuEventSynchronize(self, event):
        self._handles[event][0].wait()

    def cuStreamWaitEvent(self, stream, event, flags):
        self.stream(stream).add(self._handles[event][0].wait)

    def cuMemcpyHtoDAsync_v2(self, to, source, nbytes, stream):
        self.stream(stream).add(lambda: ctypes.memmove(to, source, nbytes))

    cuMemcpyDtoHAsync_v2 = cuMemcpyDtoDAsync_v2 = cuMemcpyHtoDAsync_v2

    def cuMemcpyPeerAsync(self, to, context, source, other, nbytes, stream):
        self.cuMemcpyHtoDAsync_v2(to, source, nbytes, stream)


class _Queued(Executable):
    def __init__(self, card, plan):
        self._card, self._kernels = card, CpuExecutable(plan)

    def run(self, slots, workspace):
        *given, room = (self._card.host.borrow(x.handle, 0, None) for x in (*slots, workspace))

        def work():
            with _kernels:
                self._kernels.run(given, room)

        with self._card.context:
            self._card.cuda.stream(self._card.context.stream).add(work)

    def run_timed(self, slots, workspace):
        raise NotImplementedError


class Card(CudaDevice):
    """The engine's own, but for its kernels."""

    preload = Device.preload

    def __init__(self, name, index, cuda):
        super().__init__(name, index, Driver(Functions(cuda)))
        self.cuda, self.host = cuda, cpu.BACKEND.open_device("cpu", 0)
        self.target = self.host.target

    def load(self, plan):
        return _Queued(self, plan)


def install(cards, patch=setattr):
    """A device that has been opened stays what it is, so use names that are new."""
    cuda = Cuda(cards)
    patch(runtime, "load_driver", lambda: Driver(Functions(cuda)))
    backend = replace(
        cpu.BACKEND,
        count=runtime.count,
        open_device=lambda name, index: Card(name, index, cuda),
        connect=nvidia.BACKEND.connect,
    )
    patch(nvidia, "BACKEND", backend)
    return cuda
