"""Makes the processes that mpirun, srun or torchrun started act as one command."""

import logging
import os
import platform
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NoReturn

from engine import distributed
from zoo.base.errors import SharedError
from zoo.base.logs import explanation
from zoo.devices import ranks
from zoo.runs.folder import RunFolder

# A mistake in the command fails on every rank. The others wait so long for the first to say it.
DEFERENCE_SECONDS = 3.0
_RESTART_COUNTS = "TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"

log = logging.getLogger(__name__)


@contextmanager
def as_one_job() -> Iterator[None]:
    """Only the first rank prints, and whatever ends one rank early ends all."""
    if distributed.get_world_size() == 1:
        yield
        return
    try:
        with ExitStack() as stack:
            if not ranks.is_first():
                silence = stack.enter_context(open(os.devnull, "w", errors="replace"))
                stack.enter_context(redirect_stdout(silence))
                stack.enter_context(redirect_stderr(silence))
            ranks.share_cores()
            yield
    except SharedError as error:
        if ranks.is_first():
            print(f"zoo: {error}", file=sys.stderr, flush=True)
        distributed.barrier()  # Some launchers kill the rest as soon as one has failed.
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        _abort("interrupted.", 128 + signal.SIGINT)
    except Exception as error:
        _abort(explanation(error) or traceback.format_exc(), 1)


def goes_on_after_restart(out: Path | None) -> bool:
    """Whether the launcher is repeating the command that began the run in `out`."""
    counts = (os.environ.get(name, "0") for name in _RESTART_COUNTS)
    if not any(distributed.all_gather_object(any(count not in ("", "0") for count in counts))):
        return False
    if out is None:
        log.warning("The job has been restarted, and begins anew. With --out, it would resume.")
        return False
    return ranks.from_first(ranks.is_first() and RunFolder(out.expanduser()).config.exists())


def _abort(message: str, status: int) -> NoReturn:
    """The other ranks may be waiting for this one in an exchange, so they are not asked."""
    try:
        if not ranks.is_first():
            time.sleep(DEFERENCE_SECONDS)
            message = f"rank {distributed.get_rank()} on {platform.node()}: {message}"
        print(f"zoo: {message}", file=sys.stderr, flush=True)
    finally:
        distributed.abort(status)
