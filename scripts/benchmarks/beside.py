"""Times zoo's side of some benchmarks in another checkout and in this one, in turns.

    python scripts/benchmarks/beside.py OTHER_CHECKOUT TURNS WORKLOAD... [OPTIONS OF scripts/bench]

Each checkout runs its own `scripts/bench`, in a process of its own. The first turn has empty
caches, and gives the first run's time.
"""

import json
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
_RECORD = "--record"

Record = dict[str, Any]


def record(result: str, arguments: Sequence[str]) -> None:
    """Runs the checkout that is on the path, with each peer's results taken from zoo's."""
    from benchmarks import command, race

    whole, run_workload, names, records = race.race, command.run_workload, [], []

    def without_peers(contenders: Sequence[race.Contender], *options: Any, **named: Any) -> None:
        ours = [each for each in contenders if each.name.startswith("zoo")]
        whole(ours or contenders, *options, **named)
        for each in ours:
            records.append({"name": names[-1], "first": each.first_seconds, "time": each.seconds})
        for peer in contenders:
            if not peer.samples:
                peer.outputs, peer.samples, peer.first_seconds = ours[0].outputs, [1.0], 1.0

    def named_workload(name: str, options: race.Options) -> bool:
        names.append(name)
        run_workload(name, options)
        return True

    race.race, command.run_workload = without_peers, named_workload
    sys.argv = ["scripts/bench", *arguments, "--no-compile", "--kernels", "0"]
    try:
        runpy.run_path(str(Path(command.__file__).parents[1] / "bench"), run_name="__main__")
    finally:
        Path(result).write_text(json.dumps(records))


def measure(tree: Path, scratch: Path, arguments: Sequence[str]) -> list[Record]:
    paths = [str(tree), str(tree / "scripts"), os.environ.get("PYTHONPATH", "")]
    places = {"ENGINE_CACHE": "engine", "CUDA_CACHE_PATH": "cuda", "POCL_CACHE_DIR": "pocl"}
    environment = {name: str(scratch / folder) for name, folder in places.items()}
    scratch.mkdir(exist_ok=True)
    subprocess.run(
        [sys.executable, "-P", __file__, _RECORD, result := scratch / "result.json", *arguments],
        env=os.environ | environment | {"PYTHONPATH": os.pathsep.join(filter(None, paths))},
        stdout=subprocess.DEVNULL,
        check=True,
    )
    return json.loads(result.read_text())


def main(other: str, turns: str, *arguments: str) -> None:
    sides: list[list[list[Record]]] = [[], []]
    with tempfile.TemporaryDirectory() as scratch:
        for turn in range(int(turns)):
            for side in (0, 1)[:: -1 if turn % 2 else 1]:
                tree = (Path(other).resolve(), ROOT)[side]
                sides[side].append(measure(tree, Path(scratch, str(side)), arguments))
    theirs, ours = ([each["name"] for each in side[0]] for side in sides)
    if unlike := sorted(name for name in {*ours} if ours.count(name) != theirs.count(name)):
        sys.exit(f"The two checkouts time different rows in {', '.join(unlike)}. Leave that out.")
    print(f"{'':12}{'other, ms':>12}{'this, ms':>12}{'speed':>8}{'noise':>8}   first run, s")
    speeds, firsts = [], []
    for old, new in zip(*(zip(*side, strict=True) for side in sides), strict=True):
        times = [[each["time"] for each in runs] for runs in (old, new)]
        before, after = map(statistics.median, times)
        noise = max(max(runs) / min(runs) - 1 for runs in times)
        speeds.append(before / after)
        firsts.append(first := (old[0]["first"], new[0]["first"]))
        row = f"{old[0]['name']:12}{1e3 * before:12.3f}{1e3 * after:12.3f}{speeds[-1]:8.1%}"
        print(f"{row}{noise:8.1%}   {first[0]:.2f} / {first[1]:.2f}")
    totals = " / ".join(f"{sum(side):.2f}" for side in zip(*firsts, strict=True))
    print(f"geometric mean {statistics.geometric_mean(speeds):.1%}; first runs {totals} s")


if __name__ == "__main__":
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    if sys.argv[1] == _RECORD:
        record(sys.argv[2], sys.argv[3:])
    else:
        main(*sys.argv[1:])
