"""Running steps in PyTorch at their own dtypes, and refusing those with no one right answer."""

import torch

from fuzzing.program import Input, Kind, Step
from fuzzing.running import sample

_LARGEST = 1e4  # of a float, which keeps float16 from overflowing in one library alone
MAX_ELEMENTS = 400_000


class Invalid(Exception):
    """The program is a mistake, or its result is undefined."""


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _overlaps_itself(tensor: torch.Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


class Native:
    def __init__(self, special: bool) -> None:
        self.special = special  # whether values may be NaN or infinite
        self.names: dict = {"lib": torch, "F": torch.nn.functional, "device": "cpu", "turn": 0}
        self._inputs: dict[str, torch.Tensor] = {}
        self._unwritable: list[torch.Tensor] = []  # may be aliases in one library only
        self._reordered: set[str] = set()  # made row-major only here, and all that follows those
        self._repeating: set[str] = set()  # views whose elements repeat, and views of those

    def load(self, x: Input, call: int) -> None:
        tensor = sample(torch, "cpu", x.shape, x.dtype, x.values, (int(x.name[1:]), call))
        self.names[x.name] = self._inputs[x.name] = tensor.requires_grad_(x.requires_grad)

    def execute(self, step: Step) -> None:
        if not set(step.operands) <= set(self.names):
            raise Invalid("an operand is missing")
        operands = [self.names[name] for name in step.operands]
        if step.target:
            self._check_write(self.names[step.target], step)
        try:
            exec(step.line, self.names)
        except Exception as error:
            raise Invalid(str(error)) from None
        if step.name:
            result = self.names[step.name]
            shared = any(_storage(result) == _storage(x) for x in operands)
            if step.kind is not Kind.VIEW or not shared:
                if not (result.is_contiguous() and self._reordered.isdisjoint(step.operands)):
                    self._reordered.add(step.name)
                self.names[step.name] = result = result.contiguous()
            elif _overlaps_itself(result) or step.operands[0] in self._repeating:
                self._repeating.add(step.name)
            if is_reordered := shared and step.operands[0] in self._reordered:
                self._reordered.add(step.name)
            reshaped = "reshape" in step.text and (is_reordered or not operands[0].is_contiguous())
            if reshaped or (shared and step.kind is not Kind.VIEW):
                self._unwritable += [result, operands[0]]
        if changed := step.name or step.target:
            self._check_values(self.names[changed])
        else:
            for x in self._inputs.values():
                if x.grad is not None:
                    self._check_values(x.grad)
        if not all(x.is_leaf for x in self._inputs.values()):
            raise Invalid("an input has gained a history")

    def _check_write(self, target: torch.Tensor, step: Step) -> None:
        others = [self.names[name] for name in step.operands if name != step.target]
        if _storage(target) in map(_storage, [*others, *self._unwritable]):
            raise Invalid("the target may have an alias")
        if step.target in self._repeating:
            raise Invalid("the target's elements may repeat")

    def _check_values(self, tensor: torch.Tensor) -> None:
        if tensor.numel() > MAX_ELEMENTS or tensor.ndim > 6:
            raise Invalid("too many elements")
        if tensor.is_floating_point():
            values = tensor.detach().nan_to_num(0, 0, 0) if self.special else tensor.detach()
            if not (values.abs() <= _LARGEST).all():
                raise Invalid("a value is too large")
