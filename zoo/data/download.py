"""Downloads a file from the first of its sources that gives the right checksum."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from zoo.base.errors import ZooError
from zoo.files.atomic import replacing

TIMEOUT_SECONDS = 20
MAX_DOWNLOAD_BYTES = 1 << 30

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    """An address, and the checksum of what it serves: a mirror may have packed the files anew."""

    url: str
    checksum: str  # "algorithm:hexadecimal digest"

    def matches(self, path: Path) -> bool:
        algorithm, _, expected = self.checksum.partition(":")
        with path.open("rb") as file:
            digest = hashlib.file_digest(
                file, lambda: hashlib.new(algorithm, usedforsecurity=False)
            )
        return digest.hexdigest() == expected


class _TransferError(Exception):
    """One source failed; the next may not."""


def download(sources: Sequence[Source], target: Path) -> None:
    """Makes `target` a verified copy, unless it is one. It never exists half-written."""
    if target.is_file() and any(source.matches(target) for source in sources):
        return
    failures = []
    for source in sources:
        log.info("Downloading %s", source.url)
        try:
            with replacing(target) as scratch:
                with scratch.open("wb") as file:
                    file.writelines(_chunks(source.url))
                if not source.matches(scratch):
                    raise _TransferError(f"the checksum is not {source.checksum}")
            return
        except _TransferError as error:
            failures.append(f"  {source.url}: {error}\n")
    raise ZooError(
        f"cannot download {target.name}:\n{''.join(failures)}"
        f"Fetch it some other way and put it in {target.parent}, "
        "or pass --data with the folder that holds it."
    )


def _chunks(url: str) -> Iterator[bytes]:
    # Imported here because most starts find the data cached, and ssl is slow to load.
    from http.client import HTTPException
    from urllib.error import URLError
    from urllib.request import urlopen

    try:
        with urlopen(url, timeout=TIMEOUT_SECONDS) as response:
            expected, received = int(response.headers.get("Content-Length") or 0), 0
            with tqdm(total=expected, unit="B", unit_scale=True, leave=False, disable=None) as bar:
                while chunk := response.read(1 << 18):
                    received += len(chunk)
                    if received > MAX_DOWNLOAD_BYTES:
                        raise _TransferError(f"more than {MAX_DOWNLOAD_BYTES:,} bytes")
                    bar.update(len(chunk))
                    yield chunk
    except (OSError, HTTPException, ValueError) as error:
        raise _TransferError(error.reason if type(error) is URLError else error) from error
    if received < expected:
        raise _TransferError(f"cut off after {received:,} of {expected:,} bytes")
