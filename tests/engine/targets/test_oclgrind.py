"""OpenCL kernels on Oclgrind, a simulator that reports races and bad accesses."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
pytestmark = pytest.mark.skipif(not shutil.which("oclgrind"), reason="Oclgrind is not installed")

PROGRAM = """
import sys, engine
from engine.ir.builder import Builder

if "without barriers" in sys.argv:
    Builder.barrier = lambda self: None
assert "Oclgrind" in engine.device_info("opencl")["name"]
x = engine.arange(37 * 41, device="opencl").reshape(37, 41).sin()
y = (x @ x.t()).softmax(1)
engine.realize(y.sum(0), y.cumsum(1), y.sort(1).values, y.index_add(0, y.argmax(1), y))

wide = x.repeat(1, 4)[:, :160]
codes, scales = (wide.abs() * 15).to(engine.uint8), wide[:, :5].half()
table = engine.nn.BlockFormat(4, levels=tuple(range(16)))
matrix = engine.nn.QuantizedMatrix.from_codes(table, codes, scales)
engine.realize(wide[:2] @ wide.T, matrix(wide[:2]))
heads, pages = wide[:2, :48].view(1, 2, 2, 24), engine.tensor([[1, 0]], device="opencl")
cache = engine.nn.PagedCache(2, 1, 24, device="opencl")
cache.attend(heads, heads[:, :1], heads[:, 1:], pages, pages + 20).realize()
engine.synchronize("opencl")
"""


def reports(cache, *arguments):
    command = ["oclgrind", "--data-races", "--max-errors", "5", sys.executable, "-c", PROGRAM]
    environment = os.environ | {"ENGINE_CACHE": str(cache)}
    done = subprocess.run(
        [*command, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stderr


def test_each_kind_of_kernel_is_clean(tmp_path):
    assert reports(tmp_path) == ""


@pytest.mark.exhaustive
def test_a_planted_race_is_reported(tmp_path):
    assert "data race at local memory" in reports(tmp_path, "without barriers")
