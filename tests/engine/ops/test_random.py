"""Random numbers: the cipher, the distributions, and what must not change them."""

import math

import numpy as np
import pytest

import engine
from engine.graph.movement import take
from engine.graph.threefry import counters, threefry

COUNT = 20_000
# From the known-answer tests of Random123: counter, key and result
KNOWN_ANSWERS = [
    (0x00000000, 0x00000000, 0x00000000, 0x00000000, 0x6B200159, 0x99BA4EFE),
    (0xFFFFFFFF, 0xFFFFFFFF, 0xFFFFFFFF, 0xFFFFFFFF, 0x1CB996FC, 0xBB002BE7),
    (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344, 0xC4923A9C, 0x483DF7A0),
]


@pytest.fixture(autouse=True)
def seeded(round_number):
    engine.manual_seed(round_number)


def encrypted(counter, key, device):
    words = [engine.tensor(np.uint32(word), device=device)._node for word in (*key, *counter)]
    return [engine.Tensor._of(word).tolist() for word in threefry(words[:2], words[2:])]


def test_known_answers(device):
    columns = list(zip(*KNOWN_ANSWERS, strict=True))
    assert encrypted(columns[:2], columns[2:4], device) == [list(c) for c in columns[4:]]


def test_the_counter_is_the_whole_64_bit_index(device):
    words = [take(word, 0, (1 << 32) - 1, 2) for word in counters((1 << 33,), device)]
    assert [engine.Tensor._of(word).tolist() for word in words] == [[2**32 - 1, 0], [0, 1]]


def distance(values, cdf):
    """Kolmogorov and Smirnov's statistic, which exceeds 2.5 once in 100,000 times."""
    ordered = np.sort(values.double().numpy().ravel())
    expected = np.array([cdf(value) for value in ordered])
    return np.abs(expected - np.arange(len(ordered)) / len(ordered)).max() * len(ordered) ** 0.5


def gaussian(mean, deviation):
    return lambda x: (1 + math.erf((x - mean) / deviation / 2**0.5)) / 2


@pytest.mark.parametrize("dtype", [engine.float32, engine.float64, engine.bfloat16], ids=str)
def test_continuous_distributions(dtype, device):
    x = engine.empty(COUNT, dtype=dtype, device=device)
    draws = [
        (engine.rand_like(x), lambda x: x),
        (engine.randn_like(x), gaussian(0, 1)),
        (x.clone().uniform_(-1, 3), lambda x: (x + 1) / 4),
        (x.clone().normal_(1, 2), gaussian(1, 2)),
        (engine.normal(x - 1, 3.0), gaussian(-1, 3)),
        (x.clone().exponential_(2), lambda x: 1 - math.exp(-2 * x)),
    ]
    engine.realize(*(values for values, _ in draws))
    for values, cdf in draws:
        assert values.dtype is dtype
        assert distance(values, cdf) < 2.5 + (dtype is engine.bfloat16)
    assert 0 <= draws[0][0].numpy().min() <= draws[0][0].numpy().max() < 1


def assert_frequencies(values, expected):
    counts = np.bincount(values.long().numpy().ravel(), minlength=len(expected))
    means = np.array(expected) * values.numel()
    assert (np.abs(counts - means) <= 5 * np.sqrt(means)).all(), counts


def test_discrete_distributions(device):
    x = engine.empty(COUNT, device=device)
    assert_frequencies(engine.randint(-2, 3, (COUNT,), device=device) + 2, [0.2] * 5)
    assert_frequencies(engine.randint(4, size=(COUNT,), device=device), [0.25] * 4)
    assert_frequencies(engine.randint_like(x, 2), [0.5, 0.5])
    assert_frequencies(x.clone().random_(1, 3), [0, 0.5, 0.5])
    assert_frequencies(x.clone().bernoulli_(0.3), [0.7, 0.3])
    assert_frequencies(engine.bernoulli(x + 1), [0, 1])


def test_multinomial(device):
    weights = engine.tensor([0.0, 1.0, 0.0, 3.0, 4.0, 0.0], device=device)
    shares = (weights / 8).tolist()
    assert_frequencies(weights.multinomial(COUNT, replacement=True), shares)
    assert_frequencies(weights.expand(COUNT, 6).multinomial(1), shares)
    rows = weights.expand(COUNT, 6).multinomial(3)
    assert_frequencies(rows[:, 0], shares)
    assert (np.sort(rows.numpy()) == [1, 3, 4]).all()
    with pytest.raises(IndexError):
        (weights - 1).multinomial(1).tolist()


def test_randperm(device):
    first, second = (engine.randperm(1000, device=device).tolist() for _ in range(2))
    assert sorted(first) == list(range(1000))
    assert first != second
    assert abs(np.corrcoef(first, range(1000))[0, 1]) < 0.16
    assert engine.randperm(0, device=device).tolist() == []


def test_draws_and_neighbouring_seeds_are_independent(device):
    def draw(seed):
        generator = engine.Generator().manual_seed(seed)
        return [engine.rand(COUNT, generator=generator, device=device).numpy() for _ in range(2)]

    correlations = np.corrcoef([*draw(0), *draw(1)]) - np.eye(4)
    assert np.abs(correlations).max() < 5 / COUNT**0.5


def test_the_numbers_depend_on_neither_device_nor_shape(device):
    engine.manual_seed(3)
    flat = engine.rand(12, device="cpu").tolist()
    engine.manual_seed(3)
    assert engine.rand(3, 4, device=device).flatten().tolist() == flat


@pytest.mark.usefixtures("cold")
def test_jit_draws_the_same_numbers_and_compiles_nothing_for_a_seed(device):
    def draw():
        return engine.rand(5, device=device), engine.randint(100, (5,), device=device)

    def run(function, seed):
        engine.manual_seed(seed)
        return [[part.tolist() for part in function()] for _ in range(3)]

    jitted = engine.jit(draw)
    first = run(jitted, 1)
    assert first == run(draw, 1)
    assert first[0] != first[1]
    with engine.profile() as profile:
        assert run(jitted, 2) == run(draw, 2) != first
    assert profile.compiled == 0


def test_a_saved_state_resumes_the_stream():
    engine.rand(2)
    state = engine.get_rng_state()
    expected = engine.rand(3).tolist()
    twin = engine.Generator().set_state(state)
    assert engine.rand(3, generator=twin).tolist() == expected
    engine.set_rng_state(state)
    assert engine.rand(3).tolist() == expected
    assert engine.manual_seed(-1).initial_seed() == 2**64 - 1


def test_seeding_inside_jit_is_refused():
    with pytest.raises(engine.JitError, match="seed before the call"):
        engine.jit(lambda: engine.manual_seed(0))()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: engine.rand(2, dtype=engine.int32), "floating-point"),
        (lambda: engine.randint(3, 3, (1,)), "at least one number"),
        (lambda: engine.randint(300, (1,), dtype=engine.uint8), "fit in"),
        (lambda: engine.ones(2).bernoulli_(1.5), "from 0 to 1"),
        (lambda: engine.ones(2).normal_(0, -1), "cannot be negative"),
        (lambda: engine.ones(2).multinomial(3), "without replacement"),
        (lambda: engine.set_rng_state(engine.zeros(16)), "16 bytes of uint8"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(engine.ShapeError, match=message):
        mistake()
