"""Hands out the cache's pages, and finds those that already hold the start of a sequence."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence

from zoo.decoding.runner import PAGE, pages_for


class Lease:
    """One sequence's pages, in order."""

    def __init__(self, salt: bytes = b"") -> None:
        self.root = hashlib.sha256(salt).digest()  # what the first page's digest follows
        self.pages = array("i")
        self.digests: list[bytes] = []  # of all tokens up to the end of each full page


class Pages:
    """A full page is known by the digest of all tokens up to its end, and is never written again.

    So sequences with one salt share it. When the last of them ends it stays, until its room is
    needed.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self._users = [0] * count
        self._empty = list(reversed(range(count)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # known but unused, the stalest first
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._idle)

    def lease(
        self, tokens: Sequence[int], reusable: int, spare: int = 0, salt: bytes = b""
    ) -> Lease | None:
        """Pages for all the tokens, or None if that would not leave `spare`.

        Known pages serve for as many of the first `reusable` tokens as they can.
        """
        lease = Lease(salt)
        for _ in range(reusable // PAGE):
            digest = _next_digest(lease, tokens)
            if (page := self._by_digest.get(digest)) is None:
                break
            lease.pages.append(page)
            lease.digests.append(digest)
        shared = sum(self._users[page] > 0 for page in lease.pages)
        if pages_for(len(tokens)) - shared + spare > self.available:
            return None
        for page in lease.pages:
            self._use(page)
        self.extend(lease, len(tokens))
        return lease

    def extend(self, lease: Lease, length: int) -> bool:
        """Whether there was room for `length` tokens."""
        while len(lease.pages) * PAGE < length:
            if not self.available:
                return False
            page = self._empty.pop() if self._empty else self._evict()
            self._users[page] = 1
            lease.pages.append(page)
        return True

    def publish(self, lease: Lease, tokens: Sequence[int], cached: int) -> None:
        """Makes known the pages that the first `cached` tokens fill."""
        while (number := len(lease.digests)) < cached // PAGE:
            digest, page = _next_digest(lease, tokens), lease.pages[number]
            lease.digests.append(digest)
            if (twin := self._by_digest.get(digest)) is None:
                self._by_digest[digest], self._digests[page] = page, digest
            else:  # Holding the known one keeps it from going before the pages that follow it.
                self._use(twin)
                self._drop(page)
                lease.pages[number] = twin

    def release(self, lease: Lease) -> None:
        for page in reversed(lease.pages):  # A sequence's end is evicted before its start.
            self._drop(page)
        del lease.pages[:], lease.digests[:]

    def _use(self, page: int) -> None:
        self._users[page] += 1
        self._idle.pop(page, None)

    def _drop(self, page: int) -> None:
        self._users[page] -= 1
        if self._users[page]:
            return
        if page in self._digests:
            self._idle[page] = None
        else:
            self._empty.append(page)

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._by_digest[self._digests.pop(page)]
        return page


def _next_digest(lease: Lease, tokens: Sequence[int]) -> bytes:
    """Cryptographic, because a collision would show one client another's cache."""
    start = len(lease.digests) * PAGE
    before = lease.digests[-1] if start else lease.root
    return hashlib.sha256(before + array("i", tokens[start : start + PAGE]).tobytes()).digest()
