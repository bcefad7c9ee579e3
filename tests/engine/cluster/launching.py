"""Starts a script's ranks on this host, as torchrun's variables describe them."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from typing import NamedTuple

# Each rank sees the `cards` of a stand-in, and has NCCL if `folder` is one.
ON_CARDS = """
import os
from tests.engine.cluster import driver, nccl
rank = int(os.environ.get("RANK", 0))
library = nccl.install(driver.install({cards}), {folder}, {faults})
"""


class Ended(NamedTuple):
    codes: list[int]
    out: str  # of all ranks, in their order
    err: str


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def launch(count, script, *arguments, absent=(), frozen=(), **variables):
    """The `absent` ranks are not started, and the `frozen` are killed once the rest have ended."""
    job = {"WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    job |= variables
    command, started = [sys.executable, "-c", script, *map(str, arguments)], {}
    with ExitStack() as stack:
        for rank in sorted(set(range(count)) - set(absent)):
            out, err = (stack.enter_context(tempfile.TemporaryFile("w+")) for _ in "oe")
            own = {name: str(value) for name, value in {**job, "RANK": rank}.items()}
            process = subprocess.Popen(command, env=os.environ | own, stdout=out, stderr=err)
            stack.callback(process.wait)
            stack.callback(process.kill)
            started[rank] = process, out, err
        codes = [each[0].wait(900) for rank, each in started.items() if rank not in frozen]
        texts = ("".join(_read(each[stream]) for each in started.values()) for stream in (1, 2))
        return Ended(codes, *texts)


def _read(file):
    file.seek(0)
    return file.read()
