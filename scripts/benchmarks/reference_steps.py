"""A training step in PyTorch for a module that returns its loss, with a recipe's one optimizer."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

import engine
from benchmarks.reference import TORCH_DTYPES
from zoo.config.schema import Config
from zoo.devices.hardware import choose_dtype


class Layerwise(torch.optim.Optimizer):
    """LARS, or with betas LAMB. PyTorch has neither, so these use its multi-tensor operations."""

    def __init__(self, groups: list[dict], **arguments) -> None:
        super().__init__(groups, arguments)

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            weights = group["params"]
            if "first" not in group:
                group["first"], group["step"] = [torch.zeros_like(each) for each in weights], 0
            rule = self._lamb if "betas" in group else self._lars
            changes = rule(group, weights, [each.grad for each in weights])
            torch._foreach_add_(weights, changes, alpha=-group["lr"])

    def _lars(self, group: dict, weights: list[Tensor], gradients: list[Tensor]) -> list[Tensor]:
        if decay := group["weight_decay"]:
            sizes, slopes = _norms(weights), _norms(gradients)
            trust = group["trust_coeff"] * sizes / (slopes + decay * sizes + group["eps"])
            torch._foreach_add_(gradients, weights, alpha=decay)
            torch._foreach_mul_(gradients, trust.where(sizes * slopes > 0, 1).unbind())
        torch._foreach_mul_(group["first"], group["momentum"])
        torch._foreach_add_(group["first"], gradients)
        return group["first"]

    def _lamb(self, group: dict, weights: list[Tensor], gradients: list[Tensor]) -> list[Tensor]:
        if "second" not in group:
            group["second"] = [torch.zeros_like(each) for each in weights]
        (slow, slower), group["step"] = group["betas"], group["step"] + 1
        torch._foreach_lerp_(group["first"], gradients, 1 - slow)
        torch._foreach_mul_(group["second"], slower)
        torch._foreach_addcmul_(group["second"], gradients, gradients, 1 - slower)
        changes = gradients  # Their memory is free now.
        torch._foreach_copy_(changes, group["second"])
        torch._foreach_div_(changes, 1 - slower ** group["step"])
        torch._foreach_sqrt_(changes)
        torch._foreach_add_(changes, group["eps"])
        torch._foreach_mul_(changes, 1 - slow ** group["step"])
        torch._foreach_reciprocal_(changes)
        torch._foreach_mul_(changes, group["first"])
        if decay := group["weight_decay"]:
            torch._foreach_add_(changes, weights, alpha=decay)
            sizes, lengths = _norms(weights), _norms(changes)
            torch._foreach_mul_(changes, (sizes / lengths).where(sizes * lengths > 0, 1).unbind())
        return changes


def _norms(tensors: list[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(tensors))


class StepReference:
    """With autocast, tuned cuDNN, and PyTorch's fused optimizer where it has one."""

    def __init__(
        self,
        model: nn.Module,
        weights: Mapping[str, engine.Tensor] | None,  # None if the model has them already
        config: Config,
        device: str,
        layout: torch.memory_format = torch.preserve_format,
        compiled: bool = False,
    ) -> None:
        torch.backends.cudnn.benchmark = True
        if weights:
            model.load_state_dict({k: torch.tensor(v.detach().numpy()) for k, v in weights.items()})
        self.model, self._train = model.to(device, memory_format=layout), config.train
        self._loss = torch.compile(model, dynamic=False) if compiled else model
        self._kind = torch.device(device).type
        (entry,) = config.optimizer.values()
        groups = [{"params": [p for p in model.parameters() if (p.ndim > 1) == n]} for n in (1, 0)]
        if not entry.group.decay_vectors:
            groups[1]["weight_decay"] = 0.0
        if kind := {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}.get(entry.name):
            shared = {key: each for key, each in entry.arguments.items() if key != "state_dtype"}
            self.optimizer = kind(groups, **shared, fused=True)
        else:
            self.optimizer = Layerwise(groups, **entry.arguments)
        self._scaler = torch.amp.GradScaler(self._kind, enabled=config.train.dtype == "fp16")

    def precision(self) -> torch.autocast:
        dtype = TORCH_DTYPES[choose_dtype(self._train.dtype, self._kind)]
        return torch.autocast(self._kind, dtype, enabled=dtype != torch.float32)

    def step(self, *batch: Tensor) -> Tensor:
        with self.precision():
            loss = self._loss(*batch)
        self._scaler.scale(loss).backward()
        if self._train.clip_norm:
            self._scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), self._train.clip_norm, foreach=True)
        self._scaler.step(self.optimizer)
        self._scaler.update()
        self.model.zero_grad()
        return loss.detach()
