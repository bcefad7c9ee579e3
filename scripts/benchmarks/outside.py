"""One training step of a model from outside the zoo, on a random batch, from the same weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch

import engine
from benchmarks import outside_models
from benchmarks.kernels import print_slowest_kernels
from benchmarks.model_steps import TOLERANCES
from benchmarks.race import Contender, Options, race
from benchmarks.reference import TORCH_DTYPES
from benchmarks.steps import CHECKED_STEPS
from benchmarks.tables import print_race
from engine import optim
from zoo.devices.hardware import DTYPES

# Small rates, as in a run's first steps. Larger ones magnify rounding from step to step.
ADAMW, SGD = ("AdamW", {"lr": 1e-4}), ("SGD", {"lr": 1e-4, "momentum": 0.9, "weight_decay": 4e-5})


@dataclass(frozen=True)
class Work:
    title: str
    model: Callable[[ModuleType], Any]
    inputs: np.ndarray
    labels: np.ndarray
    optimizer: tuple[str, dict[str, float]]


def _images(rows: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    images = random.standard_normal((rows, 3, 224, 224), np.float32)
    return images, random.integers(0, outside_models.CLASSES, rows)


def _vit(options: Options, random: np.random.Generator) -> Work:
    rows = options.batch_size or (128 if options.on_gpu else 8)
    model = partial(outside_models.vision_transformer, width=384, heads=6, layers=12)
    return Work(f"ViT-S/16 step, {rows} images of 224×224", model, *_images(rows, random), ADAMW)


def _mobilenet(options: Options, random: np.random.Generator) -> Work:
    rows = options.batch_size or (128 if options.on_gpu else 16)
    title = f"MobileNetV2 step, {rows} images of 224×224"
    return Work(title, outside_models.mobilenet, *_images(rows, random), SGD)


def _lstm(options: Options, random: np.random.Generator) -> Work:
    width, steps, rows = (1024, 128, 128) if options.on_gpu else (512, 64, 32)
    rows, vocabulary = options.batch_size or rows, options.vocabulary or 10_000
    tokens = random.integers(0, vocabulary, (steps + 1, rows))
    title = f"LSTM step, 2 layers of {width}, {rows}×{steps} tokens of {vocabulary:,} kinds"
    model = partial(outside_models.language_model, vocabulary=vocabulary, width=width)
    return Work(title, model, tokens[:-1], tokens[1:].ravel(), ADAMW)


_WORK = {"vit": _vit, "mobilenet": _mobilenet, "lstm": _lstm}


def _loss(library: ModuleType, model: Any, dtype: Any, inputs: Any, labels: Any) -> Any:
    with library.autocast(inputs.device.type, dtype, enabled=dtype != library.float32):
        return library.nn.functional.cross_entropy(model(inputs), labels)


def _step(loss_of: Callable[..., Any], optimizer: Any, *batch: Any) -> Any:
    loss = loss_of(*batch)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def _peer(work: Work, weights: dict[str, np.ndarray], options: Options, name: str) -> Contender:
    """With autocast, channels last, tuned cuDNN and a fused optimizer."""
    torch.backends.cudnn.benchmark = True
    layout = torch.channels_last if work.inputs.ndim == 4 else torch.preserve_format
    model = work.model(torch)
    model.load_state_dict({key: torch.tensor(value) for key, value in weights.items()})
    model.to(options.peer, memory_format=layout)
    kind, settings = work.optimizer
    optimizer = getattr(torch.optim, kind)(model.parameters(), **settings, fused=True)
    inputs, labels = (torch.tensor(x, device=options.peer) for x in (work.inputs, work.labels))
    loss_of = partial(_loss, torch, model, TORCH_DTYPES[options.dtype])
    loss_of = torch.compile(loss_of, dynamic=False) if name == "compiled" else loss_of
    run = partial(_step, loss_of, optimizer, inputs.to(memory_format=layout), labels)
    return Contender(f"torch {name}", run)


def outside_step(name: str, options: Options) -> bool:
    engine.manual_seed(0)
    work = _WORK[name](options, np.random.default_rng(0))
    model = work.model(engine).to(options.device)
    kind, settings = work.optimizer
    optimizer = getattr(optim, kind)(model.parameters(), **settings)
    batch = [engine.tensor(x, device=options.device) for x in (work.inputs, work.labels)]
    state = [x for each in optimizer.state.values() for x in each.values()]
    engine.realize(*batch, *model.state_dict().values(), *state)
    weights = {key: value.clone().numpy() for key, value in model.state_dict().items()}
    loss_of = partial(_loss, engine, model, DTYPES[options.dtype])
    step = engine.jit(lambda *batch: _step(loss_of, optimizer, *batch))

    peers = ["eager", *(["compiled"] if options.compiled else [])]
    contenders = [Contender("zoo", partial(step, *batch))]
    contenders += [_peer(work, weights, options, peer) for peer in peers]
    race(contenders, options, CHECKED_STEPS)
    title = f"{work.title}; the losses of {CHECKED_STEPS} steps are compared"
    agree = print_race(title, contenders, TOLERANCES[options.dtype])
    if options.kernels:
        print_slowest_kernels(contenders[0].run, options)
    return agree
