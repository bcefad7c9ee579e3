"""Matrix products and einsum, against PyTorch."""

import pytest
import torch

import engine
from engine.base.opcodes import Op
from engine.graph.flat import FlatGraph
from tests.engine.kernels import narrow_cases
from tests.engine.oracle import agree, random_shape, sample


def operands(rng, patterns, dtype=torch.float32):
    """A tensor for each pattern, in which a letter is a random size and a digit is itself."""
    letters = sorted(set("".join(patterns)))
    sizes = dict(zip(letters, random_shape(rng, len(letters), least=2), strict=True))
    shapes = [[int(k) if k.isdigit() else sizes[k] for k in pattern] for pattern in patterns]
    return [sample(rng, tuple(shape), dtype) for shape in shapes]


@pytest.mark.parametrize(
    "patterns",
    ["k,k", "mk,k", "k,kn", "mk,kn", "bmk,kn", "mk,bkn", "bmk,bkn", "k,bkn", "a1mk,bkn", "1mk,1k1"],
)
def test_matmul(patterns, device, rng):
    agree(device, lambda lib, a, b: a @ b, *operands(rng, patterns.split(",")))


@pytest.mark.parametrize("patterns", ["m0,0n", "0k,kn", "0mk,kn", "m1,1n"])
def test_matmul_of_sizes_0_and_1(patterns, device, rng):
    agree(device, lambda lib, a, b: a @ b, *operands(rng, patterns.split(",")))


@pytest.mark.parametrize(
    "dtype", [torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.int32], ids=str
)
def test_each_dtype(dtype, device, rng):
    agree(device, lambda lib, a, b: a @ b.T, *operands(rng, ["mk", "nk"], dtype))


def test_second_order_through_views(device, rng):
    def function(lib, a, b):
        return (a.mT[:, ::2] @ b.flip(0)).square()

    agree(device, function, *operands(rng, ["bkm", "kn"]), order=2)


@pytest.mark.parametrize(
    ("equation", "patterns"),
    [
        ("ij,jk", "ij,jk"),
        ("ba", "ba"),
        ("ii", "ii"),
        ("iji->ji", "iji"),
        ("i,j->ji", "i,j"),
        ("ij,ij->i", "ij,ij"),
        ("ij,kl->ik", "ij,kl"),
        ("ij,jk->ik", "i1,jk"),
        (",i->i", ",i"),
        ("bhqd, bhkd -> bhqk", "23qd,23kd"),
        ("...ij,...j->...i", "a1ij,bj"),
        ("...i->i", "abi"),
        ("bi,oij,bj->bo", "bi,oij,bj"),
    ],
)
def test_einsum(equation, patterns, device, rng):
    agree(device, lambda lib, *xs: lib.einsum(equation, *xs), *operands(rng, patterns.split(",")))


RELATIVES = {
    "addmm": ("n,mk,kn", lambda lib, c, a, b: lib.addmm(c, a, b, beta=0.5, alpha=2)),
    "addmm ignoring NaN": (
        "mk,kn",
        lambda lib, a, b: (b[0].detach() * lib.nan).addmm(a, b, beta=0),
    ),
    "baddbmm": ("m1,bmk,bkn", lambda lib, c, a, b: c.baddbmm(a, b)),
    "addmv": ("m,mk,k", lambda lib, c, a, b: c.addmv(a, b)),
    "dot and outer": ("k,k", lambda lib, a, b: (a.dot(b), a.outer(b))),
    "inner": ("mk,bnk", lambda lib, a, b: lib.inner(a, b)),
    "tensordot": ("mjk,jkn", lambda lib, a, b: lib.tensordot(a, b)),
    "tensordot by lists": ("jmk,knj", lambda lib, a, b: lib.tensordot(a, b, ([0, -1], [2, 0]))),
    "kron": ("mn,k", lambda lib, a, b: lib.kron(a, b)),
}


@pytest.mark.parametrize("name", RELATIVES)
def test_relatives(name, device, rng):
    patterns, function = RELATIVES[name]
    agree(device, function, *operands(rng, patterns.split(",")))


def test_a_batch_shares_its_weight_in_one_contraction():
    x, weight = engine.randn(2, 3, 4, 5), engine.randn(1, 5, 6)
    lines = FlatGraph.of([(x @ weight)._node]).lines
    (product,) = (line for line in lines if line.op is Op.CONTRACT)
    assert [lines[source].shape for source in product.sources] == [(2, 3, 4, 5), (5, 6)]


def test_autocast_lowers_products():
    x = engine.ones(2, 2, device="cpu")
    with engine.autocast("cpu", dtype=engine.bfloat16):
        results = x @ x, x.addmm(x, x.bfloat16()), engine.einsum("ij,jk", x, x)
    assert {result.dtype for result in results} == {engine.bfloat16}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x @ x, r"\[2, 3\] and \[2, 3\] cannot be multiplied"),
        (lambda x: x[:, :1] @ x, "cannot be multiplied"),
        (lambda x: x.expand(2, 2, 3) @ x.T.expand(3, 3, 2), "cannot be multiplied"),
        (lambda x: x @ x.T.double(), "one dtype"),
        (lambda x: x.mm(x[0]), "2 and 2 dimensions"),
        (lambda x: engine.einsum("ijk", x), "do not fit"),
        (lambda x: engine.einsum("ij->k", x), "in an operand"),
        (lambda x: engine.einsum("ij,jk", x), "names 2 operands"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(engine.ShapeError, match=message):
        mistake(engine.ones(2, 3))


def test_a_product_of_int8_is_exact_in_int32(device, rng):
    a, b = (rng.integers(-128, 128, shape).astype("int8") for shape in ((40, 300), (300, 24)))
    found = engine._int_mm(*(engine.tensor(x, device=device) for x in (a, b)))
    assert found.dtype is engine.int32
    assert found.tolist() == torch._int_mm(torch.tensor(a), torch.tensor(b)).tolist()


def test_a_linear_layer_under_float8_autocast(device, rng):
    narrow_cases.assert_float8_layer(device, rng, (3, 5), 128, 136)
