"""The manual's custom RMSNorm kernel, against the built-in operation."""

import runpy
from pathlib import Path

import engine
import engine.nn.functional as F
from benchmarks.race import Contender, Options, race
from benchmarks.tables import print_race
from zoo.devices.hardware import DTYPES

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "rms_norm.py"


def custom_kernel(options: Options) -> bool:
    rows, width = (32768 if options.on_gpu else 4096), 2048
    x = engine.randn(rows, width, device=options.device).to(DTYPES[options.dtype])
    weight = engine.rand(width, device=options.device).to(x.dtype)
    engine.realize(x, weight)
    custom = engine.jit(runpy.run_path(str(EXAMPLE))["rms_norm"], pure=True)
    built_in = engine.jit(lambda x, weight: F.rms_norm(x, (width,), weight, 1e-6), pure=True)
    contenders = [
        Contender("zoo built-in", lambda: built_in(x, weight)),
        Contender("zoo custom", lambda: custom(x, weight)),
    ]
    race(contenders, options, checked_runs=1)
    return print_race(f"RMSNorm of {rows} rows of {width}", contenders, 1e-2)
