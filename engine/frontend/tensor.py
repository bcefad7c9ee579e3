"""The tensor: its attributes, Python's protocols, and the table of its methods."""

from __future__ import annotations

import builtins
import copy
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeGuard, overload

import numpy as np
from numpy.typing import NDArray

from engine.base import dtypes
from engine.base.dtypes import DType
from engine.base.errors import GradientError, ShapeError
from engine.base.opcodes import Op
from engine.base.placement import Sharding
from engine.frontend import attributes, dlpack, hooks, tracing
from engine.frontend import realize as realization
from engine.frontend.attributes import Size
from engine.frontend.backward import retained
from engine.frontend.cell import Cell
from engine.frontend.history import detached
from engine.frontend.ops import (
    arithmetic,
    assembly,
    comparisons,
    conversion,
    creation,
    differentiation,
    gamma,
    indexing,
    joining,
    numbers,
    places,
    pointwise,
    products,
    random,
    reductions,
    scans,
    selection,
    sharding,
    sorting,
    statistics,
    summaries,
    typed,
    writes,
)
from engine.frontend.ops import shape as views
from engine.frontend.ops.conversion import caster
from engine.frontend.ops.operands import Operand, axis, is_operand, unwrap
from engine.frontend.ops.writes import in_place, rearranging
from engine.frontend.views import Detach
from engine.graph.placing import placed, placement_of


def _operator(
    operation: Callable[[Any, Any], Tensor], reflected: bool = False
) -> Callable[[Tensor, Any], Tensor]:
    """An operation as Python's operator, which declines what is no tensor, number or array."""

    def method(self: Tensor, other: Any) -> Tensor:
        if isinstance(other, np.ndarray):
            other = creation.tensor(other, device=self._device)
        elif not is_operand(other):
            return NotImplemented
        return operation(other, self) if reflected else operation(self, other)

    return method


