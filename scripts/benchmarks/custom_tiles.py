"""The manual's custom kernels over tiles, against PyTorch's product and attention."""

import runpy
from functools import partial
from pathlib import Path

import numpy as np
import torch

import engine
from benchmarks.race import Contender, Options, race
from benchmarks.reference import TORCH_DTYPES
from benchmarks.tables import print_race
from zoo.devices.hardware import DTYPES

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
TOLERANCES = {"fp32": 1e-4, "bf16": 2e-2, "fp16": 4e-3}


def custom_tiles(options: Options) -> bool:
    size = 4096 if options.on_gpu else 512
    attend = torch.nn.functional.scaled_dot_product_attention
    works = {
        "matmul": (torch.mm, (2, size, size)),
        "flash_attention": (attend, (3, size // 1024 + 1, 8, size, 64)),
    }
    agree = True
    for name, (peer, shape) in works.items():
        arrays = np.random.default_rng(0).standard_normal(shape, np.float32)
        ours = [engine.tensor(x, device=options.device).to(DTYPES[options.dtype]) for x in arrays]
        engine.realize(*ours)
        theirs = [torch.tensor(x).to(options.peer, TORCH_DTYPES[options.dtype]) for x in arrays]
        custom = engine.jit(runpy.run_path(str(EXAMPLES / f"{name}.py"))[name], pure=True)
        contenders = [
            Contender("zoo custom", partial(custom, *ours)),
            Contender("torch", partial(peer, *theirs)),
        ]
        race(contenders, options)
        title = f"The example {name} on {'x'.join(map(str, shape[1:]))}"
        agree &= print_race(title, contenders, TOLERANCES[options.dtype])
    return agree
