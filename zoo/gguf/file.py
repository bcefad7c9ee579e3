"""Opens a GGUF file, or the parts of a split one, and checks its settings and its tensors."""

import os
import re
import reprlib
import struct
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGUFValueType
from numpy.typing import NDArray

from zoo.base.errors import ZooError

MAX_ENTRIES = 2**16  # of settings, and of tensors
MAX_LIST = 2**22  # items in one setting
MAX_TEXT_BYTES = 2**26

_MAGIC = b"GGUF"
_START = struct.Struct("<4sIQQ")  # magic, version, tensors, settings
_LIST = struct.Struct("<IQ")  # the items' type and number
_LENGTH = struct.Struct("<Q")
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_REQUIRED: Any = object()


class GGUFFile:
    """The tensors' bytes stay on the disk until they are read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.tensors: dict[str, gguf.ReaderTensor] = {}
        self._homes: dict[str, Path] = {}
        self._settings: dict[str, Any] = {}
        for part in _list_parts(path):
            reader = _open(part)
            self._settings = reader.settings | self._settings
            self.tensors |= {tensor.name: tensor for tensor in reader.tensors}
            self._homes |= {tensor.name: part for tensor in reader.tensors}
        if self.get("split.tensors.count", int, len(self.tensors)) != len(self.tensors):
            raise ZooError(
                f"{path} is one part of a split model. Put all the parts in one folder, under "
                "their own names, such as NAME-00001-of-00002.gguf."
            )

    def get(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        value = self._settings.get(key)
        if value is None and default is not _REQUIRED:
            return default
        if type(value) is not kind:
            found = "is missing" if value is None else f"is {reprlib.repr(value)}"
            raise self.error(f"its {key} {found}, and must be of the type {kind.__name__}")
        return value

    def get_list(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        items = self.get(key, list, default)
        if items and type(items[0]) is not kind:
            raise self.error(f"its {key} must be a list of the type {kind.__name__}")
        return items

    def settings_under(self, prefix: str) -> dict[str, Any]:
        """Those whose keys have this first part, by the rest of their keys."""
        parted = ((key.partition("."), value) for key, value in self._settings.items())
        return {rest: value for (first, _, rest), value in parted if first == prefix}

    def shape(self, name: str) -> tuple[int, ...]:
        """With the rows first. The file lists the sizes the other way round."""
        return tuple(reversed(self.tensors[name].shape.tolist()))

    def read_rows(self, name: str) -> NDArray[np.uint8]:
        """The bytes of each row. A copy, because pages that are mapped would stay in memory."""
        tensor = self.tensors[name]
        content = np.fromfile(self._homes[name], np.uint8, tensor.n_bytes, "", tensor.data_offset)
        return content.reshape(*self.shape(name)[:-1], -1)

    def error(self, problem: str) -> ZooError:
        return ZooError(f"{self.path} cannot be used: {problem}. Download or convert it again.")


def is_gguf(path: Path) -> bool:
    """By its name, or by its content, since Ollama's files have no suffix."""
    if path.suffix.lower() == ".gguf":
        return not os.path.isdir(path)
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def _list_parts(path: Path) -> list[Path]:
    """Each file of the model, when llama-gguf-split has made several."""
    if not (found := _PART.fullmatch(path.name)) or not (count := int(found[2])):
        return [path]
    return [path.with_name(f"{found[1]}-{n + 1:05d}-of-{count:05d}.gguf") for n in range(count)]


def _open(path: Path) -> "_Reader":
    try:
        with path.open("rb") as file:
            start = file.read(_START.size)
    except OSError as error:
        raise ZooError(
            f"cannot read {path}: {error.strerror}. Copy it in, or download the model again."
        ) from error
    if start.startswith(b"version https://"):
        raise ZooError(f"{path} is a Git LFS pointer. Run `git lfs pull` there.")
    if not start.startswith(_MAGIC):
        raise ZooError(f"{path} is not a GGUF file. Download it again.")
    try:
        _, version, tensors, settings = _START.unpack(start)
        if version not in gguf.READER_SUPPORTED_VERSIONS:
            found = "is big-endian" if version % 2**16 == 0 else f"has the GGUF version {version}"
            raise ZooError(
                f"{path} {found}, and only little-endian files of the versions 2 and 3 are read. "
                "Convert the model again."
            )
        if max(tensors, settings) > MAX_ENTRIES:
            raise ValueError(f"it lists more than {MAX_ENTRIES:,} tensors or settings")
        with np.errstate(over="raise"):
            return _Reader(path)
    except (ValueError, LookupError, ArithmeticError, struct.error) as error:
        raise ZooError(f"{path} is truncated or damaged ({error}). Download it again.") from error


class _Reader(gguf.GGUFReader):
    """The library's reader believes every length, and makes arrays for each item of a list, which
    takes many seconds for a vocabulary. This one checks the lengths and reads lists whole."""

    def __init__(self, path: Path) -> None:
        self._lists: list[list[Any]] = []
        super().__init__(path)
        lists = iter(self._lists)
        self.settings = {
            key: next(lists) if field.types == [GGUFValueType.ARRAY] else field.contents()
            for key, field in self.fields.items()
        }

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if offset + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise ValueError(f"it ends early, after {len(self.data):,} bytes")
        return np.frombuffer(self.data, dtype, int(count), offset)

    def _get_str(self, offset: int) -> Any:
        if self._get(offset, np.uint64)[0] > MAX_TEXT_BYTES:
            raise ValueError(f"a text in it is over the limit of {MAX_TEXT_BYTES:,} bytes")
        return super()._get_str(offset)

    def _get_tensor_info_field(self, orig_offs: int) -> gguf.ReaderField:
        field = super()._get_tensor_info_field(orig_offs)
        sizes = field.parts[3]
        if not 1 <= len(sizes) <= 4 or not sizes.all():
            raise ValueError(f"the tensor {reprlib.repr(field.name)} has no valid shape")
        return field

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        number, count = _LIST.unpack(self._get(orig_offs, np.uint8, _LIST.size))
        kind, start = GGUFValueType(number), orig_offs + _LIST.size
        if kind == GGUFValueType.ARRAY or count > MAX_LIST:
            raise ValueError(f"a list in it is nested, or has more than {MAX_LIST:,} items")
        if kind == GGUFValueType.STRING:
            items, end = self._get_texts(start, count)
        else:
            numbers = self._get(start, self.gguf_scalar_to_np[kind], count)
            items, end = numbers.tolist(), start + numbers.nbytes
        self._lists.append(items)
        return end - orig_offs, [], [], [GGUFValueType.ARRAY]

    def _get_texts(self, offset: int, count: int) -> tuple[list[str], int]:
        content, texts = self.data.data, []
        for _ in range(count):
            if (start := offset + _LENGTH.size) <= len(content):
                offset = start + _LENGTH.unpack_from(content, offset)[0]
            if not start <= offset <= min(len(content), start + MAX_TEXT_BYTES):
                raise ValueError(f"it ends early, after {len(content):,} bytes")
            texts.append(str(content[start:offset], "utf-8"))
        return texts, offset
