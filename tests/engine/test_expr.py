"""Index expressions keep their values, and simplify where kernels depend on it."""

import itertools

from engine.base import expr

SIZES = {"a": 5, "b": 4, "c": 6}


def random_expression(rng, depth):
    """An expression, and the same as a function of the variables' values."""
    if depth == 0:
        name = str(rng.choice(list(SIZES)))
        return expr.variable(name, SIZES[name]), lambda values: values[name]
    x, f = random_expression(rng, depth - 1)
    n = int(rng.choice([1, 2, 3, 4, 6, 12, 24]))
    y, g = random_expression(rng, int(rng.integers(depth)))
    return [
        (x * n + y, lambda values: f(values) * n + g(values)),
        (x - y - n, lambda values: f(values) - g(values) - n),
        (x // n, lambda values: f(values) // n),
        (x % n, lambda values: f(values) % n),
        (x // n * n + x % n + y, lambda values: f(values) + g(values)),
    ][rng.integers(5)]


def test_simplification_keeps_values_and_ranges(rng):
    for _ in range(150):
        expression, function = random_expression(rng, 4)
        for point in itertools.islice(itertools.product(*map(range, SIZES.values())), 0, None, 7):
            values = dict(zip(SIZES, point, strict=True))
            bindings = {atom: expr.constant(values[atom.operand]) for atom in expression.variables}
            assert expression.substitute(bindings) == expr.constant(function(values))
            assert expression.low <= function(values) <= expression.high


def test_unravel_then_ravel_is_the_position():
    position = expr.variable("p", 2 * 3 * 5 * 7)
    assert expr.ravel(expr.unravel(position, (2, 3, 5, 7)), (2, 3, 5, 7)) == position


def test_a_lane_stays_outside_divisions():
    vector, lane = expr.variable("v", 100), expr.variable("lane", 8)
    outer, inner = expr.unravel(vector * 8 + lane, (25, 32))
    assert (outer, inner) == (vector // 4, vector % 4 * 8 + lane)
