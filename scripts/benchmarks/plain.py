"""A training step as it is written for PyTorch, with no `jit` and with its loss read."""

import statistics
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch

import engine
from benchmarks import varied_models as models
from benchmarks.race import Contender, Options, disagreement, race
from benchmarks.reference import TORCH_DTYPES
from benchmarks.tables import duration, print_table, verdict
from zoo.config.values import choose
from zoo.devices.hardware import DTYPES

CHECKED_STEPS = 4
TOLERANCE = 0.05  # The libraries draw different dropout masks.
# A model, its rows on a GPU and on a CPU, a row's shape, and how many ids it has, if it takes ids.
WORK: dict[str, tuple[Callable[[ModuleType], Any], int, int, tuple[int, ...], int]] = {
    "encoder": (models.encoder, 32, 4, (256,), models.TOKENS),
    "recommender": (models.recommender, 8192, 1024, (26,), models.ITEMS),
    "windows": (models.shifted_windows, 64, 4, (3, 224, 224), 0),
    "depthwise": (models.depthwise, 64, 4, (3, 224, 224), 0),
    "decoder": (models.decoder, 4, 1, (512,), models.TOKENS),
    "unet": (models.unet, 32, 2, (3, 64, 64), 0),
    "sound": (models.sound, 32, 4, (1, 16_000), 0),
    "tiny": (partial(models.encoder, width=16, heads=2), 4, 4, (8,), models.TOKENS),
}


def _step(library: ModuleType, model: Any, optimizer: Any, dtype: Any, *batch: Any) -> Any:
    inputs, labels = batch
    optimizer.zero_grad()
    with library.autocast(inputs.device.type, dtype, enabled=dtype != library.float32):
        loss = library.nn.functional.cross_entropy(model(inputs), labels)
    loss.backward()
    optimizer.step()
    return loss.detach()


def _contenders(name: str, options: Options) -> list[Contender]:
    make, on_gpu, on_cpu, shape, ids = WORK[name]
    random, shape = np.random.default_rng(0), (on_gpu if options.on_gpu else on_cpu, *shape)
    inputs = random.zipf(1.1, shape) % ids if ids else random.standard_normal(shape, np.float32)
    labels = random.integers(0, models.CLASSES, inputs.size if name == "decoder" else len(inputs))
    torch.manual_seed(0)
    weights = {key: value.numpy() for key, value in make(torch).state_dict().items()}

    def contender(title: str, library: ModuleType, wrap: Callable[..., Any]) -> Contender:
        device, dtypes = (
            (options.device, DTYPES) if library is engine else (options.peer, TORCH_DTYPES)
        )
        model = make(library)
        model.load_state_dict({key: library.tensor(value) for key, value in weights.items()})
        optimizer = library.optim.AdamW(model.to(device).parameters(), 1e-4, fused=True)
        batch = [library.tensor(x, device=device) for x in (inputs, labels)]
        step = wrap(partial(_step, library, model, optimizer, dtypes[options.dtype]))
        return Contender(title, lambda: step(*batch).item())

    return [
        contender("zoo", engine, partial),
        contender("zoo jit", engine, engine.jit),
        contender("torch eager", torch, partial),
    ]


def plain_loops(options: Options) -> bool:
    torch.backends.cudnn.benchmark = True
    rows, ratios, errors = [], [], []
    for name in [choose(options.model, WORK, "--model")] if options.model else WORK:
        race(contenders := _contenders(name, options), options, CHECKED_STEPS)
        ours, _, peer = contenders
        ratios.append(peer.seconds / ours.seconds)
        errors.append(max(disagreement(ours, other) for other in contenders))
        times = [duration(each.seconds) for each in contenders]
        rows.append([name, *times, f"{ratios[-1]:.2f}", verdict(errors[-1], TOLERANCE)])
    print(f"\nA step that reads its loss; the losses of {CHECKED_STEPS} steps are compared")
    print_table(["", "no jit", "jit", "torch eager", "speed ratio", "difference"], rows)
    print(f"  geometric mean {statistics.geometric_mean(ratios):.2f}")
    return max(errors) <= TOLERANCE
