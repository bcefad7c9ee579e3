"""Generators: a seed and a count of draws, from which each random operation gets one key."""

from __future__ import annotations

import operator
import os
import threading
from typing import TYPE_CHECKING

import numpy as np

from engine.base.dtypes import int64, represent, uint8
from engine.base.errors import ShapeError
from engine.frontend import attributes
from engine.frontend.attributes import DeviceLike
from engine.frontend.ops import creation
from engine.frontend.tracing import forbid, guard

if TYPE_CHECKING:
    from engine.frontend.tensor import Tensor

_MASK = (1 << 64) - 1
_GOLDEN = 0x9E3779B97F4A7C15
_DEFAULT_SEED = 67280421310721  # PyTorch's
_STATE_BYTES = 16
_drawing = threading.Lock()


def _mixed(value: int) -> int:
    """SplitMix64's finalizer: a bijection under which near values land far apart."""
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK
    return value ^ value >> 31


class Generator:
    """A stream of random numbers. It serves every device, with the same numbers on each."""

    def __init__(self, device: DeviceLike = "cpu") -> None:
        forbid("making a generator", "make it outside")
        self.device = attributes.device("cpu" if device is None else device)
        self._seed, self._draws = _DEFAULT_SEED, 0

    def _calls(self) -> list[object]:
        """For `jit`, which asks for new keys on each replay."""
        return []

    def manual_seed(self, seed: int) -> Generator:
        forbid("seeding", "seed before the call")
        self._seed, self._draws = operator.index(seed) & _MASK, 0
        return self

    def seed(self) -> int:
        """Take a seed from the operating system, and return it."""
        return self.manual_seed(int.from_bytes(os.urandom(8), "little"))._seed

    def initial_seed(self) -> int:
        return guard(lambda: self._seed)

    def next_key(self) -> int:
        with _drawing:
            self._draws += 1
            key = _mixed(_mixed(self._seed) + self._draws * _GOLDEN & _MASK)
        return int(represent(key, int64))

    def get_state(self) -> Tensor:
        forbid("saving a generator's state", "save it outside")
        words = np.array([self._seed, self._draws], "<u8")
        return creation.tensor(words.view(np.uint8), device="cpu")

    def set_state(self, new_state: Tensor) -> Generator:
        forbid("restoring a generator's state", "restore it before the call")
        if new_state._dtype is not uint8 or new_state._shape != (_STATE_BYTES,):
            raise ShapeError(
                f"a generator's state is {_STATE_BYTES} bytes of uint8, but got {new_state._dtype} "
                f"{list(new_state._shape)}; pass what get_state returned"
            )
        self._seed, self._draws = new_state.clone().numpy().view("<u8").tolist()
        return self


default_generator = Generator()
default_generator.seed()


def manual_seed(seed: int) -> Generator:
    return default_generator.manual_seed(seed)


def seed() -> int:
    return default_generator.seed()


def initial_seed() -> int:
    return default_generator.initial_seed()


def get_rng_state() -> Tensor:
    return default_generator.get_state()


def set_rng_state(new_state: Tensor) -> None:
    default_generator.set_state(new_state)
