"""Running one program on the engine, in each setting that can change how it is compiled."""

import os
import re
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import engine
from fuzzing.generation import generate
from fuzzing.native import Invalid
from fuzzing.program import Program, Setting, script
from fuzzing.reference import Reference
from fuzzing.running import engine_results

_VARIANTS = 8  # the most templates that a product has
_WARNING_COUNT = re.compile(r"\d+ warnings? generated\.")  # from Oclgrind's compiler
_GENERAL_KERNELS = {"map", "reduce", "scan", "scatter", "merge"}


@dataclass(frozen=True)
class Outcome:
    symptom: str = ""  # equal for failures that look like the same fault; empty for a pass
    details: str = ""
    kernels: frozenset[str] = frozenset()  # the kinds that ran, known only without jit


class Checker:
    """Keeps the latest program's reference, which all of its settings share."""

    def __init__(self) -> None:
        self._reference: Reference | None = None

    def generate(self, seed: int, max_elements: int) -> tuple[Program, tuple[int, int]]:
        self._reference = generate(seed, max_elements)
        return self._reference.program, self._reference.sharpness()

    def check(self, program: Program, setting: Setting) -> Outcome:
        """A program that cannot be judged passes."""
        try:
            if self._reference is None or self._reference.program != program:
                self._reference = Reference(program)
            compare = partial(_compare, self._reference, setting)
            return heeding_oclgrind(compare) if _is_oclgrind(setting.device) else compare()
        except Invalid:
            return Outcome()


def _is_oclgrind(device: str) -> bool:
    return device.startswith("opencl") and "Oclgrind" in engine.device_info(device)["name"]


def heeding_oclgrind(run: Callable[[], Outcome]) -> Outcome:
    """Oclgrind writes to standard error for each race or bad access, and carries on."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        console = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            outcome = run()
        finally:
            os.dup2(console, 2)
            os.close(console)
        log.seek(0)
        report = _WARNING_COUNT.sub("", log.read(1 << 16)).strip()[:1500]
    return Outcome(f"Oclgrind: {' '.join(report.split()[:2])}", report) if report else outcome


def _compare(reference: Reference, setting: Setting) -> Outcome:
    module: dict = {"__name__": "program"}
    exec(script(reference.program, setting), module)
    try:
        with engine.profile(timed=setting.mode != "jit" and not setting.variant) as profile:
            results = engine_results(module["run"], setting.device, setting.variant)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        symptom = f"{type(error).__name__} in {Path(place.filename).name}, {place.name}"
        return Outcome(symptom, "".join(traceback.format_exception(error, limit=-5)))
    kernels = frozenset(record.name.split()[0] for record in profile.records)
    difference = reference.difference(results)
    return Outcome("wrong result" if difference else "", difference or "", kernels)


def trials(
    program: Program,
    device: str,
    modes: Sequence[str],
    check: Callable[[Program, Setting], Outcome],
) -> Iterator[tuple[Setting, Outcome]]:
    """Each mode, and then each further variant if a run without jit showed a template."""
    kernels: set[str] = set()
    for mode in modes:
        outcome = check(program, setting := Setting(device, mode))
        kernels |= outcome.kernels
        yield setting, outcome
    if kernels - _GENERAL_KERNELS:
        for variant in range(1, _VARIANTS):
            yield (setting := Setting(device, "fused", variant)), check(program, setting)
