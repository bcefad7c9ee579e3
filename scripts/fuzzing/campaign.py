"""Handing seeds to workers, saving what fails, and keeping the tally."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fuzzing.checking import Outcome, trials
from fuzzing.program import Program, Setting, script
from fuzzing.shrinking import shrink
from fuzzing.worker import Lost, Worker


@dataclass
class Tally:
    programs: int = 0
    runs: int = 0
    findings: int = 0
    seconds: float = 0.0
    kernels: Counter[str] = field(default_factory=Counter)  # programs that had each kind


@dataclass
class Campaign:
    seeds: Iterator[int]
    deadline: float  # of time.monotonic, after which nothing new starts
    devices: Sequence[str]
    modes: Sequence[str]
    max_elements: int
    shrink_seconds: float
    folder: Path
    tallies: defaultdict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))
    sharp_results: int = 0
    results: int = 0
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def work(self, worker: Worker) -> None:
        """Take seeds until they or the time run out. Each worker has a thread that calls this."""
        while time.monotonic() < self.deadline and (seed := next(self.seeds, None)) is not None:
            try:
                program, (sharp, results) = worker.generate(seed, self.max_elements)
            except Lost as error:
                print(
                    f"seed {seed} is skipped: without the engine, its process {error}", flush=True
                )
                continue
            with self._lock:
                self.sharp_results += sharp
                self.results += results
            for device in self.devices:
                self._try(worker, seed, program, device)

    def _try(self, worker: Worker, seed: int, program: Program, device: str) -> None:
        start, outcomes = time.monotonic(), []
        for setting, outcome in trials(program, device, self.modes, worker.check):
            outcomes.append(outcome)
            if outcome.symptom:
                self._report(worker, seed, program, setting, outcome)
            if outcome.symptom or time.monotonic() > self.deadline:
                break
        with self._lock:
            tally = self.tallies[device]
            tally.programs += 1
            tally.runs += len(outcomes)
            tally.findings += bool(outcomes[-1].symptom)
            tally.seconds += time.monotonic() - start
            tally.kernels.update({kind for outcome in outcomes for kind in outcome.kernels})

    def _report(
        self, worker: Worker, seed: int, program: Program, setting: Setting, outcome: Outcome
    ) -> None:
        outcomes = {program: outcome}

        def fails(candidate: Program) -> bool:
            outcomes[candidate] = worker.check(candidate, setting)
            return outcomes[candidate].symptom == outcome.symptom

        small = shrink(program, fails, self.shrink_seconds)
        path = self.folder / f"seed_{seed}_{setting.device.replace(':', '_')}.py"
        notes = [
            f"Seed {seed} on {setting}: {outcome.symptom}",
            *outcomes[small].details.splitlines(),
            f"Run with: PYTHONPATH=.:scripts python {path}",
        ]
        text = "".join(f"# {line}\n" for line in notes) + script(small, setting)
        print(text, flush=True)
        self.folder.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def summary(self) -> Iterator[str]:
        for device, tally in self.tallies.items():
            yield (
                f"{device}: {tally.programs} programs, {tally.runs} runs, "
                f"{tally.findings} findings, {tally.seconds:.0f} s of workers' time"
            )
            if tally.kernels:
                kinds = ", ".join(f"{kind} {count}" for kind, count in tally.kernels.most_common())
                yield f"  programs with each kind of kernel: {kinds}"
        yield f"An error of 10% would have shown in {self.sharp_results} of {self.results} results."
