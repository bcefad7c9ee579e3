"""The errors that a user can mend. The command line prints them without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class ZooError(Exception):
    """Says what was given, what was expected and what to do."""

    exit_code = 1


class SharedError(ZooError):
    """Every rank of an MPI job raises it at the same point, so the job can end in order."""


class NotFiniteError(SharedError):
    """A loss, a weight or an output has become NaN or infinite."""


class ContextError(ZooError):
    """A sequence is longer than the model's context."""


def suggest(given: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or all of them when none is near."""
    names = {name.lower(): name for name in known}
    if nearest := get_close_matches(given.lower(), names, n=1):
        return f"Did you mean {names[nearest[0]]}?"
    return f"Choose from: {', '.join(names.values())}."
