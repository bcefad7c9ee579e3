"""Reads text files as people save them: any Unicode encoding, any line ending."""

import codecs
import re
from pathlib import Path

from zoo.errors import ZooError

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path, limit: int) -> str:
    """The file's text, with LF line ends. A file of more than `limit` bytes is refused."""
    try:
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise ZooError(f"cannot read {path}: {error.strerror}.") from error
    if len(content) > limit:
        raise ZooError(f"{path} is larger than the limit of {limit:,} bytes. Is it the right file?")
    return decode_text(content, path)


def decode_text(content: bytes, source: object) -> str:
    try:
        text = content.decode(unicode_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ZooError(
            f"{source}, line {line}: not Unicode text. Save the file as UTF-8."
        ) from error
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def printable(text: str) -> str:
    """With control characters spelt out, so that they cannot steer a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: f"\\x{ord(found[0]):02x}", text)


def unicode_encoding(content: bytes) -> str:
    for mark, encoding in _MARKS:
        if content.startswith(mark):
            return encoding
    if b"\0" in content[:2]:  # UTF-16 with no mark: half of an ASCII character is zero.
        return "utf-16-be" if content[0] == 0 else "utf-16-le"
    return "utf-8"
