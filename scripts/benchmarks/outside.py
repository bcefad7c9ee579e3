"""Training steps of models from outside the zoo: one source, and the same weights."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch

import engine
from benchmarks import outside_models as published
from benchmarks import varied_models as varied
from benchmarks.kernels import print_slowest_kernels
from benchmarks.race import Contender, Options, disagreement, race
from benchmarks.reference import TORCH_DTYPES
from benchmarks.tables import duration, print_table, verdict
from benchmarks.varied_models import CLASSES, ITEMS, TOKENS
from zoo.config.values import choose
from zoo.devices.hardware import DTYPES

CHECKED_STEPS = 4
TOLERANCE = 0.05  # The libraries draw different dropout masks.
PICTURE = (3, 224, 224)


@dataclass(frozen=True)
class Work:
    make: Callable[[ModuleType], Any]
    rows: tuple[int, int]  # on a CPU and on a GPU
    shape: tuple[int, ...]  # of a row
    ids: int = 0  # how many there are, if it takes ids
    labels_each_id: bool = False

    def batch(self, options: Options) -> tuple[np.ndarray, np.ndarray]:
        random, rows = np.random.default_rng(0), options.batch_size or self.rows[options.on_gpu]
        shape = (rows, *self.shape)
        if not self.ids:
            return random.standard_normal(shape, np.float32), random.integers(0, CLASSES, rows)
        ids = random.zipf(1.1, shape) % self.ids
        return ids, random.integers(0, CLASSES, ids.size if self.labels_each_id else rows)


VARIED = {
    "encoder": Work(varied.encoder, (4, 32), (256,), TOKENS),
    "recommender": Work(varied.recommender, (1024, 8192), (26,), ITEMS),
    "windows": Work(varied.shifted_windows, (4, 64), PICTURE),
    "depthwise": Work(varied.depthwise, (4, 64), PICTURE),
    "decoder": Work(varied.decoder, (1, 4), (512,), TOKENS, True),
    "unet": Work(varied.unet, (2, 32), (3, 64, 64)),
    "sound": Work(varied.sound, (4, 32), (1, 16_000)),
}
OUTSIDE = VARIED | {
    "vit": Work(published.vision_transformer, (4, 128), PICTURE),
    "mobilenet": Work(published.mobilenet, (8, 128), PICTURE),
    "resnext": Work(published.resnext, (4, 128), PICTURE),
    "lstm": Work(published.lstm, (8, 128), (64,), TOKENS, True),
    "translator": Work(published.translator, (4, 64), (128,), TOKENS, True),
    "gpt": Work(published.gpt, (4, 64), (256,), TOKENS, True),
}
PLAIN = VARIED | {"tiny": Work(partial(varied.encoder, width=16, heads=2), (4, 4), (8,), TOKENS)}


def _loss(library: ModuleType, model: Any, dtype: Any, inputs: Any, labels: Any) -> Any:
    with library.autocast(inputs.device.type, dtype, enabled=dtype != library.float32):
        return library.nn.functional.cross_entropy(model(inputs), labels)


def _step(loss_of: Callable[..., Any], optimizer: Any, *batch: Any) -> Any:
    optimizer.zero_grad()
    loss = loss_of(*batch)
    loss.backward()
    optimizer.step()
    return loss.detach()


def _contender(title: str, work: Work, weights: dict[str, Any], options: Options) -> Contender:
    """PyTorch gets channels last, tuned cuDNN and a fused optimizer."""
    ours = title.startswith("zoo")
    library: Any = engine if ours else torch
    device, dtypes = (options.device, DTYPES) if ours else (options.peer, TORCH_DTYPES)
    model = work.make(library)
    model.load_state_dict({key: library.tensor(value) for key, value in weights.items()})
    model.to(device)
    inputs, labels = (library.tensor(x, device=device) for x in work.batch(options))
    if not ours and inputs.ndim == 4:
        model.to(memory_format=torch.channels_last)
        inputs = inputs.to(memory_format=torch.channels_last)
    optimizer = library.optim.AdamW(model.parameters(), 1e-4, fused=True)
    loss_of = partial(_loss, library, model, dtypes[options.dtype])
    loss_of = torch.compile(loss_of, dynamic=False) if title == "compiled" else loss_of
    step = partial(_step, loss_of, optimizer)
    step = engine.jit(step) if title == "zoo jit" else step
    return Contender(title if ours else f"torch {title}", lambda: step(inputs, labels).item())


def _races(
    table: dict[str, Work], titles: list[str], options: Options
) -> Iterator[tuple[str, list[Contender]]]:
    torch.backends.cudnn.benchmark = True
    for name in [choose(options.model, table, "--model")] if options.model else table:
        torch.manual_seed(0)
        torch.compiler.reset()
        weights = {key: x.numpy() for key, x in table[name].make(torch).state_dict().items()}
        contenders = [_contender(title, table[name], weights, options) for title in titles]
        race(contenders, options, CHECKED_STEPS)
        if options.model and options.kernels:
            print_slowest_kernels(contenders[0].run, options)
        yield name, contenders


def _compare(table: dict[str, Work], titles: list[str], options: Options) -> bool:
    """The first contender is set against the fastest of PyTorch's."""
    rows, ratios, errors = [], [], []
    for name, contenders in _races(table, titles, options):
        ours, peers = contenders[0], [x for x in contenders if x.name.startswith("torch")]
        ratios.append(min(peer.seconds for peer in peers) / ours.seconds)
        errors.append(max(disagreement(ours, other) for other in contenders))
        times = [duration(each.seconds) for each in contenders]
        rows.append([name, *times, f"{ratios[-1]:.2f}", verdict(errors[-1], TOLERANCE)])
    print(f"\nA step that reads its loss; the losses of {CHECKED_STEPS} steps are compared")
    print_table(["", *titles, "speed ratio", "difference"], rows)
    print(f"  geometric mean {statistics.geometric_mean(ratios):.2f}")
    return max(errors) <= TOLERANCE


def plain_steps(options: Options) -> bool:
    return _compare(PLAIN, ["zoo", "zoo jit", "eager"], options)


def compiled_steps(options: Options) -> bool:
    return _compare(OUTSIDE, ["zoo jit", "eager", *["compiled"] * options.compiled], options)
