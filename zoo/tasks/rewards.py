"""Calls the user's reward functions as trl does, and checks what they give."""

import asyncio
import copy
import inspect
import math
import reprlib
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from zoo.base.errors import ZooError
from zoo.config.code import Code, is_code
from zoo.data.sources import Row
from zoo.data.text.prompts import Prompt
from zoo.decoding.groups import Sampled

Scores = NDArray[np.float64]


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


class _RewardError(Exception):
    """It ends a sentence that begins with the reward's name."""


class Rewards:
    def __init__(self, names: Sequence[str], weights: Sequence[float], code: Code) -> None:
        if not (names and all(map(is_code, names))):
            raise ZooError("pass --reward FILE.py:NAME, with a function that scores completions.")
        self.functions = {name.rpartition(":")[2]: code.function(name) for name in names}
        if len(self.functions) < len(names):
            raise ZooError("two rewards have one name, by which they are logged. Rename one.")
        if weights and len(weights) != len(names):
            raise ZooError("give task.reward_weights one weight for each --reward.")
        self._weights = np.array(weights or [1.0] * len(names))

    def __call__(
        self, attempts: Sequence[Attempt], group: int, columns: Sequence[str]
    ) -> tuple[Scores, dict[str, Scores]]:
        """The weighted sums, and each function's own, with NaN where it does not apply."""
        parts = {name: self._blamed(name, attempts, group, columns) for name in self.functions}
        table = np.stack(list(parts.values()), axis=1)
        if len(unscored := np.flatnonzero(np.isnan(table).all(1))):
            place = attempts[unscored[0]][0].place
            raise ZooError(f"every reward gave None for {place}. One must give a number.")
        return np.nansum(table * self._weights, axis=1), parts

    def _blamed(
        self, name: str, attempts: Sequence[Attempt], group: int, columns: Sequence[str]
    ) -> Scores:
        """If the call fails, it is made for each row alone, to find the one at fault."""
        try:
            return _call(self.functions[name], attempts, columns)
        except _RewardError as error:
            fault, place = error, f"the batch that begins with {attempts[0][0].place}"
        for start in range(0, len(attempts), group):
            try:
                _call(self.functions[name], attempts[start : start + group], columns)
            except _RewardError as error:
                fault, place = error, attempts[start][0].place
                break
        raise ZooError(f"on {place}, the reward {name} {fault}. Mend it or the row.") from fault


def _call(
    function: Callable[..., Any], attempts: Sequence[Attempt], columns: Sequence[str]
) -> Scores:
    given = {x: [question.row.fields.get(x.lower()) for question, _ in attempts] for x in columns}
    given["prompts"] = [question.prompt.content for question, _ in attempts]
    given["completion_ids"] = [reply.tokens for _, reply in attempts]
    given["completions"] = [
        [{"role": "assistant", "content": reply.text}] if question.is_chat else reply.text
        for question, reply in attempts
    ]
    try:
        values = function(**copy.deepcopy(_taken(function, given)))
        if inspect.iscoroutine(values):
            values = asyncio.run_coroutine_threadsafe(values, _event_loop()).result()
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)[1:]
        where = f" (line {frames[-1].lineno} of {frames[-1].filename})" if frames else ""
        raise _RewardError(f"raised {type(error).__name__}: {error}{where}") from error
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
