"""Matching the kernels of two recordings of a step."""

import difflib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

VERDICTS = ("same", "changed", "added", "removed")


@dataclass(frozen=True)
class Match:
    """The launches of one name: how many are the same, and the texts of the others."""

    name: str
    same: int
    old: list[str]
    new: list[str]

    @property
    def counts(self) -> Counter[str]:
        changed = min(len(self.old), len(self.new))
        added, removed = len(self.new) - changed, len(self.old) - changed
        return Counter(same=self.same, changed=changed, added=added, removed=removed)

    def diff(self) -> Iterator[str]:
        for old, new in dict.fromkeys(zip(self.old, self.new, strict=False)):
            names = f"old {self.name}", f"new {self.name}"
            yield from difflib.unified_diff(old.splitlines(), new.splitlines(), *names, lineterm="")


def match(old: Sequence[tuple[str, str]], new: Sequence[tuple[str, str]]) -> list[Match]:
    """The order of the launches does not count."""
    texts: defaultdict[str, tuple[Counter[str], Counter[str]]]
    texts = defaultdict(lambda: (Counter(), Counter()))
    for side, kernels in enumerate((old, new)):
        for name, text in kernels:
            texts[name][side][text] += 1
    return [
        Match(name, (a & b).total(), list((a - b).elements()), list((b - a).elements()))
        for name, (a, b) in texts.items()
    ]
