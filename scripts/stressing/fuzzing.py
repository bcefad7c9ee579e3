"""Gives a reader damaged copies of its sample. It must read each, or refuse it with a ZooError."""

import shutil
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

from stressing.damage import damage
from stressing.readers import READERS, sandbox
from zoo import ZooError

MAX_MESSAGE = 1000  # characters
MAX_SECONDS = 30.0  # of CPU time, which allows for compiling


@dataclass
class Tally:
    outcomes: Counter[str] = field(default_factory=Counter)
    findings: dict[str, int] = field(default_factory=dict)  # Each with the first seed that gave it.


def fuzz(name: str, seeds: Iterable[int]) -> Tally:
    reader, tally = READERS[name], Tally()
    with sandbox() as scratch:
        (folder := scratch / "sample").mkdir()
        reader.read(path := reader.write(folder, reader.few))
        files = sorted(each for each in (path, *path.rglob("*")) if each.is_file())
        for seed in seeds:
            random = Random(f"{name} {seed}")
            sound = (file := random.choice(files)).read_bytes()
            if random.random() < 0.02:
                file.unlink()
            else:
                file.write_bytes(damage(sound, random))
            if (outcome := _attempt(name, path)) not in ("read", "refused"):
                tally.findings.setdefault(f"{file.name}: {outcome}", seed)
                outcome = "failed"
            tally.outcomes[outcome] += 1
            file.write_bytes(sound)
            shutil.rmtree(scratch / "cache", ignore_errors=True)
    return tally


def _attempt(name: str, path: Path) -> str:
    began, outcome = time.process_time(), "read"
    try:
        with warnings.catch_warnings(action="error"):
            READERS[name].read(path)
    except ZooError as error:
        outcome = "refused" if len(str(error)) <= MAX_MESSAGE else f"a long message, {error!s:.200}"
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # A panic in a Rust library is no Exception.
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if "site-packages" not in frame.filename][-1]
        return f"{type(error).__name__} at {Path(own.filename).name}:{own.lineno}: {error!s:.80}"
    return outcome if time.process_time() - began <= MAX_SECONDS else "too slow"
