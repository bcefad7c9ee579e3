"""Threefry-2x32 with 20 rounds, as graph operations.

From Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3" (2011). An
element's bits depend only on a key and its own index, so they are the same on every device and in
any order.
"""

import math

from engine.base.dtypes import uint32
from engine.base.opcodes import Op
from engine.graph.movement import expand, reshape
from engine.graph.node import Node, Shape, iota

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA
Words = tuple[Node, Node]


def threefry(key: Words, counter: Words) -> Words:
    """Encrypt the counter. All words are uint32 of one shape."""
    left, right = (key[0].derive(Op.THREEFRY, n, key[0].shape, key[1], *counter) for n in (0, 1))
    return left, right


def rounds(key: Words, counter: Words) -> Words:
    """What the compiler reads for it. A loop need not record these 150 nodes at every step."""
    schedule = *key, key[0] ^ key[1] ^ _PARITY
    left, right = counter[0] + key[0], counter[1] + key[1]
    for group in range(1, 6):
        for rotation in _ROTATIONS[(group - 1) % 2]:
            left = left + right
            right = (right << rotation | right >> 32 - rotation) ^ left
        left = left + schedule[group % 3]
        right = right + (schedule[(group + 1) % 3] + group)
    return left, right


def _words(wide: Node) -> Words:
    return wide.cast(uint32), (wide >> 32).cast(uint32)


def counters(shape: Shape, device: str) -> Words:
    """Each element's row-major index, as a low and a high word."""
    count = math.prod(shape)
    low, high = _words(reshape(iota((count,), 0, device), shape))
    return low, high if count > 1 << 32 else low.full_like(0)


def words_at(key: Node, shape: tuple[int, int, int]) -> Words:
    """As `random_words`, but an element's bits follow from its index whatever the sizes are."""
    low, high = (expand(word, shape) for word in _words(key))
    first, second, third = (iota(shape, dim, key.device).cast(uint32) for dim in range(3))
    return threefry((low ^ first, high), (second, third))


def random_words(key: Node, shape: Shape) -> Words:
    """64 random bits for each element, from a 0-d int64 key."""
    low, high = (expand(word, shape) for word in _words(key))
    return threefry((low, high), counters(shape, key.device))
