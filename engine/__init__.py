"""A tensor library with PyTorch's names and meaning, on its own compiler."""

import typing
from math import e, inf, nan, pi

from engine import (
    accelerator,
    amp,
    autograd,
    backends,
    cuda,
    distributed,
    distributions,
    linalg,
    multiprocessing,
    nn,
    onnx,
    optim,
    signal,
    special,
    utils,
)
from engine.amp import autocast, get_autocast_dtype, is_autocast_enabled
from engine.autograd import enable_grad, inference_mode, is_grad_enabled, no_grad, set_grad_enabled
from engine.backends import (
    compile,
    compiler,
    get_float32_matmul_precision,
    get_num_threads,
    set_float32_matmul_precision,
    set_num_threads,
    use_deterministic_algorithms,
)
from engine.base.dtypes import DType as dtype
from engine.base.dtypes import (
    bfloat16,
    float8_e4m3fn,
    float8_e5m2,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    promote_types,
    uint8,
    uint16,
    uint32,
    uint64,
)
from engine.base.dtypes import bool_ as bool
from engine.base.errors import (
    CompileError,
    DeviceError,
    EngineError,
    GradientError,
    JitError,
    OutOfMemoryError,
    OutOfRangeError,
    ShapeError,
)
from engine.custom import kernel
from engine.frontend import absent
from engine.frontend.attributes import (
    Size,
    device,
    finfo,
    get_default_device,
    get_default_dtype,
    iinfo,
    memory_format,
    set_default_device,
    set_default_dtype,
)
from engine.frontend.dlpack import from_dlpack
from engine.frontend.hardware import (
    device_info,
    empty_cache,
    memory_allocated,
    memory_info,
    set_memory_limit,
    synchronize,
)
from engine.frontend.jit import jit
from engine.frontend.ops import forms
from engine.frontend.ops.arithmetic import (
    add,
    addcdiv,
    addcmul,
    atan2,
    bitwise_and,
    bitwise_left_shift,
    bitwise_not,
    bitwise_or,
    bitwise_right_shift,
    bitwise_xor,
    clamp,
    clamp_max,
    clamp_min,
    copysign,
    div,
    floor_divide,
    fmax,
    fmin,
    fmod,
    hypot,
    lerp,
    logaddexp,
    masked_fill,
    maximum,
    minimum,
    mul,
    pow,
    remainder,
    sub,
    true_divide,
    where,
    xlogy,
)
from engine.frontend.ops.assembly import (
    atleast_3d,
    block_diag,
    cartesian_prod,
    column_stack,
    combinations,
    diagflat,
    diagonal_copy,
    diagonal_scatter,
    dsplit,
    dstack,
    expand_copy,
    fill,
    hsplit,
    narrow_copy,
    permute_copy,
    select_scatter,
    slice_scatter,
    split_with_sizes,
    split_with_sizes_copy,
    squeeze_copy,
    t_copy,
    transpose_copy,
    unbind_copy,
    unfold_copy,
    unsqueeze_copy,
    view_copy,
    vsplit,
)
from engine.frontend.ops.comparisons import (
    allclose,
    eq,
    equal,
    ge,
    gt,
    isclose,
    isfinite,
    isin,
    isinf,
    isnan,
    isneginf,
    isposinf,
    le,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    lt,
    ne,
    signbit,
)
from engine.frontend.ops.conversion import clone
from engine.frontend.ops.creation import (
    arange,
    as_tensor,
    asarray,
    empty,
    empty_like,
    eye,
    from_numpy,
    full,
    full_like,
    linspace,
    logspace,
    ones,
    ones_like,
    runtime_scalar,
    scalar_tensor,
    tensor,
    zeros,
    zeros_like,
)
from engine.frontend.ops.gamma import digamma, lgamma, mvlgamma, polygamma
from engine.frontend.ops.generator import (
    Generator,
    default_generator,
    get_rng_state,
    initial_seed,
    manual_seed,
    seed,
    set_rng_state,
)
from engine.frontend.ops.indexing import argwhere, index_put, masked_scatter, masked_select, nonzero
from engine.frontend.ops.joining import (
    cat,
    diag,
    diag_embed,
    flip,
    fliplr,
    flipud,
    hstack,
    repeat_interleave,
    roll,
    rot90,
    stack,
    tile,
    tril,
    triu,
    vstack,
)
from engine.frontend.ops.narrow_products import _int_mm, _scaled_mm
from engine.frontend.ops.numbers import (
    angle,
    float_power,
    frexp,
    gcd,
    heaviside,
    isreal,
    lcm,
    ldexp,
    logaddexp2,
    nextafter,
    real,
    rsub,
    sinc,
)
from engine.frontend.ops.operands import broadcast_shapes, can_cast, result_type
from engine.frontend.ops.places import (
    index_reduce,
    nonzero_static,
    put,
    tril_indices,
    triu_indices,
    unravel_index,
)
from engine.frontend.ops.pointwise import (
    abs,
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atanh,
    ceil,
    cos,
    cosh,
    deg2rad,
    erf,
    erfc,
    erfinv,
    exp,
    exp2,
    expm1,
    floor,
    frac,
    log,
    log1p,
    log2,
    log10,
    logit,
    nan_to_num,
    neg,
    positive,
    rad2deg,
    reciprocal,
    relu,
    round,
    rsqrt,
    sigmoid,
    sign,
    sin,
    sinh,
    sqrt,
    square,
    tan,
    tanh,
    trunc,
)
from engine.frontend.ops.products import (
    addbmm,
    addmm,
    addmv,
    addr,
    baddbmm,
    bmm,
    cross,
    dot,
    einsum,
    inner,
    kron,
    matmul,
    mm,
    mv,
    outer,
    tensordot,
    trace,
)
from engine.frontend.ops.random import (
    bernoulli,
    multinomial,
    normal,
    rand,
    rand_like,
    randint,
    randint_like,
    randn,
    randn_like,
    randperm,
)
from engine.frontend.ops.reductions import (
    all,
    amax,
    amin,
    aminmax,
    any,
    argmax,
    argmin,
    count_nonzero,
    log_softmax,
    logsumexp,
    max,
    mean,
    min,
    nanmean,
    nansum,
    prod,
    softmax,
    sum,
)
from engine.frontend.ops.scans import cummax, cummin, cumprod, cumsum, diff
from engine.frontend.ops.selection import (
    bincount,
    gather,
    index_add,
    index_copy,
    index_fill,
    index_select,
    scatter,
    scatter_add,
    scatter_reduce,
    take,
    take_along_dim,
)
from engine.frontend.ops.shape import (
    atleast_1d,
    atleast_2d,
    broadcast_tensors,
    chunk,
    detach,
    diagonal,
    flatten,
    meshgrid,
    movedim,
    narrow,
    permute,
    ravel,
    reshape,
    select,
    split,
    squeeze,
    t,
    tensor_split,
    transpose,
    unbind,
    unflatten,
    unsqueeze,
)
from engine.frontend.ops.shape import expand as broadcast_to
from engine.frontend.ops.sorting import argsort, bucketize, searchsorted, sort, topk, unique
from engine.frontend.ops.statistics import (
    cdist,
    dist,
    kthvalue,
    median,
    norm,
    quantile,
    std,
    std_mean,
    var,
    var_mean,
)
from engine.frontend.ops.summaries import (
    corrcoef,
    cov,
    cumulative_trapezoid,
    gradient,
    histc,
    logcumsumexp,
    mode,
    msort,
    nanmedian,
    renorm,
    trapezoid,
    unique_consecutive,
)
from engine.frontend.ops.typed import (
    BoolTensor,
    ByteTensor,
    DoubleTensor,
    FloatTensor,
    IntTensor,
    LongTensor,
)
from engine.frontend.tensor import Tensor, is_tensor, realize
from engine.frontend.tracing import guard, is_tracing
from engine.frontend.tuning import tune
from engine.graph.node import label
from engine.linalg.products import matrix_power
from engine.linalg.systems import cholesky_inverse, cholesky_solve, det, logdet, slogdet
from engine.runtime.profiling import profile
from engine.serialization import load, read_safetensors_header, read_torch_header, save, save_shards
from engine.signal.windows import hamming_window, hann_window
from engine.special import i0
from engine.targets.registry import devices, missing_devices

