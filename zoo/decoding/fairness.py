"""Shares the slots evenly among clients, and a client's share evenly among its requests."""

from collections import Counter, OrderedDict, deque
from collections.abc import Collection, Hashable, Sequence

from zoo.decoding.continuation import Continuation

_LATE = 100  # steps that a slow constraint may miss in one turn
_Requests = OrderedDict[Hashable, deque[Continuation]]


class Queue:
    """The sequences that wait. Whoever has the fewest slots goes next, and equals take turns."""

    def __init__(self) -> None:
        self._clients: OrderedDict[Hashable, _Requests] = OrderedDict()
        self._members: set[Continuation] = set()

    def __len__(self) -> int:
        return len(self._members)

    def __contains__(self, sequence: Continuation) -> bool:
        return sequence in self._members

    def add(self, sequence: Continuation, interrupted: bool = False) -> None:
        """An interrupted sequence goes before the rest of its client's."""
        requests = self._clients.setdefault(sequence.client, OrderedDict())
        line = requests.setdefault(sequence.request, deque())
        self._members.add(sequence)
        if interrupted:
            line.appendleft(sequence)
            requests.move_to_end(sequence.request, last=False)
            self._clients.move_to_end(sequence.client)
        else:
            line.append(sequence)

    def remove(self, sequence: Continuation) -> None:
        """Its request and its client have had their turn."""
        requests = self._clients[sequence.client]
        requests[sequence.request].remove(sequence)
        self._members.remove(sequence)
        requests.move_to_end(sequence.request)
        self._clients.move_to_end(sequence.client)
        if not requests[sequence.request]:
            del requests[sequence.request]
        if not requests:
            del self._clients[sequence.client]

    def first(
        self, running: Sequence[Continuation], passed_over: Collection[Hashable]
    ) -> Continuation | None:
        if not (clients := [client for client in self._clients if client not in passed_over]):
            return None
        client = _poorest(clients, Counter(each.client for each in running))
        requests = self._clients[client]
        held = Counter(each.request for each in running if each.client == client)
        return requests[_poorest(requests, held)][0]


def rival(newcomer: Continuation, running: Sequence[Continuation]) -> Continuation | None:
    """The sequence that must give way to one that has no room, if any must.

    A lead of one slot is kept, or two would take it from each other at every step.
    """
    own = [each for each in running if each.client == newcomer.client]
    if len(richest := _of_richest(running, "client")) > len(own) + 1:
        return _of_richest(richest, "request")[-1]
    siblings = sum(each.request == newcomer.request for each in own)
    if len(richest := _of_richest(own, "request")) > siblings + 1:
        return richest[-1]
    if own:
        return None
    spent = (each for each in running if len(each.tokens) >= each.turn_end or each.late > _LATE)
    return next(spent, None)


def most_dispensable(running: Sequence[Continuation]) -> Continuation:
    """When pages run out: the youngest of the client with the most. Never the oldest of several."""
    return _of_richest(running, "client")[-1]


def _poorest(owners: Collection[Hashable], held: Counter[Hashable]) -> Hashable:
    for owner in owners:  # This spares a long queue a whole pass at each step.
        if owner not in held:
            return owner
    return min(owners, key=held.__getitem__)


def _of_richest(sequences: Sequence[Continuation], owner: str) -> list[Continuation]:
    """Those of the client or request that has the most; among equals, that has the youngest."""
    groups: dict[Hashable, list[Continuation]] = {}
    for sequence in reversed(sequences):
        groups.setdefault(getattr(sequence, owner), []).append(sequence)
    return max(groups.values(), key=len, default=[])[::-1]
