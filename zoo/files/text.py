"""Reads text as people save it: in any usual encoding, with any line ending, gzipped or not."""

import codecs
import gzip
import io
import logging
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from zoo.base.errors import ZooError

BLOCK_CHARACTERS = 1 << 16
HEAD_BYTES = 1 << 20
STRETCH_BYTES = 1 << 16  # From the first that is not plain ASCII. They decide the encoding.
_LEAD_BYTES = 64  # Before that one, so that a lone accent is seen among its words.

_GZIP_MARK = b"\x1f\x8b"
# UTF-16 and UTF-32 with no mark begin with a NUL, or with a letter and a NUL.
_NOT_PLAIN = re.compile(rb"[\x80-\xff]|\A.?\0", re.DOTALL)

# Formats that hold text or rows, but that are not read, by their first bytes.
DATA_FORMATS = {
    b"PAR1\x15": "Parquet",
    b"ARROW1\0": "Arrow",
    b"\xff\xff\xff\xff": "Arrow",
    b"SQLite format 3\0": "an SQLite database",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    b"\xfd7zXZ\0": "compressed with xz",
    **{b"BZh%d1AY" % level: "compressed with bzip2" for level in range(1, 10)},
    b"version https://git-lfs": "a Git LFS pointer, which `git lfs pull` replaces",
}
DOCUMENT_FORMATS = {
    b"%PDF-": "a PDF",
    b"{\\rtf": "rich text (RTF)",
    b"PK\x03\x04": "a zip archive, or a file of Excel or Word",
    b"\xd0\xcf\x11\xe0": "an old file of Excel or Word",
}

log = logging.getLogger(__name__)
_announced: set[tuple[str, str]] = set()  # Files and their encodings. A file is read many times.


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
    head = _peek(path, HEAD_BYTES)
    return head.decode(_encoding(head), "replace").lstrip("\ufeff").lstrip()


def first_line(path: Path) -> str:
    return re.split("[\r\n]", read_head(path), maxsplit=1)[0]


def other_format(path: Path) -> str:
    """What the file is, if it is not text."""
    head = _peek(path, 4096)
    for start, name in (DATA_FORMATS | DOCUMENT_FORMATS).items():
        if head.removeprefix(codecs.BOM_UTF8).startswith(start):
            return name
    if b"\0" not in head:
        return ""
    text = head.decode(_encoding(head), "replace")
    is_odd = len(re.findall("[\0-\x08\ufffd]", text)) > len(text) / 20
    return "binary" if "\0" in text and is_odd else ""


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """The file's bytes, unpacked if they are gzipped."""
    try:
        with path.open("rb") as file:
            yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == _GZIP_MARK else file
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise ZooError(f"cannot read {path}: {cause}.") from error


def _peek(path: Path, size: int) -> bytes:
    with _opened(path) as file:
        return bytes(file.read(size))


def _decode(file: Any, source: object, size: int) -> Iterator[str]:
    """In blocks of `size`, less any byte-order mark and NULs."""
    waiting, mark = "", "\ufeff"
    for text, is_last in _decoded_chunks(file, source):
        waiting += text
        while len(waiting) >= size or (is_last and waiting):
            block, waiting, mark = waiting[:size].lstrip(mark), waiting[size:], ""
            if kept := block.replace("\0", ""):  # Fixed-width exports pad with NUL.
                yield kept


def _decoded_chunks(file: Any, source: object) -> Iterator[tuple[str, bool]]:
    """With LF line ends. While the text is plain ASCII, its encoding need not be known."""
    line_ends, line = io.IncrementalNewlineDecoder(None, translate=True), 1
    decoder, is_first, is_last = None, True, False
    while not is_last:
        chunk = file.read(STRETCH_BYTES)
        if decoder is None and (not chunk.isascii() or (is_first and b"\0" in chunk[:2])):
            chunk += file.read(STRETCH_BYTES)
            encoding = _encoding(chunk)
            reading = os.path.abspath(str(source)), encoding
            if not encoding.lower().startswith("utf") and reading not in _announced:
                _announced.add(reading)
                log.warning("%s is not UTF-8. Reading it as %s.", source, encoding)
            decoder = codecs.getincrementaldecoder(encoding)()
        is_first, is_last = False, not chunk
        try:
            text = decoder.decode(chunk, is_last) if decoder else chunk.decode("ascii")
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(error.encoding, "ignore")
            line += line_ends.decode(before, final=True).count("\n")
            raise ZooError(
                f"{source}, line {line}: not Unicode text, or not in the encoding of the lines "
                "before it. Save the file as UTF-8."
            ) from error
        text = line_ends.decode(text, is_last)
        line += text.count("\n")
        yield text, is_last


def _encoding(content: bytes) -> str:
    """By the first stretch that is not plain ASCII. What is not text fails later, as UTF-8."""
    if not (found := _NOT_PLAIN.search(content)):
        return "utf-8"
    stretch = content[max(found.start() - _LEAD_BYTES, 0) :][:STRETCH_BYTES]
    if _is_meant_as_utf8(stretch):
        return "utf-8"
    import chardet  # Slow to import, and seldom needed.

    era = chardet.EncodingEra.MODERN_WEB
    return chardet.detect(stretch, encoding_era=era, prefer_superset=True)["encoding"] or "utf-8"


def _is_meant_as_utf8(stretch: bytes) -> bool:
    """Damaged UTF-8 must stop at its line. For one bad byte, chardet and charset-normalizer pass
    over even a byte-order mark, and name an encoding in which all of it decodes as nonsense."""
    if b"\0" in stretch[:2]:
        return False
    text = stretch.decode("utf-8", "surrogateescape")
    damaged = len(stretch) - len(text.encode("utf-8", "ignore"))
    sound = len(text) - len(text.encode("ascii", "ignore")) - damaged
    return damaged <= sound or stretch.startswith(codecs.BOM_UTF8)
