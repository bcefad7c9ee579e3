"""A checker in a process of its own, so that a crash or a hang is a finding like any other."""

import faulthandler
import multiprocessing
import signal
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch

from fuzzing.checking import Checker, Outcome
from fuzzing.program import Program, Setting

_PROGRAMS_PER_PROCESS = 300  # machine code is never unloaded


class Lost(Exception):
    """The process died or did not answer."""


def _serve(connection: Connection, make_checker: Callable[[], Checker]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    faulthandler.enable()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    checker = make_checker()
    connection.send("ready")
    while True:
        try:
            method, arguments = connection.recv()
        except EOFError:
            return
        connection.send(getattr(checker, method)(*arguments))


class Worker:
    def __init__(self, timeout: int, make_checker: Callable[[], Checker] = Checker) -> None:
        self._timeout, self._make_checker = timeout, make_checker
        self._process: Any = None
        self._programs = 0

    def generate(self, seed: int, max_elements: int) -> tuple[Program, tuple[int, int]]:
        self._programs += 1
        if self._programs % _PROGRAMS_PER_PROCESS == 0:
            self.close()
        return self._call("generate", seed, max_elements)

    def check(self, program: Program, setting: Setting) -> Outcome:
        try:
            outcome = self._call("check", program, setting)
        except Lost as error:
            return Outcome(str(error), f"The process {error}.")
        if outcome.symptom.startswith("DeviceError"):  # a GPU's context stays broken after one
            self.close()
        return outcome

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            if self._process is None:
                self._start()
            self._connection.send((method, arguments))
            # Second by second, so that time spent suspended does not count.
            if any(self._connection.poll(1) for _ in range(self._timeout)):
                return self._connection.recv()
            fate = "hung"
        except (EOFError, OSError):
            self._process.join()
            fate = f"died with status {self._process.exitcode}"
        self.close()
        raise Lost(fate)

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(
            target=_serve, args=(theirs, self._make_checker), daemon=True
        )
        self._process.start()
        theirs.close()
        self._connection.recv()

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._connection.close()
            self._process = None
