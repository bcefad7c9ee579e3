"""Lets a command outlive the reader of its output: a closed pipe, or a terminal that hung up."""

import errno
import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import (
    AbstractContextManager,
    ExitStack,
    contextmanager,
    redirect_stderr,
    redirect_stdout,
)
from typing import Any, TextIO, cast

from zoo.base.errors import ZooError

# A terminal that has hung up gives EIO, and a closed pipe on Windows EINVAL.
_READER_GONE = errno.EPIPE, errno.ECONNRESET, errno.EIO, errno.EINVAL


class _Stream:
    """A text stream that goes to the null device from its first failure on."""

    def __init__(self, stream: TextIO, holds_results: bool) -> None:
        self._stream, self._holds_results = stream, holds_results
        self.ends_the_command = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, action: Callable[..., object], *arguments: str) -> None:
        try:
            action(*arguments)
        except OSError as error:
            is_file = self._stream.seekable()
            # The descriptor itself, for what is still buffered and what libraries write to it.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
            if self._holds_results and (is_file or error.errno not in _READER_GONE):
                raise ZooError(f"cannot write to standard output: {error.strerror}.") from error
            if self.ends_the_command:
                sys.exit(0)


@contextmanager
def lasting_streams() -> Iterator[None]:
    """What nobody reads is dropped. Results that a full disk cannot take still raise."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name may not fit the terminal's encoding.
        # Windows would write files and pipes in a code page, which has few of a model's characters.
        encoding = "utf-8" if sys.platform == "win32" else None
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    with ExitStack() as stack:
        for redirect, stream in ((redirect_stdout, sys.stdout), (redirect_stderr, sys.stderr)):
            # One that was closed at the start is None, and a run's file would get its descriptor.
            stream = stream or stack.enter_context(open(os.devnull, "w", errors="replace"))
            lasting = _Stream(stream, holds_results=redirect is redirect_stdout)
            stack.enter_context(redirect(cast(TextIO, lasting)))
        yield


def prints_aside(as_json: bool) -> AbstractContextManager[object]:
    """What the user's own code prints would spoil the JSON, so it goes to standard error."""
    return redirect_stdout(sys.stderr if as_json else sys.stdout)


def end_with_the_reader() -> None:
    """For a command whose only product is what it prints as it goes."""
    if isinstance(sys.stdout, _Stream):
        sys.stdout.ends_the_command = True