short, int, long = int16, int32, int64
half, float, double = float16, float32, float64
contiguous_format, preserve_format = memory_format.contiguous_format, memory_format.preserve_format
channels_last, channels_last_3d = memory_format.channels_last, memory_format.channels_last_3d
numel, is_floating_point = Tensor.numel, Tensor.is_floating_point
clip, multiply, divide, subtract, negative, absolute = clamp, mul, div, sub, neg, abs
swapaxes, moveaxis, concat, concatenate = transpose, movedim, cat, cat
conj = conj_physical = resolve_conj = resolve_neg = real
greater, greater_equal, less, less_equal, not_equal = gt, ge, lt, le, ne
sgn, vdot, trapz, inverse = sign, dot, trapezoid, linalg.inv
unsafe_chunk, unsafe_split = chunk, split
is_complex, cosine_similarity = Tensor.is_complex, nn.functional.cosine_similarity
__version__ = "2.14.0+engine"  # of the PyTorch whose names it follows, which scripts ask for


def _assert(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(message)


# fmt: off
__all__ = [  # noqa: RUF022 (by subject)
    # What PyTorch lacks
    "jit", "guard", "runtime_scalar", "is_tracing", "realize", "kernel", "tune", "profile", "label",
    "devices", "missing_devices", "device_info", "memory_info", "set_memory_limit",
    "memory_allocated", "distributed", "synchronize", "empty_cache",
    # Errors
    "EngineError", "ShapeError", "OutOfRangeError", "GradientError", "JitError", "DeviceError",
    "OutOfMemoryError", "CompileError",
    # Modules, modes and files
    "autograd", "cuda", "linalg", "nn", "utils", "no_grad", "enable_grad", "set_grad_enabled",
    "inference_mode", "is_grad_enabled", "autocast", "is_autocast_enabled", "get_autocast_dtype",
    "save", "save_shards", "load", "read_safetensors_header", "read_torch_header",
    "accelerator", "amp", "distributions", "optim",
    "onnx", "multiprocessing", "signal", "special",
    # Switches that change nothing
    "compiler", "get_num_threads", "set_num_threads", "is_complex", "cosine_similarity", "_assert",
    "backends", "compile", "set_float32_matmul_precision", "use_deterministic_algorithms",
    # Tensors and their attributes
    "Tensor", "Size", "device", "dtype", "finfo", "iinfo", "is_tensor", "is_floating_point",
    "numel", "clone", "broadcast_shapes", "can_cast", "result_type", "promote_types",
    "get_default_device", "set_default_device", "get_default_dtype", "set_default_dtype",
    "memory_format", "contiguous_format", "preserve_format", "channels_last", "channels_last_3d",
    # Dtypes and constants
    "bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64", "float16",
    "bfloat16", "float32", "float64", "short", "int", "long", "half", "float", "double", "e", "inf",
    "float8_e4m3fn", "float8_e5m2", "_int_mm", "_scaled_mm", "get_float32_matmul_precision",
    "nan", "pi",
    # Arithmetic
    "add", "sub", "mul", "div", "true_divide", "floor_divide", "fmod", "remainder", "pow",
    "maximum", "minimum", "fmax", "fmin", "clamp", "clamp_min", "clamp_max", "masked_fill", "lerp",
    "addcmul", "addcdiv", "atan2", "hypot", "logaddexp", "xlogy", "copysign", "bitwise_and",
    "bitwise_or", "bitwise_xor", "bitwise_not", "bitwise_left_shift", "bitwise_right_shift",
    "where",
    # Functions of one tensor
    "neg", "positive", "abs", "sign", "floor", "ceil", "trunc", "round", "frac", "square", "sqrt",
    "rsqrt", "reciprocal", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sin", "cos",
    "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfc",
    "erfinv", "sigmoid", "logit", "relu", "deg2rad", "rad2deg", "nan_to_num",
    # Comparisons
    "eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_or", "logical_xor", "logical_not",
    "isnan", "isinf", "isposinf", "isneginf", "isfinite", "signbit", "isclose", "allclose", "equal",
    "isin",
    # Reductions
    "sum", "prod", "mean", "nansum", "nanmean", "count_nonzero", "any", "all", "amax", "amin",
    "aminmax", "max", "min", "argmax", "argmin", "logsumexp", "softmax", "log_softmax",
    # Statistics
    "var", "std", "norm", "dist", "median", "kthvalue", "quantile", "var_mean", "std_mean", "cdist",
    # Scans
    "cumsum", "cumprod", "cummax", "cummin", "diff",
    # Sorting
    "sort", "argsort", "topk", "unique", "searchsorted", "bucketize",
    # Views
    "detach", "reshape", "flatten", "unflatten", "ravel", "squeeze", "unsqueeze", "permute",
    "transpose", "t", "movedim", "narrow", "select", "unbind", "split", "chunk", "tensor_split",
    "diagonal", "broadcast_tensors", "atleast_1d", "atleast_2d", "meshgrid",
    # Joining and repeating
    "flip", "fliplr", "flipud", "rot90", "roll", "tile", "repeat_interleave", "tril", "triu",
    "diag", "diag_embed", "cat", "stack", "hstack", "vstack",
    # Masks
    "nonzero", "argwhere", "index_put", "masked_select", "masked_scatter",
    # Indexed reads and writes
    "gather", "take", "take_along_dim", "index_select", "scatter", "scatter_add", "scatter_reduce",
    "index_add", "index_copy", "index_fill", "bincount",
    # Products
    "matmul", "mm", "bmm", "mv", "dot", "inner", "outer", "addmm", "addmv", "baddbmm", "trace",
    "kron", "einsum", "tensordot",
    # Random numbers
    "bernoulli", "multinomial", "rand", "randn", "randint", "randperm", "rand_like", "randn_like",
    "randint_like", "normal",
    # Generators
    "Generator", "default_generator", "manual_seed", "seed", "initial_seed", "get_rng_state",
    "set_rng_state",
    # Creation
    "tensor", "as_tensor", "asarray", "from_numpy", "from_dlpack",
    "full", "zeros", "ones", "empty", "full_like",
    "zeros_like", "ones_like", "empty_like", "arange", "linspace", "logspace", "eye",
    "BoolTensor", "ByteTensor", "IntTensor", "LongTensor", "FloatTensor", "DoubleTensor",
    # Indices
    "tril_indices", "triu_indices", "unravel_index", "put", "index_reduce", "nonzero_static",
    # Assembling and cutting
    "atleast_3d", "dstack", "column_stack", "hsplit", "vsplit", "dsplit", "split_with_sizes",
    "block_diag", "diagflat", "cartesian_prod", "combinations", "select_scatter", "slice_scatter",
    "diagonal_scatter", "fill", "expand_copy", "narrow_copy", "permute_copy", "transpose_copy",
    "squeeze_copy", "unsqueeze_copy", "diagonal_copy", "unfold_copy", "view_copy", "unbind_copy",
    "t_copy", "split_with_sizes_copy",
    # Further elementwise functions
    "real", "isreal", "angle", "rsub", "float_power", "heaviside", "logaddexp2", "sinc", "ldexp",
    "frexp", "nextafter", "gcd", "lcm", "lgamma", "digamma", "polygamma", "mvlgamma", "i0",
    # Summaries
    "msort", "cov", "corrcoef", "mode", "nanmedian", "histc", "unique_consecutive", "renorm",
    "logcumsumexp", "trapezoid", "cumulative_trapezoid", "gradient",
    # Linear algebra
    "addbmm", "addr", "cross", "det", "slogdet", "logdet", "cholesky_solve", "cholesky_inverse",
    "matrix_power",
    # Windows and scalars
    "hann_window", "hamming_window", "scalar_tensor",
    # Other spellings
    "conj", "conj_physical", "resolve_conj", "resolve_neg", "sgn", "vdot", "trapz", "inverse",
    "greater", "greater_equal", "less", "less_equal", "not_equal", "unsafe_chunk", "unsafe_split",
    "clip", "multiply", "divide", "subtract", "negative", "absolute", "swapaxes", "moveaxis",
    "broadcast_to", "concat", "concatenate",
]
# fmt: on

if not typing.TYPE_CHECKING:  # or any name would pass a type check
    globals().update(forms.with_out(globals()) | forms.over_lists())
    __getattr__ = absent.explainer(__name__)
