"""Rules that reduce, scan and sort."""

from fuzzing.draft import Draft, Value
from fuzzing.program import Kind


def reduce(d: Draft, x: Value) -> None:
    name = d.pick(*["sum", "mean", "amax"] * 3, "amin", "logsumexp", "var", "std", "any", "all")
    x = d.floating(x) if name in ("mean", "logsumexp", "var", "std") else x
    kind = Kind.EXACT if name in ("amax", "amin", "any", "all") else Kind.SUMMED
    keep = d.chance(0.6)
    y = d.add(f"{x}.{name}({d.dims(x) or 0}, keepdim={keep})", kind)
    if keep and d.chance(0.5):  # as a norm does, which makes a kernel of several stages
        d.add(f"{x} {d.pick('-', '*', '+')} {y}", Kind.ROUNDED)


def product(d: Draft, x: Value) -> None:
    d.add(f"{x}.{d.pick('prod', 'cumprod')}({d.dim(x)})", Kind.SUMMED)


def softmax(d: Draft, x: Value) -> None:
    d.add(f"{d.floating(x)}.{d.pick('softmax', 'log_softmax')}({d.dim(x)})", Kind.SUMMED)


def locate(d: Draft, x: Value) -> None:
    dim = d.dim(x)
    name = d.pick("argmax", "argmin", "max", "min")
    part = "" if "arg" in name else f"[{d.between(0, 1)}]"
    index = d.add(f"{x}.{name}({dim}, keepdim=True){part}", Kind.EXACT)
    if part != "[0]" and d.chance(0.5):
        d.add(f"{d.operand(x.shape, x.dtype)}.gather({dim}, {index})", Kind.EXACT)


def scan(d: Draft, x: Value) -> None:
    if d.chance(0.7):
        d.add(f"{x}.cumsum({d.dim(x)})", Kind.SUMMED)
    else:
        d.add(f"{x}.{d.pick('cummax', 'cummin')}({d.dim(x)})[{d.between(0, 1)}]", Kind.EXACT)


def sort(d: Draft, x: Value) -> None:
    dim, down = d.dim(x), d.chance(0.5)
    if d.chance(0.7):
        call = f"sort(dim={dim}, descending={down}, stable=True)[{d.between(0, 1)}]"
    else:  # which of equal elements it takes is undefined
        call = f"detach().topk({d.between(1, 5)}, {dim}, largest={down})[0]"
    d.add(f"{x}.{call}", Kind.EXACT)


RULES = {reduce: 12, product: 0.7, softmax: 3, locate: 2, scan: 3, sort: 1.5}
