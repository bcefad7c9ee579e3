"""The cost of a kernel launch: a chain of products too small to take any time themselves."""

from typing import Any

import numpy as np
import torch

import engine
from benchmarks.race import Contender, Options, race
from benchmarks.tables import duration, print_race

LENGTH = 500
WIDTH = 8


def chain(x: Any, rotation: Any) -> Any:
    for _ in range(LENGTH):
        x = x @ rotation
    return x


def replay(options: Options) -> bool:
    random = np.random.default_rng(0)
    start = random.standard_normal((WIDTH, WIDTH), np.float32)
    arrays = (start, np.linalg.qr(start)[0])
    ours = [engine.tensor(array, device=options.device) for array in arrays]
    theirs = [torch.tensor(array, device=options.peer) for array in arrays]
    jitted = engine.jit(chain, pure=True)
    contenders = [
        Contender("zoo", lambda: jitted(*ours)),
        Contender("torch eager", lambda: chain(*theirs)),
    ]
    race(contenders, options)
    agree = print_race(f"{LENGTH} chained {WIDTH}x{WIDTH} products in fp32", contenders, 1e-3)
    with engine.profile() as profile:
        jitted(*ours)
    each = duration(contenders[0].seconds / profile.kernels)
    print(f"  zoo launches {profile.kernels} kernels, at {each} each")
    return agree
