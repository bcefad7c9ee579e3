"""NVIDIA's back end on NumPy: emulated:0 is an sm_80 card, and emulated:1 an sm_90 one.

Tests take the fixture `card` from `fixtures`. Lanes of one warp run in step, so a missing warp
barrier goes unseen, as do the assembler's limits on registers.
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
