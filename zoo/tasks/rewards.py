"""Calls the user's reward functions as trl does, and checks what they give."""

import asyncio
import copy
import inspect
import math
import reprlib
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.base.errors import ZooError
from zoo.config.code import Code, is_code
from zoo.data.sources import Row
from zoo.data.text.fields import listed
from zoo.data.text.prompts import Prompt
from zoo.decoding.groups import Sampled

Scores = NDArray[np.float64]

# What a reward may take beside the rows' columns.
ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


@dataclass(frozen=True)
class Question:
    row: Row
    prompt: Prompt
    tokens: list[int]

    @property
    def is_chat(self) -> bool:
        return not isinstance(self.prompt.content, str)

    @property
    def place(self) -> str:
        return self.row.file.place(self.row.line)


Attempt = tuple[Question, Sampled]


@dataclass(frozen=True)
class TrainerState:
    """Of transformers' fields, those that say how far the run is."""

    global_step: int = 0
    max_steps: int = 1
    epoch: float = 0.0


@dataclass
class Verdict:
    """The rewards of some replies, and what their functions have logged."""

    sums: Scores = field(default_factory=lambda: np.zeros(0))  # Weighted.
    parts: dict[str, Scores] = field(default_factory=dict)  # With NaN where one does not apply.
    metrics: dict[str, list[float]] = field(default_factory=dict)
    extras: dict[str, list[str]] = field(default_factory=dict)  # For each reply.

    def log_metric(self, name: str, value: float) -> None:
        if math.isfinite(number := float(value)):
            self.metrics.setdefault(str(name), []).append(number)

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        self.extras[str(column)] = list(map(str, values))


class _RewardError(Exception):
    """It ends a sentence that begins with the reward's name."""


class Rewards:
    def __init__(self, names: Sequence[str], weights: Sequence[float], code: Code) -> None:
        if not (names and all(map(is_code, names))):
            raise ZooError("pass --reward FILE.py:NAME, with a function that scores completions.")
        titles = [name.rpartition(":")[2] for name in names]
        self.functions = {
            title if titles.count(title) == 1 else name.replace(".py:", "."): code.function(name)
            for name, title in zip(names, titles, strict=True)
        }
        if len(self.functions) < len(names):
            raise ZooError("two rewards have one name, in files of one name. Rename one.")
        if weights and len(weights) != len(names):
            raise ZooError("give task.reward_weights one weight for each --reward.")
        self._weights = np.array(weights or [1.0] * len(names))

    def check(self, columns: Sequence[str]) -> None:
        """That each function can be given all that it needs."""
        known = {name.lower() for name in (*columns, *ARGUMENTS)}
        for name, function in self.functions.items():
            for each in inspect.signature(function).parameters.values():
                is_starred = each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
                if each.default is each.empty and not (is_starred or each.name.lower() in known):
                    raise ZooError(
                        f"the reward {name} takes {each.name!r}, but it can be given only "
                        f"{listed([*ARGUMENTS[:3], *columns])}. Rename the parameter, or add "
                        f"--column {each.name}=COLUMN."
                    )

    def __call__(
        self, attempts: Sequence[Attempt], group: int, columns: Sequence[str], state: TrainerState
    ) -> Verdict:
        verdict = Verdict()
        shared = {"log_metric": verdict.log_metric, "log_extra": verdict.log_extra}
        for name, function in self.functions.items():
            call = partial(_call, function, columns, {**shared, "trainer_state": state})
            verdict.parts[name] = _blamed(name, call, attempts, group)
        table = np.stack(list(verdict.parts.values()), axis=1)
        if len(unscored := np.flatnonzero(np.isnan(table).all(1))):
            place = attempts[unscored[0]][0].place
            raise ZooError(
                f"every reward gave None for {place}. Make one give a number, such as 0: a group "
                "with equal rewards changes nothing."
            )
        verdict.sums = np.nansum(table * self._weights, axis=1)
        return verdict


def _blamed(
    name: str, call: Callable[[Sequence[Attempt]], Scores], attempts: Sequence[Attempt], group: int
) -> Scores:
    """If the call fails, it is made for each row alone, to find the one at fault."""
    try:
        return call(attempts)
    except _RewardError as error:
        fault, place = error, f"the batch that begins with {attempts[0][0].place}"
    for start in range(0, len(attempts), group):
        try:
            call(attempts[start : start + group])
        except _RewardError as error:
            fault, place = error, attempts[start][0].place
            break
    remedy = "Mend the reward, or else the row for a new run"
    raise ZooError(f"on {place}, the reward {name} {fault}. {remedy}.") from fault


def _call(
    function: Callable[..., Any],
    columns: Sequence[str],
    shared: Mapping[str, Any],
    attempts: Sequence[Attempt],
) -> Scores:
    given = {x: [question.row.fields.get(x.lower()) for question, _ in attempts] for x in columns}
    given["prompts"] = [question.prompt.content for question, _ in attempts]
    given["completion_ids"] = [reply.tokens for _, reply in attempts]
    given["completions"] = [
        [{"role": "assistant", "content": reply.text}] if question.is_chat else reply.text
        for question, reply in attempts
    ]
    # Each reply has a copy of its row to itself, which the function may change.
    copies = {name: list(map(copy.deepcopy, x)) for name, x in _taken(function, given).items()}
    try:
        values = function(**copies, **_taken(function, shared))
        if inspect.iscoroutine(values):
            values = asyncio.run_coroutine_threadsafe(values, _event_loop()).result()
        if isinstance(values, Iterator):
            values = list(islice(values, len(attempts) + 1))
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)[1:]
        where = f" (line {frames[-1].lineno} of {frames[-1].filename})" if frames else ""
        what = f"{type(error).__name__}: {error}".removesuffix(": ")
        raise _RewardError(f"raised {what}{where}") from error
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple) or len(values) != len(attempts):
        raise _RewardError(f"gave {reprlib.repr(values)}, not a list of {len(attempts)} numbers")
    return np.array([_number(*each) for each in zip(values, attempts, strict=True)])


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, as a reward may keep a connection. A notebook's thread has its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _taken(function: Callable[..., Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A parameter gets the column of its name, in whatever case either is."""
    parameters = inspect.signature(function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    own = {name.lower(): name for name in parameters}
    taken = (name for name in given if takes_all or name.lower() in own)
    return {own.get(name.lower(), name): given[name] for name in taken}


def _number(value: Any, attempt: Attempt) -> float:
    if value is None:
        return math.nan
    try:
        if not isinstance(value, str | bytes) and abs(number := float(value)) < 1e30:
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise _RewardError(f"gave {reprlib.repr(value)} for the reply {reprlib.repr(attempt[1].text)}")
