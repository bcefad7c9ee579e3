"""Products and attention on cooperative matrices: on a Vulkan device, and on each emulated make."""

import pytest
import torch

import engine
from engine.base.dtypes import float16
from engine.targets import registry
from engine.targets.vulkan import tilings
from engine.targets.vulkan.matrices import Shape, instruction, layout_from
from tests.engine.emulation import cooperative
from tests.engine.kernels import test_attention, test_grouped
from tests.engine.kernels.test_emulated import assert_exact

_SLOW = pytest.mark.exhaustive


@pytest.fixture(
    params=[
        "rdna3",
        *(pytest.param(x, marks=_SLOW) for x in ("rdna4", "nvidia", "intel", "vulkan:0")),
    ]
)
def unit(request, monkeypatch, tmp_path):
    if request.param in cooperative.MAKES:
        yield cooperative.install(monkeypatch, tmp_path / "cache", request.param)
        registry.canonical.cache_clear()
    elif request.param in engine.devices() and registry.get(request.param).target.instructions:
        yield request.param
    else:
        pytest.skip("there is no Vulkan device with cooperative matrices")


@pytest.fixture
def taken(rng, monkeypatch, cold):
    """Each product takes a random one of its tilings, which this list gains."""
    candidates, chosen = tilings.candidates, []

    def one_candidate(*args):
        chosen.append(rng.choice(list(candidates(*args))))
        return chosen[-1:]

    monkeypatch.setattr(tilings, "candidates", one_candidate)
    return chosen


def test_a_layer_and_its_gradients(unit, taken, rng):
    def layer(library, x, weight, bias):
        return library.nn.functional.linear(x, weight, bias).relu()

    assert_exact(unit, rng, layer, (70, 136), (41, 136), (41,), dtype="float16", gradients=True)
    assert len(taken) >= 3


@_SLOW
@pytest.mark.parametrize("tile", [(128, 256), (256, 128), (128, 128)], ids=str)
def test_the_largest_tiles_over_several_steps(tile, rng, monkeypatch, tmp_path):
    monkeypatch.setattr(tilings, "_TILES", [tile])
    unit = cooperative.install(monkeypatch, tmp_path / "cache", "nvidia")
    assert_exact(unit, rng, lambda _, a, b: a @ b, (tile[0] - 3, 104), (104, tile[1]))
    registry.canonical.cache_clear()


@_SLOW
def test_a_convolution_and_its_gradients(unit, taken, rng):
    def convolve(library, x, weight):
        return library.nn.functional.conv2d(x, weight, padding=1)

    shapes = (2, 12, 7, 9), (20, 12, 3, 3)
    assert_exact(unit, rng, convolve, *shapes, dtype="float16", gradients=True)
    assert len(taken) >= 3


@_SLOW
def test_a_grouped_product(unit, rng):
    test_grouped.check(unit, rng, torch.float16, [40, 0, 23], 3, 48, 40, True, True)


def test_attention_and_its_gradients(unit, rng):
    test_attention.check(unit, rng, 1, 2, 1, 70, 50, 24, True, None, torch.float16)


def test_sums_stay_in_registers_only_where_they_lie_as_an_operand():
    chains = {x: cooperative.target_with(x).instructions[0].chains for x in cooperative.MAKES}
    assert chains == {"nvidia": True, "rdna3": False, "rdna4": False, "intel": False}


@pytest.mark.parametrize(
    "place",
    [
        lambda lane, n: (n + lane // 16 * 8, (lane + n) % 16),  # skewed
        lambda lane, n: (n, lane % 16),  # held twice
        lambda lane, n: ((n ^ lane % 2) + lane // 16 * 8, lane % 16),  # in an order of its own
        lambda lane, n: (0, 0),  # no product at all
    ],
)
def test_an_order_that_no_layout_describes_is_not_used(place):
    places = tuple(tuple(place(lane, n) for n in range(8)) for lane in range(32))
    assert layout_from(places, 16, 16) is None
    assert instruction(Shape(float16, 16, 16, 16), places, None) is None
