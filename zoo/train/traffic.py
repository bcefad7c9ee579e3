"""Estimates the bytes that each device sends in a training step.

On a ring of n devices, a gather or a reduce-scatter sends (n - 1) / n of a tensor's bytes, and an
all-reduce is one of each. Sums travel in float32. Those of batch norm and of the loss are left out.
"""

from typing import Any

from engine import Tensor, nn
from zoo.config.schema import Config
from zoo.train.memory import context_of, working_bytes

_GATHERED_ANEW = 64 << 10  # bytes. A smaller weight stays whole from the forward pass on.


def bytes_sent(model: nn.Module, config: Config, needed_whole: list[Tensor]) -> int:
    """The model is not sharded. Its optimizers gather the parameters in `needed_whole`."""
    train = config.train
    batch = {"data": _data, "fsdp": _fsdp, "tensor": _tensor}[train.strategy](model, config)
    update = 0 if train.strategy == "data" else sum(each.nbytes for each in needed_whole)
    return (train.accumulate * batch + update) * (train.devices - 1) // train.devices


def _data(model: nn.Module, config: Config) -> int:
    return 2 * _gradients(model)


def _fsdp(model: nn.Module, config: Config) -> int:
    """A weight is gathered, in the working precision, for each pass that multiplies by it."""
    total, train = _gradients(model), config.train
    for name, weight in model.named_parameters():
        size = weight.numel() * min(working_bytes(train), weight.element_size())
        passes = 3 if train.checkpoint_activations and name.startswith("blocks.") else 2
        total += size * (passes if size >= _GATHERED_ANEW else 1)
    return total


def _tensor(model: Any, config: Config) -> int:
    """Each branch of a block sums the residual stream once forward and once backward, and a
    recomputed block sums its attention again. The embedding and the head add one each."""
    train, shape = config.train, model.config
    stream = 4 * train.batch_size * context_of(model, config) * shape.width
    sums = 5 if train.checkpoint_activations else 4
    if config.finetune.lora_rank and shape.block_sizes()[0].gated:
        sums += 3  # With adapters, the five products that read the stream are summed one by one.
    return int(2 * stream * (sums * shape.layers + 2))


def _gradients(model: nn.Module) -> int:
    return 4 * sum(each.numel() for each in model.parameters() if each.requires_grad)
