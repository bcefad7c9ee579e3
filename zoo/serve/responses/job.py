"""POST /v1/responses."""

import functools
import itertools
import json
import logging
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from zoo.decoding.sampling import MAX_ALTERNATIVES
from zoo.serve.dialects.reader import Piece
from zoo.serve.errors import ApiError
from zoo.serve.fields import Fields, mismatch
from zoo.serve.formats import read_format
from zoo.serve.job import Job, Json
from zoo.serve.options import read_limit
from zoo.serve.prompts import Conversation
from zoo.serve.reply import Delta
from zoo.serve.responses.items import read_input, with_instructions, with_items
from zoo.serve.responses.output import Event, Output, key_of
from zoo.serve.responses.store import Store, Stored, not_stored
from zoo.serve.served import Served
from zoo.serve.tools import read_tools
from zoo.serve.turns import Turn
from zoo.serve.unsupported import IN_RESPONSES

_LOGPROBS = "message.output_text.logprobs"
_ECHOED = ("instructions", "previous_response_id", "reasoning", "top_logprobs", "user")

log = logging.getLogger(__name__)


class ResponseJob(Job):
    ID_PREFIX = "resp_"

    def __init__(self, body: Fields, served: Served, client: bytes, store: Store) -> None:
        super().__init__(body, served, client)
        body.refuse_all(IN_RESPONSES)
        if body.child("text").choice("verbosity", ("low", "medium", "high"), "medium") != "medium":
            _warn_of_verbosity()
        if self.options.n > 1:
            raise mismatch(body.spelling("n", "n_cmpl"), "1 here", self.options.n)
        self._store, self._stores = store, body.get("store", bool, True)
        self._referred: dict[str, Stored] = {}
        previous = body.get("previous_response_id", str)
        history = store.get(client, previous, "previous_response_id").messages if previous else []
        self._messages = read_input(body, history, self._find_item, served.context)
        messages = with_instructions(body.get("instructions", str), self._messages)
        tools, form = read_tools(body, is_flat=True), read_format(body, body.child("text"))
        chat = Conversation(messages, tools, "input", (body.child("reasoning"), "effort"))
        self._turn = Turn(self, body, chat, form, _read_alternatives(body))
        self._settings, self._output = self._echo(body), Output(self.id.partition("_")[2])
        self._logprobs: list[Json] = []  # of tokens whose text is held back
        self._status, self._numbers = "in_progress", itertools.count()

    def response(self, deltas: Sequence[Delta]) -> Json:
        deque((event for delta in deltas for event in self._advance(delta)), maxlen=0)
        return self._finish()

    def opening(self) -> Iterator[str]:
        whole = {"response": self._whole()}
        return self._written([("response.created", whole), ("response.in_progress", whole)])

    def events(self, delta: Delta) -> Iterator[str]:
        return self._written(self._advance(delta))

    def closing(self, error: ApiError | None) -> Iterator[str]:
        if error is None:
            return self._written([(f"response.{self._status}", {"response": self._finish()})])
        self._status, details = "failed", error.body()["error"]
        whole = self._whole() | {"error": {"code": "server_error", "message": str(error)}}
        fault = {key: details[key] for key in ("code", "message", "param")} | {"error": details}
        return self._written([("error", fault), ("response.failed", {"response": whole})])

    def _advance(self, delta: Delta) -> Iterator[Event]:
        self._logprobs += self.token_logprobs(delta)
        pieces = self._turn.read(delta)
        if delta.finish_reason and not (pieces or self._output.items):
            pieces = [Piece("content", "")]
        for piece in pieces:
            logprobs, self._logprobs = self._logprobs, []
            if piece.kind != "content" and any(each.kind == "content" for each in pieces):
                self._logprobs = logprobs
            yield from self._output.add(piece, logprobs)
        if delta.finish_reason:
            self._status = "completed" if delta.finish_reason == "stop" else "incomplete"
            yield from self._output.close(self._status)

    def _written(self, events: Iterable[Event]) -> Iterator[str]:
        for kind, fields in events:
            data = {"type": kind, "sequence_number": next(self._numbers), **fields}
            yield f"event: {kind}\ndata: {json.dumps(data)}\n\n"

    def _finish(self) -> Json:
        whole = self._whole() | {"usage": self._usage(), "completed_at": int(time.time())}
        if self._stores:
            messages = with_items(self._messages, map(Fields, self._output.items))
            self._store.put(self.client, Stored(whole, messages))
        return whole

    def _whole(self) -> Json:
        is_cut = self._status == "incomplete"
        return {
            **self.identity("response"),
            "created_at": self.created,
            "status": self._status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": self._output.items,
            "usage": None,
            **self._settings,
        }

    def _usage(self) -> Json:
        counts, items = self.counts(), self._output.items
        thoughts = [each["content"][0]["text"] for each in items if each["type"] == "reasoning"]
        rows = self.served.tokenizer.encode_batch(thoughts, start=False) if thoughts else []
        reasoning = min(sum(map(len, rows)), counts.generated)
        return {
            "input_tokens": counts.prompt,
            "input_tokens_details": {"cached_tokens": counts.cached, "cache_write_tokens": 0},
            "output_tokens": counts.generated,
            "output_tokens_details": {"reasoning_tokens": reasoning},
            "total_tokens": counts.prompt + counts.generated,
        }

    def _echo(self, body: Fields) -> Json:
        """A response repeats its request's settings."""
        sampling = self.options.sampling
        return {name: body.table.get(name) for name in _ECHOED} | {
            "max_output_tokens": read_limit(body, 1),
            "metadata": body.get("metadata", dict, {}),
            "parallel_tool_calls": body.get("parallel_tool_calls", bool, True),
            "store": self._stores,
            "temperature": sampling.temperature,
            "text": {
                "format": {"type": "text"},
                **body.get("text", dict, {}),
                "verbosity": "medium",
            },
            "tool_choice": body.table.get("tool_choice") or "auto",
            "tools": body.get("tools", list, []),
            "top_p": sampling.top_p,
            "truncation": "disabled",
        }

    def _find_item(self, identity: str, param: str) -> Json:
        if (response := self.ID_PREFIX + key_of(identity)) not in self._referred:
            self._referred[response] = self._store.get(self.client, response, param)
        items: list[Json] = self._referred[response].response["output"]
        if (item := next((each for each in items if each["id"] == identity), None)) is None:
            raise not_stored(identity, param)
        return item


@functools.cache
def _warn_of_verbosity() -> None:
    """It is only a hint, and no 400, since OpenAI's Agents SDK sends it unasked."""
    log.warning("A request has text.verbosity, which has no effect. Ask for a length in words.")


def _read_alternatives(body: Fields) -> int | None:
    count = body.integer("top_logprobs", 0, MAX_ALTERNATIVES)
    return count or (0 if _LOGPROBS in body.get("include", list, []) else None)
