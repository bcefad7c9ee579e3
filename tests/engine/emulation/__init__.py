"""NVIDIA's back end on NumPy: a card of each generation.

Tests take the fixture `card` from `fixtures`. The warps of a block run in one order of many, so
a race may go unseen. So does all that the assembler decides, such as the use of registers.
"""

from dataclasses import replace

from engine.targets import nvidia
from tests.engine.emulation import device

BACKEND = replace(
    nvidia.BACKEND,
    name="emulated",
    count=lambda: len(device.TARGETS),
    open_device=device.EmulatedDevice,
    baselines={},
    print=device.register,
    compiler=None,
    connect=None,
)
