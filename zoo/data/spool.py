"""A list that lies in a temporary file, so that a large table takes little memory."""

import pickle
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from typing import Any, Self, TypeVar

import numpy as np

from zoo.base.errors import ZooError
from zoo.data.order import Indices

IN_MEMORY_BYTES = 1 << 20

Item = TypeVar("Item")


class Spool(Sequence[Item]):
    """Items are appended first, and read later."""

    def __init__(self, encode: Callable[[Item], bytes], decode: Callable[[bytes], Item]) -> None:
        self._encode, self._decode = encode, decode
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115 (it outlives this)
        self._ends = array("q", [0])
        self._chosen: Indices | None = None
        weakref.finalize(self._ends, self._file.close)  # Those that `take` gives share both.

    @staticmethod
    def of_texts() -> "Spool[str]":
        return Spool(str.encode, bytes.decode)

    @staticmethod
    def of_numbers() -> "Spool[Any]":
        """Each item is an array of int32."""
        return Spool(
            lambda each: np.int32(each).tobytes(), lambda raw: np.frombuffer(raw, np.int32)
        )

    @staticmethod
    def of_objects() -> "Spool[Any]":
        """Only this process writes the file, which has no name."""
        return Spool(pickle.dumps, pickle.loads)

    def extend(self, items: Iterable[Item]) -> None:
        for item in items:
            try:
                self._ends.append(self._ends[-1] + self._file.write(self._encode(item)))
            except OSError as error:
                raise ZooError(
                    f"cannot keep the data's rows in {tempfile.gettempdir()}: {error.strerror}. "
                    "Make room there, or set TMPDIR to another folder."
                ) from error

    def take(self, indices: Indices) -> Self:
        part = copy(self)
        part._chosen = indices if self._chosen is None else self._chosen[indices]
        return part

    def __len__(self) -> int:
        return len(self._ends) - 1 if self._chosen is None else len(self._chosen)

    def __getitem__(self, index: Any) -> Any:
        number = range(len(self))[index]
        if isinstance(number, range):
            return [self[each] for each in number]
        number = number if self._chosen is None else self._chosen[number]
        self._file.seek(start := self._ends[number])
        return self._decode(self._file.read(self._ends[number + 1] - start))

    def __iter__(self) -> Iterator[Item]:
        return map(self.__getitem__, range(len(self)))
