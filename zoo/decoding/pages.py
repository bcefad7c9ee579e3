"""Hands out the cache's pages, and finds those that already hold the start of a sequence."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence

from zoo.decoding.capacity import PAGE, Recent, pages_for


class Lease:
    """One sequence's pages."""

    def __init__(self, salt: bytes = b"") -> None:
        self.root = hashlib.sha256(salt).digest()  # what the first page's digest follows
        self.pages = array("i")  # in order
        self.recent: dict[int, int] = {}  # by their number in the sequence
        self.digests: list[bytes] = []  # of all tokens up to the end of each full page


class _Pool:
    """A page that is known by a digest stays when its last user ends, until its room is needed."""

    def __init__(self, count: int) -> None:
        self.users = [0] * count
        self.known: dict[bytes, int] = {}
        self._empty = list(reversed(range(count)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # known but unused, the stalest first
        self._digests: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._idle)

    def take(self) -> int:
        if self._empty:
            return self.use(self._empty.pop())
        page, _ = self._idle.popitem(last=False)
        del self.known[self._digests.pop(page)]
        return self.use(page)

    def use(self, page: int) -> int:
        self.users[page] += 1
        self._idle.pop(page, None)
        return page

    def drop(self, page: int) -> None:
        self.users[page] -= 1
        if self.users[page]:
            return
        if page in self._digests:
            self._idle[page] = None
        else:
            self._empty.append(page)

    def publish(self, page: int, digest: bytes) -> int:
        """Returns the page to hold from now on. Holding a twin that is known already keeps it from
        going before the pages that follow it."""
        if (twin := self.known.get(digest)) is None:
            self.known[digest], self._digests[page] = page, digest
            return page
        self.use(twin)
        self.drop(page)
        return twin


class Pages:
    """A full page is known by the digest of all tokens up to its end, and is never written again.
    So sequences with one salt share it."""

    def __init__(self, count: int, recent: Recent | None = None) -> None:
        self.count, self._recent = count, recent
        self._pool, self._recent_pool = _Pool(count), _Pool(recent.count if recent else 0)

    @property
    def available(self) -> int:
        return self._pool.available

    def lease(
        self, tokens: Sequence[int], reusable: int, spare: int = 0, salt: bytes = b""
    ) -> Lease | None:
        """Pages for all the tokens, or None if that would not leave `spare`.

        Known pages serve for as many of the first `reusable` tokens as they can.
        """
        lease, pool, recent = Lease(salt), self._pool, self._recent_pool
        digests = lease.digests
        for _ in range(reusable // PAGE):
            if (digest := _next_digest(lease, tokens)) not in pool.known:
                break
            digests.append(digest)
        while not all(digests[number] in recent.known for number in self._to_go_on(lease)):
            digests.pop()
        pages = [pool.known[digest] for digest in digests]
        shared = sum(pool.users[page] > 0 for page in pages)
        if pages_for(len(tokens)) - shared + spare > self.available:
            return None
        lease.pages.extend(map(pool.use, pages))
        lease.recent = {n: recent.use(recent.known[digests[n]]) for n in self._to_go_on(lease)}
        self.extend(lease, len(tokens))
        return lease

    def extend(self, lease: Lease, length: int) -> bool:
        """Whether there was room for `length` tokens."""
        while len(lease.pages) * PAGE < length:
            if not self.available:
                return False
            lease.pages.append(self._pool.take())
        return True

    def slide(self, lease: Lease, start: int, end: int) -> list[int]:
        """Trades the recent pages for those that the tokens from `start` up to `end` need, and
        returns their table. There is always room."""
        if not self._recent:
            return []
        needed, held = self._recent.needed(start, end), lease.recent
        for number in [each for each in held if each not in needed]:
            self._recent_pool.drop(held.pop(number))
        held.update((number, self._recent_pool.take()) for number in needed if number not in held)
        return self._recent.table(held, start, end)

    def publish(self, lease: Lease, tokens: Sequence[int], cached: int) -> None:
        """Makes known the pages that the first `cached` tokens fill."""
        while (number := len(lease.digests)) < cached // PAGE:
            lease.digests.append(digest := _next_digest(lease, tokens))
            lease.pages[number] = self._pool.publish(lease.pages[number], digest)
            if self._recent and number in lease.recent and self._recent.is_final(number, cached):
                lease.recent[number] = self._recent_pool.publish(lease.recent[number], digest)

    def release(self, lease: Lease) -> None:
        for page in reversed(lease.pages):  # A sequence's end is evicted before its start.
            self._pool.drop(page)
        for page in lease.recent.values():
            self._recent_pool.drop(page)
        del lease.pages[:], lease.digests[:]
        lease.recent.clear()

    def _to_go_on(self, lease: Lease) -> list[int]:
        """The recent pages that reading on from the lease's full pages needs."""
        cached = len(lease.digests) * PAGE
        return list(self._recent.needed(cached, cached)) if self._recent else []


def _next_digest(lease: Lease, tokens: Sequence[int]) -> bytes:
    """Cryptographic, because a collision would show one client another's cache."""
    start = len(lease.digests) * PAGE
    before = lease.digests[-1] if start else lease.root
    return hashlib.sha256(before + array("i", tokens[start : start + PAGE]).tobytes()).digest()
