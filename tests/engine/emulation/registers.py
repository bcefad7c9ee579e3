"""Giving each value and variable of a kernel its slot in a warp's list of registers."""

import numpy as np

from engine.base.dtypes import encode
from tests.engine.emulation.machine import WARP


class Registers:
    def __init__(self):
        self.initial = []  # constants are here from the start
        self._slots = {}

    def slot(self, value):
        if (literal := getattr(value, "literal", None)) is not None:
            return self.constant(literal, value.dtype, value.lanes)
        if value.number not in self._slots:
            self._add(value.number, None)
        return self._slots[value.number]

    def constant(self, literal, dtype, lanes=1):
        if (key := (repr(literal), dtype, lanes)) not in self._slots:
            numbers = encode(np.array(literal, object), dtype)
            self._add(key, np.broadcast_to(numbers, (WARP, lanes)).copy())
        return self._slots[key]

    def _add(self, key, content):
        self._slots[key] = len(self.initial)
        self.initial.append(content)
