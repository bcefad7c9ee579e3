"""Ends a text at its first stop string, while the text is still arriving."""

from collections.abc import Sequence


class StopFilter:
    """Holds back whatever may be the start of a stop string."""

    def __init__(self, stops: Sequence[str], keeps_stop: bool = False) -> None:
        self._stops, self._keeps_stop = stops, keeps_stop
        self._held = ""
        self.has_stopped = False

    def push(self, piece: str) -> str:
        """The text that is now certain to come before any stop string."""
        if not self._stops:
            return piece
        text = self._held + piece
        hits = [(place, len(stop)) for stop in self._stops if (place := text.find(stop)) >= 0]
        if hits:
            place, length = min(hits)
            self._held, self.has_stopped = "", True
            return text[: place + length * self._keeps_stop]
        safe = min(earliest_start(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """What is held, when the text has ended in another way."""
        held, self._held = self._held, ""
        return held


def earliest_start(text: str, stop: str) -> int:
    """Of an end of the text that `stop` begins with; the text's length if there is none."""
    place = text.find(stop[0], max(len(text) - len(stop), 0))
    while place >= 0 and not stop.startswith(text[place:]):
        place = text.find(stop[0], place + 1)
    return len(text) if place < 0 else place
