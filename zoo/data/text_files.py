"""Finds the files of a text data set, and reads them in bounded memory, as people save them."""

import codecs
import gzip
import io
import logging
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import IO

from zoo.data.layout import visible
from zoo.errors import ZooError
from zoo.text import unicode_encoding

PIECE_CHARACTERS = 1 << 16
HEAD_BYTES = 1 << 20  # What decides a file's encoding.
_GZIP_MARK = b"\x1f\x8b"
_NOT_TEXT = re.compile("[\ud800-\udfff]")  # What undecodable bytes are read as.
_LAST_WORD_END = re.compile(r".*[^\W_](?= [^\W_])", re.DOTALL)

log = logging.getLogger(__name__)


def find_files(path: Path, patterns: Sequence[str] = ("*",)) -> list[Path]:
    """The file itself, or the folder's text files that match a pattern, in a fixed order."""
    if os.path.isfile(path):
        if _is_binary(path):
            raise ZooError(f"{path} is not text. Give plain text, JSONL, JSON or CSV, or a folder.")
        return [path]
    if not os.path.isdir(path):
        fault = "is neither a file nor a folder" if os.path.exists(path) else "does not exist"
        raise ZooError(f"{path} {fault}. Pass --data with a file or a folder of text or chats.")
    files: list[Path] = []
    binary: list[Path] = []
    for file in _walk(path):
        if any(fnmatch(file.relative_to(path).as_posix(), pattern) for pattern in patterns):
            (binary if _is_binary(file) else files).append(file)
    if binary:
        log.warning("Skipping %d files that are not text, such as %s.", len(binary), binary[0])
    if not files:
        raise ZooError(f"{path} holds no text file that matches {', '.join(patterns)}.")
    return files


def read_blocks(path: Path, size: int = PIECE_CHARACTERS) -> Iterator[str]:
    """The text with LF line ends and no byte-order mark, at most `size` characters at a time."""
    line = 1
    try:
        with _open(path) as file:
            encoding = _encoding(file.read(HEAD_BYTES))
            file.seek(0)
            if encoding == "cp1252":
                log.warning("%s is not UTF-8. Reading it as Windows-1252.", path)
            text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
            block = text.read(size).lstrip("\ufeff")
            while block:
                if fault := _NOT_TEXT.search(block):
                    line += block.count("\n", 0, fault.start())
                    raise UnicodeError
                if kept := block.replace("\0", ""):  # Fixed-width exports pad with NUL.
                    yield kept
                line, block = line + block.count("\n"), text.read(size)
    except UnicodeError as error:
        raise ZooError(f"{path}, line {line}: not Unicode text. Save the file as UTF-8.") from error
    except (OSError, EOFError, zlib.error) as error:
        raise _read_error(path, error) from error


def read_pieces(path: Path) -> Iterator[str]:
    """The text in pieces that end between two words, so that no cut falls inside a token."""
    rest = ""
    for block in read_blocks(path):
        if rest:
            word_end = _LAST_WORD_END.match(rest)
            cut = word_end.end() if word_end else rest.rfind("\n") + 1
            if len(rest) - cut > PIECE_CHARACTERS:
                cut = len(rest)
            if cut:
                yield rest[:cut]
            rest = rest[cut:]
        rest += block
    if rest:
        yield rest


def first_line(path: Path) -> str:
    """The first line that is not blank, or as much of it as the file's head holds."""
    head = _head(path, HEAD_BYTES)
    text = head.decode(unicode_encoding(head), errors="replace")
    return re.split("[\r\n]", text.lstrip("\ufeff").lstrip(), maxsplit=1)[0]


def _walk(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise _read_error(Path(error.filename), error)

    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = visible(folders)
        yield from (path for name in visible(names) if (path := Path(parent, name)).is_file())


def _open(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        packed = file.read(2) == _GZIP_MARK
    return gzip.open(path) if packed else path.open("rb")  # type: ignore[return-value]


def _head(path: Path, size: int) -> bytes:
    try:
        with _open(path) as file:
            return file.read(size)
    except (OSError, EOFError, zlib.error) as error:
        raise _read_error(path, error) from error


def _is_binary(path: Path) -> bool:
    head = _head(path, 4096)
    text = head.decode(unicode_encoding(head), errors="replace")
    odd = len(re.findall("[\0-\x08\ufffd]", text))
    return ("\0" in text and odd > len(text) / 20) or head.startswith(b"%PDF-")


def _encoding(head: bytes) -> str:
    """Western text from Windows has few bytes beyond ASCII, and none of them make UTF-8."""
    encoding = unicode_encoding(head)
    if encoding != "utf-8":
        return encoding
    text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(head)
    invalid = len(re.findall("[\udc80-\udcff]", text))
    western = 0 < invalid < len(head) / 8 and not re.search("[^\0-\x7f\udc80-\udcff]", text)
    return "cp1252" if western else "utf-8"


def _read_error(path: Path, error: Exception) -> ZooError:
    return ZooError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}.")