class Tensor(Cell):
    """A lazy array on a device. Operations record a graph, and reading a value computes it."""

    __array_priority__ = 1000  # NumPy's operators give way to ours
    __hash__ = object.__hash__

    def __init__(self, *data: Any) -> None:
        """PyTorch's old constructor: data, or sizes, in the default dtype."""
        given = typed.of_data_or_sizes(data, None, None)
        if data and given is data[0]:
            given._view_into(self)
        else:
            self._start(given._value)
            self._strides, self._link = given._strides, given._link

    @property
    def shape(self) -> Size:
        return Size(self._value.shape)

    @property
    def ndim(self) -> builtins.int:
        return len(self._value.shape)

    @property
    def dtype(self) -> DType:
        return self._value.dtype

    @property
    def device(self) -> attributes.device:
        return attributes.named_device(self._value.device)

    @property
    def is_cpu(self) -> builtins.bool:
        return self.device.type == "cpu"

    @property
    def is_cuda(self) -> builtins.bool:
        return self.device.type == "cuda"

    @property
    def is_meta(self) -> builtins.bool:
        return self.device.type == "meta"

    @property
    def itemsize(self) -> builtins.int:
        return self._dtype.itemsize

    @property
    def nbytes(self) -> builtins.int:
        return self._value.nbytes

    @property
    def T(self) -> Tensor:
        return self.permute(range(self.ndim)[::-1])

    @property
    def mT(self) -> Tensor:
        return self.transpose(-2, -1)

    @overload
    def size(self, dim: None = None) -> Size: ...
    @overload
    def size(self, dim: builtins.int) -> builtins.int: ...
    def size(self, dim: builtins.int | None = None) -> Any:
        return self.shape if dim is None else self._shape[axis(dim, self.ndim)]

    def stride(self, dim: builtins.int | None = None) -> Any:
        """The strides that PyTorch would report. The compiler chooses the real layout."""
        return self._torch_strides if dim is None else self._torch_strides[axis(dim, self.ndim)]

    def dim(self) -> builtins.int:
        return self.ndim

    def numel(self) -> builtins.int:
        return self._value.numel

    def element_size(self) -> builtins.int:
        return self.itemsize

    def is_complex(self) -> builtins.bool:
        return False

    def is_floating_point(self) -> builtins.bool:
        return self._dtype.is_floating_point

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, Cell):
            unwrap(value)
        if value._elements() != self._elements():  # they are the same after `x.data -= 1`
            self._alias(value)

    @property
    def requires_grad(self) -> builtins.bool:
        return self._outline.requires_grad

    @requires_grad.setter
    def requires_grad(self, wanted: builtins.bool) -> None:
        self._set_requires_grad(wanted)

    def requires_grad_(self, requires_grad: builtins.bool = True) -> Self:
        self._set_requires_grad(requires_grad)
        return self

    @property
    def is_leaf(self) -> builtins.bool:
        node = self._outline
        return not node.requires_grad or (node.op is Op.LEAF and self._root is None)

    @property
    def grad(self) -> Tensor | None:
        return self._grad

    @grad.setter
    def grad(self, gradient: Any) -> None:
        if gradient is not None:
            given, own = unwrap(gradient), self._value
            if (given.shape, given.dtype, given.device) != (own.shape, own.dtype, own.device):
                raise ShapeError(
                    f"the gradient must be {own.dtype} {list(own.shape)} on {own.device}, "
                    f"but got {given.dtype} {list(given.shape)} on {given.device}"
                )
        self._grad = gradient

    def retain_grad(self) -> None:
        if not self.requires_grad:
            raise GradientError("this tensor does not require grad, so it has none to retain")
        if not self.is_leaf:
            retained[self._node] = weakref.ref(self)

    register_hook = hooks.register_hook
    register_post_accumulate_grad_hook = hooks.register_post_accumulate_grad_hook

    def backward(
        self,
        gradient: Tensor | None = None,
        retain_graph: builtins.bool | None = None,
        create_graph: builtins.bool = False,
        inputs: Tensor | Sequence[Tensor] | None = None,
    ) -> None:
        differentiation.backward(self, gradient, retain_graph, create_graph, inputs=inputs)

    def detach_(self) -> Self:
        if self._root is None:
            self._bind(detached(self._node))
        elif self.requires_grad:
            raise GradientError("a view cannot be detached in place; use .detach()")
        return self

    def realize(self) -> Self:
        """Compute the value now. It never changes a result."""
        realize(self)
        return self

    def where(self, condition: Tensor, other: Operand) -> Tensor:
        chosen: Tensor = arithmetic.where(condition, self, other)
        return chosen

    def pin_memory(self) -> Tensor:
        return self.clone()

    def __len__(self) -> builtins.int:
        if not self._shape:
            raise TypeError("a 0-d tensor has no length; use .item() for its value")
        return self._shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __reversed__(self) -> Tensor:
        return self.flip(0)

    def __contains__(self, element: Operand) -> builtins.bool:
        return bool(self.eq(element).any())

    def __bool__(self) -> builtins.bool:
        return bool(self.item())

    def __int__(self) -> builtins.int:
        return int(self.item())

    def __float__(self) -> builtins.float:
        return float(self.item())

    def __index__(self) -> builtins.int:
        if self.is_floating_point() or self.numel() != 1:
            raise TypeError("only an integer tensor of one element can be an index or a size")
        return int(self.item())

    def __format__(self, spec: str) -> str:
        as_number = not self._shape and (spec or not tracing.state.tracer)
        return format(self.item(), spec) if as_number else object.__format__(self, spec)

    __dlpack__, __dlpack_device__ = dlpack.capsule_of, dlpack.device_of

    def __array__(self, dtype: Any = None, copy: builtins.bool | None = None) -> NDArray[Any]:
        if copy is False and not conversion.is_shareable(self):
            raise ValueError(f"an array cannot share {self.dtype} on {self.device}; allow a copy")
        if copy:
            return np.asarray(self.clone().numpy(), dtype)
        return np.array(self.numpy(), dtype, copy=copy)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        self._view_into(twin, Detach())
        twin.__dict__.update(self.__dict__)
        return twin.requires_grad_(self.requires_grad)

    def __deepcopy__(self, memo: dict[Any, Any]) -> Self:
        if not self.is_leaf:
            raise GradientError("only a leaf can be deep-copied; use .detach() or .clone()")
        shared = self._copied_data(memo)
        twin = memo[id(self)] = self._of(shared._node)
        twin._alias(shared)
        twin.requires_grad_(self.requires_grad)
        twin._grad = copy.deepcopy(self._grad, memo)
        twin.__dict__.update(copy.deepcopy(self.__dict__, memo))
        return twin

    def _copied_data(self, memo: dict[Any, Any]) -> Tensor:
        """Aliases that are deep-copied together stay aliases."""
        root, path = self._storage()
        if (key := ("storage", id(root))) not in memo:
            memo[key] = Tensor._of(detached(root._node))
            memo[key]._strides = root._strides
        return views.viewed(memo[key], *path)

    def __reduce__(self) -> tuple[Any, ...]:
        stored = realization.to_storage(self._node)
        parts = type(self), stored, self._dtype, self._device, self.requires_grad
        return _unpickled, (*parts, placement_of(self._node)), self.__dict__ or None

    __repr__ = conversion.describe
    __getitem__, __setitem__ = indexing.getitem, indexing.setitem

    add, sub, mul = arithmetic.add, arithmetic.sub, arithmetic.mul
    div, true_divide, floor_divide = arithmetic.div, arithmetic.true_divide, arithmetic.floor_divide
    fmod, remainder, pow = arithmetic.fmod, arithmetic.remainder, arithmetic.pow
    maximum, minimum, fmax = arithmetic.maximum, arithmetic.minimum, arithmetic.fmax
    fmin, clamp, clamp_min = arithmetic.fmin, arithmetic.clamp, arithmetic.clamp_min
    clamp_max, masked_fill, lerp = arithmetic.clamp_max, arithmetic.masked_fill, arithmetic.lerp
    addcmul, addcdiv, atan2 = arithmetic.addcmul, arithmetic.addcdiv, arithmetic.atan2
    hypot, logaddexp, xlogy = arithmetic.hypot, arithmetic.logaddexp, arithmetic.xlogy
    copysign, bitwise_and = arithmetic.copysign, arithmetic.bitwise_and
    bitwise_or, bitwise_xor = arithmetic.bitwise_or, arithmetic.bitwise_xor
    bitwise_not, bitwise_left_shift = arithmetic.bitwise_not, arithmetic.bitwise_left_shift
    bitwise_right_shift = arithmetic.bitwise_right_shift

    neg, positive, abs = pointwise.neg, pointwise.positive, pointwise.abs
    sign, floor, ceil = pointwise.sign, pointwise.floor, pointwise.ceil
    trunc, round, frac = pointwise.trunc, pointwise.round, pointwise.frac
    square, sqrt, rsqrt = pointwise.square, pointwise.sqrt, pointwise.rsqrt
    reciprocal, exp, exp2 = pointwise.reciprocal, pointwise.exp, pointwise.exp2
    expm1, log, log2 = pointwise.expm1, pointwise.log, pointwise.log2
    log10, log1p, sin = pointwise.log10, pointwise.log1p, pointwise.sin
    cos, tan, asin = pointwise.cos, pointwise.tan, pointwise.asin
    acos, atan, sinh = pointwise.acos, pointwise.atan, pointwise.sinh
    cosh, tanh, asinh = pointwise.cosh, pointwise.tanh, pointwise.asinh
    acosh, atanh, erf = pointwise.acosh, pointwise.atanh, pointwise.erf
    erfc, erfinv, sigmoid = pointwise.erfc, pointwise.erfinv, pointwise.sigmoid
    logit, relu, deg2rad = pointwise.logit, pointwise.relu, pointwise.deg2rad
    rad2deg, nan_to_num = pointwise.rad2deg, pointwise.nan_to_num

    eq, ne, lt = comparisons.eq, comparisons.ne, comparisons.lt
    le, gt, ge = comparisons.le, comparisons.gt, comparisons.ge
    logical_and, logical_or = comparisons.logical_and, comparisons.logical_or
    logical_xor, logical_not = comparisons.logical_xor, comparisons.logical_not
    isnan, isinf, isposinf = comparisons.isnan, comparisons.isinf, comparisons.isposinf
    isneginf, isfinite, signbit = comparisons.isneginf, comparisons.isfinite, comparisons.signbit
    isclose, allclose, equal = comparisons.isclose, comparisons.allclose, comparisons.equal

    sum, prod, mean = reductions.sum, reductions.prod, reductions.mean
    nansum, nanmean, count_nonzero = reductions.nansum, reductions.nanmean, reductions.count_nonzero
    any, all, amax = reductions.any, reductions.all, reductions.amax
    amin, aminmax, max = reductions.amin, reductions.aminmax, reductions.max
    min, argmax, argmin = reductions.min, reductions.argmax, reductions.argmin
    logsumexp, softmax = reductions.logsumexp, reductions.softmax
    log_softmax = reductions.log_softmax

    var, std, norm = statistics.var, statistics.std, statistics.norm
    dist, median, kthvalue = statistics.dist, statistics.median, statistics.kthvalue
    quantile = statistics.quantile

    cumsum, cumprod, cummax = scans.cumsum, scans.cumprod, scans.cummax
    cummin, diff = scans.cummin, scans.diff

    sort, argsort, topk = sorting.sort, sorting.argsort, sorting.topk
    unique = sorting.unique

    hsplit, vsplit = assembly.hsplit, assembly.vsplit
    dsplit, split_with_sizes = assembly.dsplit, assembly.split_with_sizes
    diagflat, sum_to_size = assembly.diagflat, assembly.sum_to_size
    select_scatter, slice_scatter = assembly.select_scatter, assembly.slice_scatter
    diagonal_scatter, narrow_copy = assembly.diagonal_scatter, assembly.narrow_copy

    isreal, angle = numbers.isreal, numbers.angle
    float_power, heaviside = numbers.float_power, numbers.heaviside
    logaddexp2, sinc = numbers.logaddexp2, numbers.sinc
    ldexp, frexp = numbers.ldexp, numbers.frexp
    nextafter, gcd = numbers.nextafter, numbers.gcd
    lcm = numbers.lcm
    conj, real = numbers.real, property(numbers.real)
    lgamma, digamma = gamma.lgamma, gamma.digamma
    mvlgamma = gamma.mvlgamma

    msort, cov = summaries.msort, summaries.cov
    corrcoef, mode = summaries.corrcoef, summaries.mode
    nanmedian, histc = summaries.nanmedian, summaries.histc
    unique_consecutive, renorm = summaries.unique_consecutive, summaries.renorm
    logcumsumexp = summaries.logcumsumexp

    put, index_reduce = places.put, places.index_reduce
    addbmm, addr = products.addbmm, products.addr
    cross = products.cross

    shard, shards = sharding.shard, sharding.shards

    detach, reshape, flatten = views.detach, views.reshape, views.flatten
    unflatten, ravel, squeeze = views.unflatten, views.ravel, views.squeeze
    unsqueeze, permute, transpose = views.unsqueeze, views.permute, views.transpose
    t, movedim, narrow = views.t, views.movedim, views.narrow
    select, unbind, split = views.select, views.unbind, views.split
    chunk, tensor_split, diagonal = views.chunk, views.tensor_split, views.diagonal
    view, view_as, reshape_as = views.view, views.view_as, views.reshape_as
    expand, expand_as, unfold = views.expand, views.expand_as, views.unfold

    flip, fliplr, flipud = joining.flip, joining.fliplr, joining.flipud
    rot90, roll, tile = joining.rot90, joining.roll, joining.tile
    repeat_interleave, tril, triu = joining.repeat_interleave, joining.tril, joining.triu
    diag, diag_embed, repeat = joining.diag, joining.diag_embed, joining.repeat

    argwhere = indexing.argwhere
    nonzero, index_put, masked_select = indexing.nonzero, indexing.index_put, indexing.masked_select
    masked_scatter = indexing.masked_scatter

    gather, take, take_along_dim = selection.gather, selection.take, selection.take_along_dim
    index_select, scatter = selection.index_select, selection.scatter
    scatter_add, scatter_reduce = selection.scatter_add, selection.scatter_reduce
    index_add, index_copy = selection.index_add, selection.index_copy
    index_fill, bincount = selection.index_fill, selection.bincount

    matmul, mm, bmm = products.matmul, products.mm, products.bmm
    mv, dot, inner = products.mv, products.dot, products.inner
    outer, addmm, addmv = products.outer, products.addmm, products.addmv
    baddbmm, trace, kron = products.baddbmm, products.trace, products.kron

    bernoulli, multinomial, uniform_ = random.bernoulli, random.multinomial, random.uniform_
    normal_, bernoulli_, exponential_ = random.normal_, random.bernoulli_, random.exponential_
    random_ = random.random_

    clone, to, type_as = conversion.clone, conversion.to, conversion.type_as
    cpu, cuda, contiguous = conversion.cpu, conversion.cuda, conversion.contiguous
    is_contiguous, item, tolist = conversion.is_contiguous, conversion.item, conversion.tolist
    numpy = conversion.numpy

    new_tensor, new_full, new_zeros = creation.new_tensor, creation.new_full, creation.new_zeros
    new_ones, new_empty = creation.new_ones, creation.new_empty
    new, type = typed.new, typed.as_type

    copy_, fill_, zero_ = writes.copy_, writes.fill_, writes.zero_
    fill_diagonal_ = writes.fill_diagonal_

    # Other spellings
    clip, multiply, divide = clamp, mul, div
    subtract, negative, absolute = sub, neg, abs
    swapaxes, moveaxis, broadcast_to = transpose, movedim, expand
    sgn, vdot, H, mH = sign, dot, T, mT
    greater, greater_equal, less, less_equal, not_equal = gt, ge, lt, le, ne
    is_sparse = False
    nelement, ndimension = numel, dim

    # In place
    add_, sub_, mul_ = in_place(add), in_place(sub), in_place(mul)
    div_, floor_divide_, fmod_ = in_place(div), in_place(floor_divide), in_place(fmod)
    remainder_, pow_, clamp_ = in_place(remainder), in_place(pow), in_place(clamp)
    clamp_min_, clamp_max_ = in_place(clamp_min), in_place(clamp_max)
    masked_fill_, lerp_, addcmul_ = in_place(masked_fill), in_place(lerp), in_place(addcmul)
    addcdiv_, bitwise_and_ = in_place(addcdiv), in_place(bitwise_and)
    bitwise_or_, bitwise_xor_ = in_place(bitwise_or), in_place(bitwise_xor)
    bitwise_not_, bitwise_left_shift_ = in_place(bitwise_not), in_place(bitwise_left_shift)
    bitwise_right_shift_, neg_, abs_ = in_place(bitwise_right_shift), in_place(neg), in_place(abs)
    sign_, floor_, ceil_ = in_place(sign), in_place(floor), in_place(ceil)
    trunc_, round_, frac_ = in_place(trunc), in_place(round), in_place(frac)
    square_, sqrt_, rsqrt_ = in_place(square), in_place(sqrt), in_place(rsqrt)
    reciprocal_, exp_, exp2_ = in_place(reciprocal), in_place(exp), in_place(exp2)
    expm1_, log_, log2_ = in_place(expm1), in_place(log), in_place(log2)
    log10_, log1p_, sin_ = in_place(log10), in_place(log1p), in_place(sin)
    cos_, tanh_, erf_ = in_place(cos), in_place(tanh), in_place(erf)
    erfinv_, sigmoid_, relu_ = in_place(erfinv), in_place(sigmoid), in_place(relu)
    nan_to_num_, eq_, ne_ = in_place(nan_to_num), in_place(eq), in_place(ne)
    lt_, le_, gt_ = in_place(lt), in_place(le), in_place(gt)
    ge_, logical_and_, logical_or_ = in_place(ge), in_place(logical_and), in_place(logical_or)
    logical_xor_, logical_not_ = in_place(logical_xor), in_place(logical_not)
    cumsum_, cumprod_, tril_ = in_place(cumsum), in_place(cumprod), in_place(tril)
    triu_, index_put_ = in_place(triu), in_place(index_put)
    masked_scatter_, scatter_ = in_place(masked_scatter), in_place(scatter)
    scatter_add_, scatter_reduce_ = in_place(scatter_add), in_place(scatter_reduce)
    index_add_, index_copy_ = in_place(index_add), in_place(index_copy)
    index_fill_, addmm_, addmv_ = in_place(index_fill), in_place(addmm), in_place(addmv)
    baddbmm_, clip_ = in_place(baddbmm), clamp_
    put_, renorm_, lgamma_ = in_place(put), in_place(renorm), in_place(lgamma)
    tan_, atan2_, copysign_ = in_place(tan), in_place(atan2), in_place(copysign)
    sgn_, multiply_, divide_, true_divide_, subtract_ = sign_, mul_, div_, div_, sub_
    squeeze_, unsqueeze_ = rearranging(squeeze), rearranging(unsqueeze)
    transpose_, t_ = rearranging(transpose), rearranging(t)

    # Conversions
    bool, byte, char = caster(dtypes.bool_), caster(dtypes.uint8), caster(dtypes.int8)
    short, int, long = caster(dtypes.int16), caster(dtypes.int32), caster(dtypes.int64)
    half, bfloat16 = caster(dtypes.float16), caster(dtypes.bfloat16)
    float, double = caster(dtypes.float32), caster(dtypes.float64)

    # Operators
    __neg__, __pos__, __abs__, __invert__ = neg, positive, abs, bitwise_not
    __eq__, __ne__ = _operator(eq), _operator(ne)  # type: ignore[assignment]
    __lt__, __le__, __gt__, __ge__ = _operator(lt), _operator(le), _operator(gt), _operator(ge)
    __add__ = _operator(add)
    __radd__ = _operator(add, reflected=True)
    __iadd__ = _operator(add_)
    __sub__ = _operator(sub)
    __rsub__ = _operator(sub, reflected=True)
    __isub__ = _operator(sub_)
    __mul__ = _operator(mul)
    __rmul__ = _operator(mul, reflected=True)
    __imul__ = _operator(mul_)
    __truediv__ = _operator(div)
    __rtruediv__ = _operator(div, reflected=True)
    __itruediv__ = _operator(div_)
    __floordiv__ = _operator(floor_divide)
    __rfloordiv__ = _operator(floor_divide, reflected=True)
    __ifloordiv__ = _operator(floor_divide_)
    __mod__ = _operator(remainder)
    __rmod__ = _operator(remainder, reflected=True)
    __imod__ = _operator(remainder_)
    __pow__ = _operator(pow)
    __rpow__ = _operator(pow, reflected=True)
    __ipow__ = _operator(pow_)
    __matmul__ = _operator(matmul)
    __rmatmul__ = _operator(matmul, reflected=True)
    __and__ = _operator(bitwise_and)
    __rand__ = _operator(bitwise_and, reflected=True)
    __iand__ = _operator(bitwise_and_)
    __or__ = _operator(bitwise_or)
    __ror__ = _operator(bitwise_or, reflected=True)
    __ior__ = _operator(bitwise_or_)
    __xor__ = _operator(bitwise_xor)
    __rxor__ = _operator(bitwise_xor, reflected=True)
    __ixor__ = _operator(bitwise_xor_)
    __lshift__ = _operator(bitwise_left_shift)
    __rlshift__ = _operator(bitwise_left_shift, reflected=True)
    __ilshift__ = _operator(bitwise_left_shift_)
    __rshift__ = _operator(bitwise_right_shift)
    __rrshift__ = _operator(bitwise_right_shift, reflected=True)
    __irshift__ = _operator(bitwise_right_shift_)


def _unpickled(
    kind: type[Tensor],
    stored: NDArray[Any],
    dtype: DType,
    device: str,
    requires_grad: bool,
    sharding: Sharding | None,
) -> Tensor:
    node = placed(realization.from_storage(stored, dtype, device), sharding)
    return kind._of(node).requires_grad_(requires_grad)


def is_tensor(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor)


def realize(*tensors: Tensor) -> None:
    """Compute the tensors now, in one plan. Under `jit` the whole call is one plan already."""
    nodes = [unwrap(tensor) for tensor in tensors]
    if not tracing.state.tracer:
        realization.realize(nodes)
