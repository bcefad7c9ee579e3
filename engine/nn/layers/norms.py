"""Normalization layers."""

from __future__ import annotations

from engine.base.dtypes import DType, int64, widened
from engine.base.errors import ShapeError
from engine.frontend.attributes import DeviceLike
from engine.frontend.ops.creation import ones, zeros
from engine.frontend.ops.operands import integers
from engine.frontend.tensor import Tensor
from engine.nn import functional as F
from engine.nn import init
from engine.nn.functional.norms import check_groups
from engine.nn.functional.operands import Sizes
from engine.nn.module import Module
from engine.nn.parameter import Parameter


class _Norm(Module):
    """A norm's optional scale and shift, which start as the identity."""

    def __init__(
        self, shape: Sizes, weight: bool, bias: bool, device: DeviceLike, dtype: DType | None
    ) -> None:
        super().__init__()
        for name, wanted, fill in (("weight", weight, ones), ("bias", weight and bias, zeros)):
            value = Parameter(fill(shape, device=device, dtype=dtype)) if wanted else None
            self.register_parameter(name, value)

    def reset_parameters(self) -> None:
        if self.weight is not None:
            init.ones_(self.weight)
        if self.bias is not None:
            init.zeros_(self.bias)


class LayerNorm(_Norm):
    _shown = ("normalized_shape", "eps", "elementwise_affine")

    def __init__(
        self,
        normalized_shape: Sizes,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(normalized_shape, elementwise_affine, bias, device, dtype)
        self.normalized_shape = integers([normalized_shape])
        self.eps, self.elementwise_affine = eps, elementwise_affine

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(_Norm):
    _shown = ("normalized_shape", "eps", "elementwise_affine")

    def __init__(
        self,
        normalized_shape: Sizes,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: DeviceLike = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__(normalized_shape, elementwise_affine, False, device, dtype)
        self.normalized_shape = integers([normalized_shape])
        self.eps, self.elementwise_affine = eps, elementwise_affine

    def forward(self, input: Tensor) -> Tensor:
        return F.rms_norm(input, self.normalized_shape, self.weight, self.eps)


class GroupNorm(_Norm):
    _shown = ("num_groups", "num_channels", "eps", "affine")

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: DeviceLike = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        check_groups(num_channels, num_groups)
        super().__init__(num_channels, affine, bias, device, dtype)
        self.num_groups, self.num_channels = num_groups, num_channels
        self.eps, self.affine = eps, affine

    def forward(self, input: Tensor) -> Tensor:
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class _TrackingNorm(_Norm):
    """A norm for each channel, which may keep running statistics for use outside of training."""

    _ndims: tuple[int, ...]  # of the inputs that it takes
    _optional = ("num_batches_tracked",)  # older published weights lack it
    _shown = ("num_features", "eps", "momentum", "affine", "track_running_stats")

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: DeviceLike = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, affine, bias, device, dtype)
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        statistics = {
            "running_mean": zeros(num_features, device=device, dtype=dtype),
            "running_var": ones(num_features, device=device, dtype=dtype),
            "num_batches_tracked": zeros((), device=device, dtype=int64),
        }
        for name, start in statistics.items():
            self.register_buffer(name, start if track_running_stats else None)

    def reset_running_stats(self) -> None:
        if self.track_running_stats:
            init.zeros_(self.running_mean)
            init.ones_(self.running_var)
            init.zeros_(self.num_batches_tracked)

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        super().reset_parameters()

    def _check(self, input: Tensor) -> None:
        if input.ndim not in self._ndims:
            raise ShapeError(
                f"{type(self).__name__} expects {' or '.join(map(str, self._ndims))} dimensions, "
                f"but got shape {list(input.shape)}"
            )


class _BatchNorm(_TrackingNorm):
    """With `momentum=None` the running statistics are plain averages over all batches."""

    def forward(self, input: Tensor) -> Tensor:
        self._check(input)
        training, mean, variance = self.training, self.running_mean, self.running_var
        tracking = training and self.track_running_stats and self.num_batches_tracked is not None
        momentum: float | Tensor = self.momentum or 0.0
        if tracking and self.momentum is None:
            momentum = 1 / (self.num_batches_tracked + 1).to(widened(mean.dtype))
        if training and not self.track_running_stats:
            mean = variance = None
        from_batch = training or mean is None
        output = F.batch_norm(
            input, mean, variance, self.weight, self.bias, from_batch, momentum, self.eps
        )
        if tracking:
            self.num_batches_tracked.add_(1)
        return output


class _InstanceNorm(_TrackingNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: DeviceLike = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        settings = eps, momentum, affine, track_running_stats, device, dtype
        super().__init__(num_features, *settings, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        self._check(input)
        batched = input.ndim == self._ndims[-1]
        output = F.instance_norm(
            input if batched else input.unsqueeze(0),
            *(self.running_mean, self.running_var, self.weight, self.bias),
            use_input_stats=not self.track_running_stats or self.training,
            momentum=self.momentum or 0.0,
            eps=self.eps,
        )
        return output if batched else output.squeeze(0)


class BatchNorm1d(_BatchNorm):
    _ndims = (2, 3)


class BatchNorm2d(_BatchNorm):
    _ndims = (4,)


class BatchNorm3d(_BatchNorm):
    _ndims = (5,)


class InstanceNorm1d(_InstanceNorm):
    _ndims = (2, 3)


class InstanceNorm2d(_InstanceNorm):
    _ndims = (3, 4)


class InstanceNorm3d(_InstanceNorm):
    _ndims = (4, 5)


class LocalResponseNorm(Module):
    _shown = ("size", "alpha", "beta", "k")

    def __init__(self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> None:
        super().__init__()
        self.size, self.alpha, self.beta = size, alpha, beta
        self.k = k

    def forward(self, input: Tensor) -> Tensor:
        return F.local_response_norm(input, self.size, self.alpha, self.beta, self.k)
