"""Prints the results of a race."""

from collections.abc import Sequence

from benchmarks.race import Contender, disagreement


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for name, *cells in (header, *rows):
        line = [name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]
        print("  " + "  ".join(line), flush=True)


def print_race(title: str, contenders: Sequence[Contender], tolerance: float) -> bool:
    """Prints a row a contender, ours first, and returns whether all agree with ours."""
    ours = contenders[0]
    errors = [disagreement(ours, other) for other in contenders]
    rows = [
        [
            each.name,
            duration(each.seconds),
            duration(min(each.samples)),
            f"{each.seconds / ours.seconds:.2f}x",
            duration(each.first_seconds),
            "-" if each.peak_bytes is None else f"{each.peak_bytes / 2**20:,.1f} MiB",
            "" if each is ours else verdict(error, tolerance),
        ]
        for each, error in zip(contenders, errors, strict=True)
    ]
    print(f"\n{title}")
    print_table(["", "median", "best", "time / ours", "first run", "peak", "difference"], rows)
    return all(error <= tolerance for error in errors)


def verdict(error: float, tolerance: float) -> str:
    return f"{error:.1e} {'ok' if error <= tolerance else 'DISAGREES'}"


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} µs"
