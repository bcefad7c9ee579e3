"""Parsing an instruction's operands, and moving lists of 32-bit registers as one array."""

import re
from typing import NamedTuple

import numpy as np

from engine.base.dtypes import DType, int64
from tests.engine.emulation.machine import WARP
from tests.engine.emulation.memory import Fault


class Register(NamedTuple):
    slot: int
    dtype: DType
    literal: int | None  # of an immediate or a constant


def parse(text, named, registers):
    """Braces and brackets give lists, and the sink `_` gives None. `a|b` is two operands."""
    lists = [[]]
    for token in re.findall(r"[][{}]|[^][{}\s,|]+", text):
        if token in "[{":
            lists.append([])
        elif token in "]}":
            inner = lists.pop()
            lists[-1].append(inner)
        elif token == "_":
            lists[-1].append(None)
        elif re.fullmatch(r"\$\d+", token) and int(token[1:]) < len(named):
            lists[-1].append(named[int(token[1:])])
        elif re.fullmatch(r"-?\d+|0x[0-9a-fA-F]+", token):
            number = int(token, 0)
            lists[-1].append(Register(registers.constant(number, int64), int64, number))
        else:
            raise Fault(f"unknown PTX: the operand {token!r} in {text!r}")
    return lists[0]


class Words:
    """A list of 32-bit registers, which must be `count` long."""

    def __init__(self, operands, count):
        operands = operands if isinstance(operands, list) else [operands]
        dtypes = [x.dtype for x in operands]
        if len(dtypes) != count or any(dtype.itemsize != 4 for dtype in dtypes):
            raise Fault(f"expected {count} registers of 32 bits, but got {dtypes}")
        self.slots, self._storages = [x.slot for x in operands], [x.storage for x in dtypes]
        self._alike = len(set(dtypes)) == 1

    def read(self, registers, storage):
        """Flat, in the order [register, lane, element in the register]."""
        return np.frombuffer(b"".join([registers[slot] for slot in self.slots]), storage)

    def write(self, registers, data):
        """The reverse of `read`. The registers are views of `data`."""
        rows = data.reshape(-1).view(self._storages[0]).reshape(-1, WARP, 1)
        if not self._alike:
            rows = map(np.ndarray.view, rows, self._storages)
        for slot, row in zip(self.slots, rows, strict=True):
            registers[slot] = row
