"""Random training loops whose Python state, control flow and shapes change now and then.

Most steps repeat an earlier one, so a look-up that misses a change gives a stale result.
"""

import random
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import torch

import engine

STEPS, WIDTH = 14, 4
# Each takes the library, the model, its input, and whether its own switch is on.
LAYERS: dict[str, Callable[[Any, Any, Any, bool], Any]] = {
    "branch": lambda lib, m, x, on: m.second(x) if on else x,
    "order": lambda lib, m, x, on: m.first(m.second(x)) if on else m.second(m.first(x)),
    "operand": lambda lib, m, x, on: x * (m.first if on else m.second).bias,
    "twice": lambda lib, m, x, on: (y := x.tanh()) * (y if on else x),
    "number": lambda lib, m, x, on: x * (0.5 + on),
    "detach": lambda lib, m, x, on: x + (x.detach() if on else x).sin(),
    "slice": lambda lib, m, x, on: x + x[int(on) : int(on) + 1],
    "untracked slice": lambda lib, m, x, on: x * m.table[int(on) : int(on) + 1],
    "slope": lambda lib, m, x, on: lib.nn.functional.leaky_relu(x, 0.1 + on),
    "eps": lambda lib, m, x, on: lib.nn.functional.layer_norm(x, (WIDTH,), eps=0.1 + on),
    "softmax": lambda lib, m, x, on: x + x.softmax(int(on)),
    "gelu": lambda lib, m, x, on: lib.nn.functional.gelu(x, approximate="tanh" if on else "none"),
    "clamp": lambda lib, m, x, on: x.clamp(max=0.3 + on),
    "power": lambda lib, m, x, on: x.tanh() ** (2 + on),
    "norm": lambda lib, m, x, on: m.norm.train(on)(x),
    "padding": lambda lib, m, x, on: (
        x + lib.nn.functional.embedding(m.ids, m.first.weight, int(on)).mean(0)
    ),
    "attention": lambda lib, m, x, on: lib.nn.functional.scaled_dot_product_attention(
        *[x[None, None]] * 3, is_causal=on
    )[0, 0],
    "count": lambda lib, m, x, on: m.count.add_(1 + on).clone() * 0.01 + x,
}
HABITS = ("rows", "rate", "freeze", "accumulate", "clip", "read first", "keep", "smooth", "ragged")


def _model(lib: ModuleType, device: str, values: np.ndarray) -> Any:
    nn, model = lib.nn, lib.nn.Module()
    model.first, model.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
    model.norm = nn.BatchNorm1d(WIDTH, eps=0.1)
    buffers = {"table": values[0], "ids": np.arange(3), "count": np.zeros(())}
    for name, value in buffers.items():
        model.register_buffer(name, lib.tensor(value))
    model.double()
    with lib.no_grad():
        for parameter, value in zip(model.parameters(), values[1:], strict=False):
            parameter.copy_(lib.tensor(value if parameter.ndim == 2 else value[0]))
    return model.to(device)


def _results(seed: int, lib: ModuleType, device: str, jitted: bool) -> list[float]:
    choices, numbers = random.Random(seed), np.random.default_rng(seed)
    layers = choices.sample(sorted(LAYERS), 3)
    switches = {name: choices.random() < 0.5 for name in (*layers, *HABITS)}
    changing = [*choices.sample(layers, 2), choices.choice(HABITS)]
    model = _model(lib, device, numbers.uniform(-1, 1, (7, WIDTH, WIDTH)))
    optimizer = lib.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)

    def step(x: Any, labels: Any) -> tuple[Any, Any]:
        if not switches["accumulate"]:
            optimizer.zero_grad()
        x = model.first(x)
        for name in layers:
            x = LAYERS[name](lib, model, x, switches[name])
        loss = lib.nn.functional.cross_entropy(x, labels, label_smoothing=switches["smooth"] / 4)
        if switches["read first"] and not jitted:
            loss.item()
        loss.backward()
        if switches["clip"]:
            lib.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        return loss.detach(), x.detach() if switches["keep"] else None

    run, kept = engine.jit(step) if jitted else step, []
    for _ in range(STEPS):
        if choices.random() < 0.4:
            switches[name] = not switches[name := choices.choice(changing)]
        optimizer.param_groups[0]["lr"] = 0.05 * (1 + switches["rate"])
        model.first.bias.requires_grad_(not switches["freeze"])
        rows = choices.randrange(2, 30) if switches["ragged"] else 3 + switches["rows"]
        batch = numbers.uniform(-1, 1, (rows, WIDTH)), numbers.integers(WIDTH, size=rows)
        kept += run(*(lib.tensor(x, device=device) for x in batch))
    kept += model.state_dict().values()
    return [value for x in kept if x is not None for value in x.flatten().tolist()]


def failing_modes(seed: int, device: str) -> list[str]:
    """Of "plain" and "jit", those in which the seed's loop differs from PyTorch's."""
    expected = _results(seed, torch, "cpu", jitted=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*traced again")
        found = {mode: _results(seed, engine, device, mode == "jit") for mode in ("plain", "jit")}
    return [mode for mode, x in found.items() if not np.allclose(x, expected, 1e-6, 1e-8)]
