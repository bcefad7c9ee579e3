"""Builds a response's items out of a reply's pieces, and tells each step as an event."""

import secrets
from collections.abc import Iterator

from zoo.serve.dialects.reader import Piece
from zoo.serve.job import Json

Event = tuple[str, Json]  # It refers to items that go on changing, so write it before the next.

_PARTS = {"message": "output_text", "reasoning": "reasoning_text"}
_ITEMS = {"content": "message", "reasoning": "reasoning", "call": "function_call"}
_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc"}


class Output:
    def __init__(self, key: str) -> None:
        """An item's id has the response's `key` in it, by which the item is found again."""
        self.items: list[Json] = []
        self._key = key

    def add(self, piece: Piece, logprobs: list[Json]) -> Iterator[Event]:
        kind = _ITEMS.get(piece.kind)
        if piece.kind == "call" or (kind and not (self.items and self.items[-1]["type"] == kind)):
            yield from self.close("completed")
            yield from self._open(_ITEMS[piece.kind], piece.text)
        item, place = self.items[-1], self._place()
        if piece.kind == "arguments":
            item["arguments"] += piece.text
            yield "response.function_call_arguments.delta", place | {"delta": piece.text}
        elif piece.kind != "call":
            (part,) = item["content"]
            part["text"] += piece.text
            if "logprobs" in part:
                part["logprobs"] += logprobs
                place["logprobs"] = logprobs
            yield f"response.{part['type']}.delta", place | {"delta": piece.text}

    def close(self, status: str) -> Iterator[Event]:
        if not self.items:
            return
        item, place = self.items[-1], self._place()
        item["status"] = status
        if item["type"] == "function_call":
            whole = {"name": item["name"], "arguments": item["arguments"]}
            yield "response.function_call_arguments.done", place | whole
        else:
            (part,) = item["content"]
            whole = {key: part[key] for key in ("text", "logprobs") if key in part}
            yield f"response.{part['type']}.done", place | whole
            yield "response.content_part.done", place | {"part": part}
        yield "response.output_item.done", {"output_index": place["output_index"], "item": item}

    def _open(self, kind: str, name: str) -> Iterator[Event]:
        index = len(self.items)
        item: Json = {"id": f"{_PREFIXES[kind]}_{self._key}_{index}", "type": kind}
        if kind == "function_call":
            item |= {"call_id": f"call_{secrets.token_hex(12)}", "name": name, "arguments": ""}
        else:
            own: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
            item |= own | {"content": []}
        self.items.append(item := item | {"status": "in_progress"})
        yield "response.output_item.added", {"output_index": index, "item": item}
        if kind in _PARTS:
            more: Json = {"annotations": [], "logprobs": []} if kind == "message" else {}
            item["content"].append(part := {"type": _PARTS[kind], "text": "", **more})
            yield "response.content_part.added", self._place() | {"part": part}

    def _place(self) -> Json:
        place = {"item_id": self.items[-1]["id"], "output_index": len(self.items) - 1}
        return place | {"content_index": 0} if "content" in self.items[-1] else place


def key_of(item_id: str) -> str:
    return item_id.partition("_")[2].partition("_")[0]
