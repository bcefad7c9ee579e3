"""Recurrent layers over whole sequences, and the cells that take one step."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

from engine.base.dtypes import DType
from engine.base.errors import ShapeError
from engine.frontend import pending
from engine.frontend.attributes import DeviceLike
from engine.frontend.modes import modes
from engine.frontend.ops.creation import arange, empty
from engine.frontend.ops.joining import cat, stack
from engine.frontend.ops.operands import wrap
from engine.frontend.ops.precision import lower_precision
from engine.frontend.recorded import recorded
from engine.frontend.tensor import Tensor
from engine.frontend.tracing import is_tracing
from engine.graph.movement import reshape, take
from engine.graph.node import Node
from engine.nn import functional as F
from engine.nn import init
from engine.nn.functional.cells import CELLS
from engine.nn.functional.dropouts import check_probability
from engine.nn.functional.operands import floating, one_of, wide
from engine.nn.functional.recurrence import advance, recur, times
from engine.nn.module import Module
from engine.nn.parameter import Parameter
from engine.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

Hidden = Tensor | Sequence[Tensor] | None
_OWN_LENGTHS, _SHORT = 3, 4  # a layer pads none of its first lengths, and none that is short
_HABIT = 16  # calls, after which a length that has a quarter of them all is not padded either
_lengths: weakref.WeakKeyDictionary[Module, Counter[int]] = weakref.WeakKeyDictionary()


def _plain_mode(nonlinearity: str) -> str:
    one_of(nonlinearity, ("tanh", "relu"), "nonlinearity")
    return f"RNN_{nonlinearity.upper()}"


def _operands(
    input: Tensor, matrix: Tensor, offsets: Tensor | None, *others: Any
) -> tuple[Node, list[Node], Node, Node | None, Sequence[Node]]:
    """The projected input, the state, the recurrent weight and bias, and any projection.

    It takes the input, the five of `_Recurrent._weights`, and the state.
    """
    weight, bias, projection, output, *memory = (None if x is None else x._node for x in others)
    assert output and weight
    output, weight = lower_precision(output, weight)
    state = [output, *(wide(x) for x in memory if x)]  # a long sum, which 16 bits would spoil
    projected, bias = F.linear(input, matrix, offsets)._node, bias and lower_precision(bias)[0]
    return projected, state, weight, bias, lower_precision(projection) if projection else ()


@recorded
def _run(
    mode: str, reverse: bool, input: Tensor, active: Tensor | None, *tensors: Any
) -> tuple[Tensor, ...]:
    """One layer in one direction: its outputs, and its last state."""

    def in_order(steps: Tensor) -> Tensor:
        return steps.flip(0) if reverse else steps

    running = None if active is None else in_order(active)._node
    outputs, final = recur(CELLS[mode][0], *_operands(in_order(input), *tensors), running)
    return in_order(wrap(outputs)), *(wrap(part.cast(outputs.dtype)) for part in final)


@recorded
def _step(mode: str, input: Tensor, *tensors: Any) -> tuple[Tensor, ...]:
    weights, old = tensors[:5], tensors[5:]
    x, *rows = (part.reshape(-1, part.shape[-1]) for part in (input, *old))
    projected, state, weight, bias, _ = _operands(x, *weights, *rows)
    new = advance(CELLS[mode][0], projected, times(state[0], weight), bias, state, ())
    return tuple(wrap(reshape(part.cast(projected.dtype), old[0].shape)) for part in new)


class _Recurrent(Module):
    """What layers and cells share. A suffix to the parameters' names tells layer and direction."""

    def __init__(
        self, mode: str, input_size: int, hidden_size: int, bias: bool, proj_size: int = 0
    ) -> None:
        super().__init__()
        one_of(mode, CELLS, "mode")
        if not 0 <= proj_size < hidden_size or (proj_size and mode != "LSTM"):
            raise ShapeError(
                f"hidden_size is {hidden_size} and proj_size {proj_size}; the first must be the "
                "larger, and only an LSTM takes the second"
            )
        if input_size < 1:
            raise ShapeError(f"input_size is {input_size}; use 1 or more")
        self.mode, self.input_size, self.hidden_size = mode, input_size, hidden_size
        self.bias, self.proj_size = bias, proj_size
        self._widths = (proj_size or hidden_size, hidden_size)[: 2 if mode == "LSTM" else 1]

    def _add_weights(
        self, suffix: str, features: int, device: DeviceLike, dtype: DType | None
    ) -> None:
        rows = CELLS[self.mode][1] * self.hidden_size
        shapes = {"weight_ih": [rows, features], "weight_hh": [rows, self._widths[0]]}
        if self.bias:
            shapes |= {"bias_ih": [rows], "bias_hh": [rows]}
        if self.proj_size:
            shapes["weight_hr"] = [self.proj_size, self.hidden_size]
        for name, shape in shapes.items():
            setattr(self, name + suffix, Parameter(empty(shape, device=device, dtype=dtype)))

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            init.uniform_(parameter, -(self.hidden_size**-0.5), self.hidden_size**-0.5)

    def _check_input(self, input: Tensor, batched: int) -> None:
        name = type(self).__name__
        shape = floating(input, name).shape
        if len(shape) not in (batched - 1, batched) or shape[-1] != self.input_size:
            raise ShapeError(
                f"{name} expects {batched} dimensions, or {batched - 1} without the batch, the "
                f"last of size {self.input_size}, but got shape {list(shape)}"
            )

    def _state_from(self, hx: Hidden, leading: Sequence[int], like: Tensor) -> list[Tensor]:
        shapes = [[*leading, width] for width in self._widths]
        if hx is None:
            return [like.new_zeros(shape) for shape in shapes]
        parts = [hx] if isinstance(hx, Tensor) else list(hx)
        if (given := [list(part.shape) for part in parts]) != shapes:
            raise ShapeError(
                f"{type(self).__name__} expects a state of shape {' and '.join(map(str, shapes))}, "
                f"but got {' and '.join(map(str, given))}"
            )
        return parts

    def _weights(self, suffix: str) -> list[Tensor | None]:
        names = ("weight_ih", "bias_ih", "weight_hh", "bias_hh", "weight_hr")
        return [getattr(self, name + suffix, None) for name in names]

    def _carried(self, state: Sequence[Tensor]) -> Any:
        """The state as returned. It is computed with whatever is next read, like a write.

        Otherwise a loop that reads only the outputs would start from its first step each time.
        """
        for part in () if is_tracing() else state:
            pending.note_write(part)
        return tuple(state) if self.mode == "LSTM" else state[0]

    def extra_repr(self) -> str:
        changed = (
            f", {name}={getattr(self, name)}"
            for name, default in _DEFAULTS.items()
            if getattr(self, name, default) != default
        )
        return f"{self.input_size}, {self.hidden_size}{''.join(changed)}"


