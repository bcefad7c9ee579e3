"""The kernels of decoding: linear layers on a few rows, quantized matrices, and the paged cache."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import engine
from engine.ir.builder import Builder
from engine.nn import BlockFormat, PagedCache, QuantizedMatrix
from engine.targets import registry
from tests.engine.emulation.fixtures import CARDS, card  # noqa: F401
from tests.engine.kernels.attention_oracle import written_out
from tests.engine.oracle import TOLERANCES, agree, sample, to_engine, to_torch

LEVELS = tuple(np.sinh(np.linspace(-2, 2.2, 16), dtype=np.float32).tolist())
FORMATS = {
    "8": BlockFormat(8, zero=128),
    "4": BlockFormat(4, zero=8),
    "5+": BlockFormat(5, offsets=True),
    "table": BlockFormat(4, group=64, levels=LEVELS),
    "4+ span": BlockFormat(4, offsets=True, span=256),
    "floats": BlockFormat(8, group=128, floats=True),
    "6 span": BlockFormat(6, group=16, zero=32, span=256),
}
ROUNDED = 1e-4  # x86 rounds a quantized layer's inputs to 16-bit integers
PAGE = PagedCache.PAGE


def close(found, expected, dtype=torch.float32, least=0):
    bound = max(TOLERANCES[dtype], least) * max(float(expected.abs().max()), 1e-3)
    torch.testing.assert_close(to_torch(found).double(), expected.double(), atol=bound, rtol=0)


def quantized(rng, form, shape, device):
    """A matrix of random codes, and its weights as the format defines them."""
    rows, inputs = shape
    codes = torch.from_numpy(rng.integers(0, 2**form.bits, shape, dtype=np.uint8))
    parts, settings = {}, {"offset": 0}
    for kind in ("scale", "offset")[: 1 + form.offsets]:
        small = torch.int8 if form.span else torch.float16
        parts[f"{kind}s"] = sample(rng, (rows, inputs // form.group), small, -60, 60)
        settings[kind] = parts[f"{kind}s"].float().repeat_interleave(form.group, 1)
        if form.span:
            factors = sample(rng, (rows, inputs // form.span), torch.float16, -0.01, 0.01)
            parts[f"{kind}_factors"] = factors
            settings[kind] *= factors.float().repeat_interleave(form.span, 1)
    levels = torch.tensor(form.levels)[codes.long()] if form.levels else codes.float()
    if form.floats:
        codes[codes % 128 == 127] = 0
        levels = codes.view(torch.float8_e4m3fn).float() / 256
    parts = {name: to_engine(part, device) for name, part in parts.items()}
    matrix = QuantizedMatrix.from_codes(form, to_engine(codes, device), **parts)
    return matrix, settings["scale"] * (levels - form.zero) + settings["offset"]


def kernels_of(compute):
    with engine.profile(timed=True) as profile:
        compute().realize()
    return [record.name.split()[0] for record in profile.records]


def check_linear(rng, device, rows, outputs, inputs, dtype):
    def layer(lib, x, weight, bias):
        return lib.nn.functional.linear(x, weight, bias).relu()

    shapes = (*rows, inputs), (outputs, inputs), (outputs,)
    operands = [sample(rng, shape, dtype) for shape in shapes]
    agree(device, layer, *operands)
    ours = to_engine(operands, device)
    assert "gemv" in kernels_of(lambda: layer(engine, *ours))


@pytest.mark.parametrize(
    ("rows", "outputs", "inputs", "dtype"),
    [
        ((), 37, 67, torch.float32),
        ((1, 1), 700, 256, torch.bfloat16),
        ((3,), 5, 130, torch.bfloat16),
        ((2, 2), 129, 1048, torch.float16),
        ((7,), 50, 99, torch.float64),
    ],
)
def test_a_linear_layer_on_a_few_rows(rng, device, rows, outputs, inputs, dtype):
    check_linear(rng, device, rows, outputs, inputs, dtype)


def test_widened_weights_are_read_where_they_lie(rng, device):
    x, weight = sample(rng, (2, 512)), sample(rng, (640, 512), torch.float16)
    ours = to_engine([x, weight], device)
    with engine.profile() as profile:
        found = engine.nn.functional.linear(ours[0], ours[1].float()).realize()
    close(found, x @ weight.float().T)
    assert profile.kernels == 1


def check_quantized(rng, device, form, counts, dtype=torch.float32):
    matrix, weights = quantized(rng, form, (53, 512), device)
    close(matrix.dequantize(), weights)
    index = torch.tensor([[52, 0], [17, 17]])
    close(matrix.rows(to_engine(index, device)), weights[index])
    for count in counts:
        x, bias = sample(rng, (count, 512), dtype), sample(rng, (53,), dtype)
        found = matrix(to_engine(x, device), to_engine(bias, device))
        close(found, F.linear(x.float(), weights, bias.float()), dtype, ROUNDED)


@pytest.mark.parametrize("name", FORMATS)
def test_a_quantized_matrix_is_its_weights(rng, device, name):
    check_quantized(rng, device, FORMATS[name], (1, 7, 131))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_quantized_matrix_on_16_bit_inputs(rng, device, dtype):
    check_quantized(rng, device, FORMATS["4"], (1, 41), dtype)


@pytest.mark.parametrize(
    ("name", "rows", "inputs", "dtype"),
    [
        ("4", 1, 160, torch.bfloat16),
        ("4+ span", 11, 256, torch.float16),
        pytest.param("4+ span", 1, 256 * 137, torch.bfloat16, marks=pytest.mark.exhaustive),
        pytest.param("6 span", 1, 256 * 19, torch.bfloat16, marks=pytest.mark.exhaustive),
        *(
            pytest.param(name, rows, 1280, dtype, marks=pytest.mark.exhaustive)
            for name in FORMATS
            for rows, dtype in [
                (1, torch.bfloat16),
                (2, torch.float16),
                (5, torch.bfloat16),
                (70, torch.bfloat16),
            ]
        ),
    ],
)
def test_a_quantized_matrix_on_the_tensor_cores(rng, card, name, rows, inputs, dtype):  # noqa: F811
    matrix, weights = quantized(rng, FORMATS[name], (36 + rows % 2, inputs), "cpu")
    matrix, x = matrix.to(card), sample(rng, (rows, inputs), dtype) / 64
    kernels = kernels_of(lambda: matrix(to_engine(x, card)))
    streams = card == CARDS["sm_90"] and rows <= 2 and name not in ("table", "floats")
    streams &= (name, dtype) != ("8", torch.bfloat16)
    assert ("mma_streamed" if streams else "mma_quantized") in kernels and "unpack" not in kernels
    close(matrix(to_engine(x, card)), x.float() @ weights.T, dtype)


@pytest.mark.exhaustive
@pytest.mark.parametrize("card", ["sm_90"], indirect=True)
def test_quantized_products_divide_the_cores_of_their_launch(rng, card):  # noqa: F811
    kinds = ("4+ span", 200), ("4", 24), ("6 span", 56)
    pairs = [quantized(rng, FORMATS[name], (rows, 1024), "cpu") for name, rows in kinds]
    matrices, x = [matrix.to(card) for matrix, _ in pairs], sample(rng, (1, 1024), torch.bfloat16)
    engine.realize(ours := to_engine(x / 64, card), *(matrix.words for matrix in matrices))
    with engine.profile(timed=True) as profile:
        engine.realize(*(found := [matrix(ours) for matrix in matrices]))
    assert [record.name.count("mma_streamed") for record in profile.records] == [3]
    for result, (_, weights) in zip(found, pairs, strict=True):
        close(result, x.float() / 64 @ weights.T, torch.bfloat16)


def normed(x, gain):
    return x * (x * x).mean(-1, keepdim=True).rsqrt() * gain


# Of a norm's input and result, two quantized layers and a plain one; and whether it has a launch.
AFTER_A_NORM = {
    "two products": (lambda x, y, a, b, plain: [a(y), b(y)], False),
    "added to its input": (lambda x, y, a, b, plain: [x + a(y)], False),
    "added to its result": (lambda x, y, a, b, plain: [y + a(y)], True),
    "kept": (lambda x, y, a, b, plain: [a(y), y], True),
    "an adapter": (lambda x, y, a, b, plain: [a(y), y @ plain], True),
}


@pytest.mark.parametrize("card", ["sm_90"], indirect=True)
@pytest.mark.parametrize("rows", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name", AFTER_A_NORM)
def test_quantized_products_compute_a_norm_that_only_they_read(rng, card, name, rows):  # noqa: F811
    def results(a, b, x, gain, plain):
        x = x @ plain.T  # a temporary, which a result could overwrite
        return use(x, normed(x, gain), a, b, plain.T)

    use, is_apart = AFTER_A_NORM[name]
    pairs = [quantized(rng, FORMATS[kind], (96, 96), "cpu") for kind in ("4", "5+")]
    matrices = [matrix.to(card) for matrix, _ in pairs]
    operands = [sample(rng, shape, torch.float16) for shape in ((rows, 96), (96,), (96, 96))]
    engine.realize(*(ours := to_engine(operands, card)), *(matrix.words for matrix in matrices))
    with engine.profile(timed=True) as profile:
        engine.realize(*(found := results(*matrices, *ours)))
    assert any(record.name.startswith("reduce") for record in profile.records) == is_apart
    layers = [partial(F.linear, weight=weights) for _, weights in pairs]
    for pair in zip(found, results(*layers, *(x.float() for x in operands)), strict=True):
        close(*pair, torch.float16)


@pytest.mark.parametrize("card", ["sm_90"], indirect=True)
@pytest.mark.parametrize(
    ("rows", "inputs"), [(2, 160), pytest.param(1, 32 * 291, marks=pytest.mark.exhaustive)]
)
def test_a_quantized_product_computes_the_activation_before_it(rng, card, rows, inputs):  # noqa: F811
    def gated(both):
        return both[:, :inputs].sigmoid() * both[:, inputs:].flip(-1) / 64

    matrix, weights = quantized(rng, FORMATS["4"], (20, inputs), "cpu")
    matrix, both = matrix.to(card), sample(rng, (rows, 2 * inputs), torch.bfloat16)
    engine.realize(ours := to_engine(both, card), matrix.words)
    assert list(kernels_of(lambda: matrix(gated(ours)))) == ["mma_streamed"]
    close(matrix(gated(ours)), gated(both).float() @ weights.T, torch.bfloat16)


@pytest.mark.parametrize("card", ["sm_90"], indirect=True)
def test_state_is_written_in_place_between_two_products_of_its_norm(rng, card):  # noqa: F811
    @engine.jit
    def step(row):
        y = normed(state[3:4], 1)
        state.index_copy_(0, row, first(y))
        return second(y) + state[row]

    first, second = (quantized(rng, FORMATS["4"], (96, 96), "cpu")[0].to(card) for _ in range(2))
    state, row = to_engine([sample(rng, (401, 96), torch.float16), torch.tensor([5])], card)
    step(row)
    with engine.profile(timed=True) as profile:
        step(row)
    assert profile.records and not any("401" in record.name for record in profile.records)


@pytest.mark.parametrize("card", ["sm_90"], indirect=True)
def test_products_of_a_few_rows_share_a_launch_unless_one_needs_another(rng, card):  # noqa: F811
    def layers(x, *weights):
        first, second = (x @ weight.T for weight in weights[:2])
        return first.relu(), second, second @ weights[2].T

    operands = [sample(rng, (rows, 64), torch.bfloat16) for rows in (2, 9, 64, 6)]
    ours = to_engine(operands, card)
    with engine.profile(timed=True) as profile:
        engine.realize(*(found := layers(*ours)))
    assert [record.name.count("gemv") for record in profile.records] == [2, 1]
    for result, expected in zip(found, layers(*operands), strict=True):
        close(result, expected, torch.bfloat16)


@pytest.mark.parametrize("card", ["sm_90"], indirect=True)
def test_products_that_one_formula_joins_still_share_a_launch(rng, card):  # noqa: F811
    x, gate, up = operands = [sample(rng, (rows, 64), torch.bfloat16) for rows in (1, 6, 6)]
    ours = to_engine(operands, card)
    with engine.profile(timed=True) as profile:
        found = ((ours[0] @ ours[1].T).relu() * (ours[0] @ ours[2].T)).realize()
    assert [record.name.count("gemv") for record in profile.records] == [2, 0]
    close(found, (x @ gate.T).relu() * (x @ up.T), torch.bfloat16)


def test_a_quantized_matrix_deeper_than_a_block(rng, device):
    matrix, weights = quantized(rng, FORMATS["4"], (70, 32 * 291), device)
    x = sample(rng, (20, 32 * 291))
    close(matrix(to_engine(x, device)), x @ weights.T, least=ROUNDED)


def test_decoding_unpacks_nothing_into_memory(rng, device):
    matrix, _ = quantized(rng, FORMATS["4"], (53, 512), device)
    x = to_engine(sample(rng, (1, 512)), device)
    assert matrix.words.realize().nbytes == FORMATS["4"].nbytes((53, 512)) == 64 * 512 * 9 // 16
    assert {"gemv"} <= set(kernels_of(lambda: matrix(x))) <= {"gemv", "map", "reduce"}


def test_the_backward_pass_keeps_no_unpacked_matrix(rng, device):
    layers = [quantized(rng, FORMATS["table"], (256, 256), device) for _ in range(8)]
    x = sample(rng, (16, 256)).requires_grad_()
    ours = y = to_engine(x, device)
    expected = x
    for matrix, weights in layers:
        matrix.words.realize()
        y, expected = (matrix(y) / 1000).tanh(), (expected @ weights.T / 1000).tanh()
    expected.sum().backward()
    y.sum().backward()
    with engine.profile() as profile:
        close(ours.grad, x.grad)
    assert profile.peak_bytes < 4 * layers[0][1].nbytes


def test_misuse_of_a_quantized_matrix_is_explained(rng):
    form = FORMATS["4"]
    matrix, _ = quantized(rng, form, (53, 512), "cpu")
    codes = engine.zeros(4, 64, dtype=engine.uint8)
    for misuse, message in [
        (lambda: BlockFormat(3), "bits is 3"),
        (lambda: BlockFormat(8, levels=LEVELS), "codes of 4 bits"),
        (lambda: QuantizedMatrix(form, (4, 40)), "a multiple of 32"),
        (lambda: QuantizedMatrix.from_codes(form, codes, engine.zeros(4, 2)), "float16"),
        (lambda: matrix(engine.zeros(3, 64)), r"\[..., 512\]"),
        (lambda: matrix(engine.zeros(512).double()), "not engine.float64"),
    ]:
        with pytest.raises(engine.ShapeError, match=message):
            misuse()
    with pytest.raises(IndexError, match="53 is out of range"):
        matrix.rows(engine.tensor([53])).numpy()


def check_paged(rng, device, heads, shared, size, dtype, chunks, stored=None, **options):
    """Two rows grow by the chunks, the second 5 tokens behind, in pages that held NaN.

    With a window, the table is the narrowest ring that will do.
    """
    length, window = sum(chunks), options.get("window")
    width = -(-(window + max(chunks) - 1) // PAGE) if window else length // PAGE + 2
    cache = PagedCache(2 * width, shared, size, to_engine(stored or dtype), device)
    cache.memory.fill_(float("nan"))
    table = to_engine(torch.from_numpy(rng.permutation(2 * width)).view(2, width), device)
    parts = [sample(rng, (2, count, length, size), dtype) for count in (heads, shared, shared)]
    held = [parts[0], *(x.to(stored or dtype) for x in parts[1:])]
    expected = written_out(*(x.float() for x in held), is_causal=True, **options)
    options = {name: to_engine(x, device) for name, x in options.items()}
    attend, start = engine.jit(lambda *given: cache.attend(*given, **options)), 0
    for chunk in chunks:
        positions = torch.arange(start, start + chunk) - torch.tensor([[0], [5]])
        index = positions.clamp(min=0)[:, None, :, None]
        *new, wanted = (x.take_along_dim(index, 2) for x in (*parts, expected))
        found = attend(*to_engine(new, device), table, to_engine(positions, device))
        close(found, wanted * (positions >= 0)[:, None, :, None], dtype)
        start += chunk


EVERY_OPTION = {"scale": 0.3, "window": 21, "softcap": 3.0, "sinks": torch.tensor([-1.0, 2, 0, 4])}


def test_a_ring_of_pages_with_every_option(rng, device):
    check_paged(rng, device, 4, 2, 16, torch.float32, (1, 76, 1, 76, *[1] * 20), **EVERY_OPTION)


def test_a_ring_of_pages_on_a_card(rng, card):  # noqa: F811
    check_paged(rng, card, 4, 2, 16, torch.bfloat16, (12, 12, 12, 1), **EVERY_OPTION)


@pytest.mark.parametrize(
    ("heads", "shared", "size", "dtype", "chunks", "stored", "options"),
    [
        (4, 1, 64, torch.bfloat16, (20, 20, 1), None, {}),
        (4, 2, 32, torch.float16, (7, 7, 7, 7, 7, 1), torch.float8_e4m3fn, EVERY_OPTION),
        *(
            pytest.param(*each, marks=pytest.mark.exhaustive)
            for each in [
                (7, 1, 128, torch.bfloat16, (32, 32, 32, 3, 1), torch.float8_e4m3fn, {}),
                (3, 3, 96, torch.float16, (32, 32, 1), None, {"window": 50}),
                (1, 1, 64, torch.bfloat16, (*[32] * 17, 1), None, {}),
                (2, 1, 64, torch.bfloat16, (40, 1), torch.float8_e4m3fn, {}),
            ]
        ),
    ],
)
def test_pages_on_the_tensor_cores(rng, card, heads, shared, size, dtype, chunks, stored, options):  # noqa: F811
    check_paged(rng, card, heads, shared, size, dtype, chunks, stored, **options)
    assert PagedCache(1, shared, size, to_engine(dtype), card).reads_in_place(to_engine(dtype), 32)


def test_a_cache_of_8_bit_floats(rng, device):
    check_paged(rng, device, 4, 2, 32, torch.float32, (40, 1), torch.float8_e4m3fn)


def test_a_window_needs_no_page_before_it_and_a_ring_that_holds_it(device):
    cache, x = PagedCache(3, 1, 8, device=device), engine.ones(1, 1, 1, 8, device=device)
    cache.memory[0].fill_(float("nan"))
    cache.memory[1:].fill_(1.0)

    def attend(table, window, new=x):
        given = (engine.tensor([row], device=device) for row in (table, [70]))
        return cache.attend(x, new, new, *given, window=window).numpy()

    assert (attend([0, 0, 0, 1, 2], 23) == 1).all()
    assert (attend([2, 1], 32, new=None) == 1).all()
    with pytest.raises(IndexError, match="give the table more pages"):
        attend([2, 1], 33)


@pytest.mark.exhaustive
def test_a_long_chunk_after_another(rng, device):
    check_paged(rng, device, 2, 1, 16, torch.float32, (520, 520))


@pytest.mark.exhaustive
def test_heads_of_512_features(rng, device):
    check_paged(rng, device, 2, 1, 512, torch.float32, (9, 1))


@pytest.mark.parametrize(
    ("heads", "shared", "size", "dtype", "chunks"),
    [
        (6, 2, 64, torch.float32, (1, 1, 70, 70, 1, 1, 3)),
        (8, 1, 24, torch.bfloat16, (150, 150, 1)),
        (2, 2, 7, torch.float16, (9, 9, 1)),
    ],
)
def test_a_paged_cache_gives_causal_attention(rng, device, heads, shared, size, dtype, chunks):
    check_paged(rng, device, heads, shared, size, dtype, chunks)


def test_a_paged_cache_is_updated_in_place(device):
    cache = PagedCache(512, 2, 16, device=device)
    x, table = engine.ones(1, 2, 1, 16, device=device), engine.zeros(1, 4, device=device).int()
    attend = engine.jit(lambda position: cache.attend(x, x, x, table, position))
    attend(engine.tensor([[0]], device=device))
    with engine.profile() as profile:
        assert attend(engine.tensor([[1]], device=device)).eq(1).all()
    assert profile.peak_bytes < cache.memory.nbytes // 16
    with pytest.raises(IndexError, match="64 is out of range"):
        attend(engine.tensor([[64]], device=device)).numpy()
    with pytest.raises(engine.ShapeError, match="keys and values"):
        cache.attend(x, x[:, :1], x, table, table[:, :1])


def test_decoding_on_opencl(rng, opencl):
    check_linear(rng, opencl, (3,), 37, 200, torch.bfloat16)
    check_quantized(rng, opencl, FORMATS["table"], (2,))
    check_paged(rng, opencl, 6, 2, 24, torch.float32, (140, 1))


def test_sums_across_a_warp(rng, opencl, monkeypatch):
    """OpenCL has no exchange between threads, so local memory stands in for NVIDIA's."""

    def exchange(k, value, mask):
        board, thread = k.shared(value.dtype, k.kernel.threads), k.thread()
        k.store(board, thread, value)
        k.barrier()
        return k.load(board, thread ^ mask)

    name = f"{opencl}.32"
    monkeypatch.setattr(Builder, "exchange", exchange)
    monkeypatch.setattr(gpu := registry.get(name), "target", replace(gpu.target, warp=32))
    x, weight = sample(rng, (1, 1000)), sample(rng, (7, 1000))
    close(engine.nn.functional.linear(*to_engine([x, weight], name)), x @ weight.T)
    matrix, weights = quantized(rng, FORMATS["4"], (21, 512), "cpu")
    close(matrix.to(name)(to_engine(x[:, :512], name)), x[:, :512] @ weights.T)
