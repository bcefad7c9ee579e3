"""Reads text as people save it: in any Unicode encoding or Windows-1252, with any line ending."""

import codecs
import gzip
import io
import logging
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from zoo.errors import ZooError

BLOCK_CHARACTERS = 1 << 16
HEAD_BYTES = 1 << 20  # What decides a file's encoding.

_GZIP_MARK = b"\x1f\x8b"
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_OTHER_FORMATS = {
    "%PDF-": "a PDF",
    "{\\rtf": "rich text (RTF)",
    "PAR1\x15": "Parquet",
    "PK\x03\x04": "a zip archive, or a file of Excel or Word",
    "version https://git-lfs": "a Git LFS pointer, which `git lfs pull` replaces",
}

log = logging.getLogger(__name__)


def read_text(path: Path, limit: int) -> str:
    """The whole text. A file of more than `limit` bytes, once unpacked, is refused."""
    content = io.BytesIO()
    with _opened(path) as file:
        stored = path.stat().st_size
        while max(stored, content.tell()) <= limit and (chunk := file.read(HEAD_BYTES)):
            content.write(chunk)
    if max(stored, content.tell()) > limit:
        raise ZooError(f"{path} is larger than the limit of {limit:,} bytes. Is it the right file?")
    return decode_text(content.getvalue(), path)


def decode_text(content: bytes, source: object) -> str:
    return "".join(_decode(io.BytesIO(content), source, BLOCK_CHARACTERS))


def read_blocks(path: Path, size: int = BLOCK_CHARACTERS) -> Iterator[str]:
    """The text of a file of any size, at most `size` characters at a time."""
    with _opened(path) as file:
        yield from _decode(file, path, size)


def read_head(path: Path) -> str:
    """The start of the text, from its first character that is not blank. It may be damaged."""
    return _peek(path, HEAD_BYTES).lstrip("\ufeff").lstrip()


def first_line(path: Path) -> str:
    return re.split("[\r\n]", read_head(path), maxsplit=1)[0]


def other_format(path: Path) -> str:
    """What the file is, if it is not text."""
    text = _peek(path, 4096)
    odd = len(re.findall("[\0-\x08\ufffd]", text))
    unknown = "binary" if "\0" in text and odd > len(text) / 20 else ""
    return next((name for start, name in _OTHER_FORMATS.items() if text.startswith(start)), unknown)


def printable(text: str) -> str:
    """With control characters spelt out, so that they cannot steer a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: f"\\x{ord(found[0]):02x}", text)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """The file's bytes, unpacked if they are gzipped."""
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == _GZIP_MARK else file
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise ZooError(f"cannot read {path}: {cause}.") from error


def _peek(path: Path, size: int) -> str:
    with _opened(path) as file:
        head: bytes = file.read(size)
    return head.decode(_unicode_encoding(head), errors="replace")


def _decode(file: Any, source: object, size: int) -> Iterator[str]:
    """With LF line ends, and with no byte-order mark or NUL."""
    encoding, line = _encoding(file.read(HEAD_BYTES)), 1
    file.seek(0)
    if encoding == "cp1252":
        log.warning("%s is not UTF-8. Reading it as Windows-1252.", source)
    try:
        with io.TextIOWrapper(file, encoding, errors="surrogateescape") as text:
            block = text.read(size).lstrip("\ufeff")
            while block:
                block.encode()  # Bytes that could not be decoded are now lone surrogates.
                if kept := block.replace("\0", ""):  # Fixed-width exports pad with NUL.
                    yield kept
                line, block = line + block.count("\n"), text.read(size)
    except UnicodeError as error:
        if isinstance(error, UnicodeEncodeError):
            line += block.count("\n", 0, error.start)
        raise ZooError(
            f"{source}, line {line}: not Unicode text. Save the file as UTF-8."
        ) from error


def _encoding(head: bytes) -> str:
    """Western text from Windows has few bytes beyond ASCII, and none of them make UTF-8."""
    if (encoding := _unicode_encoding(head)) != "utf-8":
        return encoding
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(head)
    if text.isascii() or re.search("[^\0-\x7f\udc80-\udcff]", text):
        return "utf-8"
    return "cp1252" if len(re.findall("[\udc80-\udcff]", text)) < len(head) / 8 else "utf-8"


def _unicode_encoding(head: bytes) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if b"\0" in head[:2]:  # UTF-16 with no mark: half of an ASCII character is zero.
        return "utf-16-be" if head[0] == 0 else "utf-16-le"
    return "utf-8"