_DEFAULTS = {
    "proj_size": 0,
    "num_layers": 1,
    "bias": True,
    "batch_first": False,
    "dropout": 0,
    "bidirectional": False,
    "nonlinearity": "tanh",
}


class RNNBase(_Recurrent):
    def __init__(
        self,
        mode: str,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(mode, input_size, hidden_size, bias, proj_size)
        check_probability(dropout)
        if num_layers < 1:
            raise ShapeError(f"num_layers is {num_layers}; use 1 or more")
        self.num_layers, self.batch_first = num_layers, batch_first
        self.dropout, self.bidirectional = float(dropout), bidirectional
        self._directions = ("", "_reverse") if bidirectional else ("",)
        for layer in range(num_layers):
            features = len(self._directions) * self._widths[0] if layer else input_size
            for direction in self._directions:
                self._add_weights(f"_l{layer}{direction}", features, device, dtype)
        self.reset_parameters()

    def flatten_parameters(self) -> None:
        """Changes nothing: the compiler arranges the weights."""

    def forward(self, input: Tensor | PackedSequence, hx: Hidden = None) -> tuple[Any, Any]:
        output: Tensor | PackedSequence
        if isinstance(input, PackedSequence):
            padded, lengths = pad_packed_sequence(input)
            active = (arange(len(padded), device="cpu")[:, None] < lengths).to(padded.device)
            padded, state = self._layers(padded, hx, active)
            packed = pack_padded_sequence(padded, lengths, enforce_sorted=False)
            output = input._replace(data=packed.data)
        elif self.batch_first and input.ndim == 3:
            self._check_input(input, 3)
            output, state = self._layers(input.transpose(0, 1), hx, None)
            output = output.transpose(0, 1)
        else:
            output, state = self._layers(input, hx, None)
        return output, self._carried(state)

    def _layers(self, x: Tensor, hx: Hidden, active: Tensor | None) -> tuple[Tensor, list[Tensor]]:
        """`x` has time first."""
        self._check_input(x, 3)
        if not len(x):
            raise ShapeError(f"{type(self).__name__} needs a sequence of one step or more")
        runs = self.num_layers * len(self._directions)
        initial = self._state_from(hx, [runs, *x.shape[1:-1]], x)
        if x.ndim == 2:
            x, state = self._layers(x.unsqueeze(1), [part.unsqueeze(1) for part in initial], None)
            return x.squeeze(1), [part.squeeze(1).clone() for part in state]
        count = len(x)
        if (steps := self._steps(count)) is not None:
            if active is None:
                active = (arange(steps, device=x.device) < count)[:, None].expand(-1, x.shape[1])
            x, active = (wrap(take(each._node, 0, 0, steps)) for each in (x, active))
        finals: list[list[Tensor]] = []
        for layer in range(self.num_layers):
            x, outputs = F.dropout(x, self.dropout, self.training and layer > 0), []
            for direction in self._directions:
                state = [part[len(finals)] for part in initial]
                weights = self._weights(f"_l{layer}{direction}")
                output, *state = _run(self.mode, bool(direction), x, active, *weights, *state)
                outputs.append(output)
                finals.append(state)
            x = cat(outputs, 2)
        x = x if steps is None else x[:count].clone()
        return x, [stack(parts) for parts in zip(*finals, strict=True)]

    def _steps(self, count: int) -> int | None:
        """Each count of steps is another graph, so once they vary they go up to a few bounds."""
        seen = _lengths.setdefault(self, Counter())
        seen[count] += 1
        if len(seen) <= _OWN_LENGTHS or count <= _SHORT or not modes.dynamic:
            return None
        is_habit = seen[count] >= max(_HABIT, seen.total() / 4)
        return None if is_habit else 1 << (count - 1).bit_length()


class RNN(RNNBase):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """The other arguments are `RNNBase`'s, from `bias` on."""
        mode = _plain_mode(nonlinearity)
        super().__init__(mode, input_size, hidden_size, num_layers, *args, **kwargs)
        self.nonlinearity = nonlinearity


class LSTM(RNNBase):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """The arguments are `RNNBase`'s, from `input_size` on."""
        super().__init__("LSTM", *args, **kwargs)


class GRU(RNNBase):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """The arguments are `RNNBase`'s, from `input_size` on."""
        super().__init__("GRU", *args, **kwargs)


class _Cell(_Recurrent):
    mode: str

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(self.mode, input_size, hidden_size, bias)
        self._add_weights("", input_size, device, dtype)
        if not bias:
            self.register_parameter("bias_ih", None)
            self.register_parameter("bias_hh", None)
        self.reset_parameters()

    def forward(self, input: Tensor, hx: Hidden = None) -> Any:
        self._check_input(input, 2)
        state = self._state_from(hx, input.shape[:-1], input)
        return self._carried(_step(self.mode, input, *self._weights(""), *state))


class RNNCell(_Cell):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        self.mode = _plain_mode(nonlinearity)
        super().__init__(input_size, hidden_size, bias, device, dtype)
        self.nonlinearity = nonlinearity


class LSTMCell(_Cell):
    mode = "LSTM"


class GRUCell(_Cell):
    mode = "GRU"
