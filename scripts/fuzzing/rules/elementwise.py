"""Rules for arithmetic, comparisons and casts."""

from fuzzing.draft import DTYPES, FLOATS, Draft, Value
from fuzzing.program import Kind

_ANYWHERE = ("sin", "cos", "tanh", "sigmoid", "erf", "atan", "exp", "exp2", "expm1", "asinh")
_POSITIVE = ("log", "log2", "log1p", "sqrt", "rsqrt", "reciprocal")
_ACTIVATIONS = ("gelu", "silu", "softplus", "elu", "leaky_relu", "mish", "logsigmoid")
_STEPPED = ("abs", "neg", "relu", "sign", "floor", "ceil", "round", "trunc")


def _positive(d: Draft, x: Value) -> Value:
    if d.special:
        return x
    return d.add(f"{x}.abs() + {0.5 if x.is_float else 1}", Kind.ROUNDED)


def function(d: Draft, x: Value) -> None:
    name = d.pick(*_ANYWHERE, *_POSITIVE, *_ACTIVATIONS)
    x = d.floating(x)
    if name in _ACTIVATIONS:
        d.add(f"F.{name}({x})", Kind.APPROXIMATE)
    else:
        d.add(f"{_positive(d, x) if name in _POSITIVE else x}.{name}()", Kind.APPROXIMATE)


def stepped(d: Draft, x: Value) -> None:
    least = 0 if x.dtype == "uint8" else -1  # which PyTorch would wrap to 255
    low = d.literal(lambda: d.pick(least, 0, 1))
    call = d.pick(
        f"{d.pick(*_STEPPED)}()",
        f"{d.pick(*_STEPPED)}()",
        f"clamp({low}, 2)",
        "nan_to_num(1, 2, -2)",
    )
    d.add(f"{x}.{call}", Kind.EXACT)


def arithmetic(d: Draft, x: Value) -> None:
    pair = [x, d.number(x) if d.chance(0.3) else d.partner(x)]
    d.rng.shuffle(pair)
    d.add(f"{pair[0]} {d.pick('+', '-', '*')} {pair[1]}", Kind.ROUNDED)


def divide(d: Draft, x: Value) -> None:
    """No divisor is -1, as the least integer over that is undefined."""
    if d.chance(0.5):
        divisor = d.literal(lambda: d.pick(2, 3, 7, 16, *[-2, -5] * (x.dtype != "uint8")))
    else:
        divisor = _positive(d, y) if (y := d.partner(x, x.dtype)).is_float else f"({y} % 7 + 1)"
    operator = d.pick("/", "/", "/", "/", "%", "//") if x.is_float else d.pick("//", "%", "/")
    d.add(f"{x} {operator} {divisor}", Kind.APPROXIMATE)


def power(d: Draft, x: Value) -> None:
    exponents = (0, 1, 2, 3)
    if x.is_float and d.chance(0.5):
        x, exponents = _positive(d, x), (0.5, -1, -0.5, 1.5, 2.0)
    d.add(f"{x} ** {d.literal(lambda: d.pick(*exponents))}", Kind.APPROXIMATE)


def _condition(d: Draft, x: Value) -> Value:
    other = d.number(x) if d.chance(0.5) else d.partner(x, x.dtype)
    return d.add(f"{x} {d.pick('<', '<=', '>', '>=', '==', '!=')} {other}", Kind.EXACT)


def select(d: Draft, x: Value) -> None:
    match d.between(0, 3):
        case 0:
            text = f"lib.{d.pick('maximum', 'minimum')}({x}, {d.partner(x, x.dtype)})"
        case 1:
            text = f"{x}.masked_fill({d.partner(x, 'bool')}, {d.number(x)})"
        case _:
            text = f"lib.where({_condition(d, d.partner(x))}, {x}, {d.partner(x, x.dtype)})"
    d.add(text, Kind.EXACT)


def compare(d: Draft, x: Value) -> None:
    _condition(d, x)


def bitwise(d: Draft, x: Value) -> None:
    x = _condition(d, x) if x.is_float else x
    shift = f"{x} {d.pick('<<', '>>')} {d.literal(lambda: d.between(0, 7))}"
    d.add(
        d.pick(f"~{x}", shift, f"{x} {d.pick('&', '|', '^')} {d.partner(x, x.dtype)}"), Kind.EXACT
    )


def cast(d: Draft, x: Value) -> None:
    dtype = d.pick(*DTYPES, *FLOATS, *FLOATS)
    if x.is_float and "int" in dtype:  # out of range, the result is undefined
        x = d.add(f"{x}.nan_to_num(0).clamp({0 if dtype == 'uint8' else -100}, 100)", Kind.EXACT)
    d.add(f"{x}.to(lib.{dtype})", Kind.CAST)


def create(d: Draft, x: Value) -> None:
    where = f"dtype=lib.{x.dtype}, device=device"
    if x.ndim and d.chance(0.5):
        y = d.add(f"(lib.arange({x.shape[-1]}, device=device) % 5).to(lib.{x.dtype})", Kind.EXACT)
    else:
        y = d.add(f"lib.full({x.shape}, {d.number(x)}, {where})", Kind.EXACT)
    if d.chance(0.7):
        d.add(f"{x} {d.pick('+', '*')} {y}", Kind.ROUNDED)


RULES = {
    **{function: 7, stepped: 3, arithmetic: 14, divide: 3, power: 1, select: 4, compare: 1},
    **{bitwise: 1, cast: 4, create: 2},
}
