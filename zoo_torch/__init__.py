"""`torch.compile(model, backend="zoo")`: PyTorch's graphs on the engine.

This is the only package that imports PyTorch.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from zoo_torch.program import Program, left_to_pytorch

__all__ = ["left_to_pytorch"]


def backend(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The one option is `device`, the engine's device to compute on. `mode` changes nothing."""
    if unknown := sorted({*(options or {})} - {"device"}):
        raise ValueError(f'the zoo back end has no option {unknown[0]!r}; its only one is "device"')
    program = Program(graph, example_inputs, (options or {}).get("device"))
    return lambda *arguments: program.run(arguments)
