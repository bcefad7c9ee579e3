"""Rules that write in place and take gradients."""

from fuzzing.draft import Draft, Value
from fuzzing.native import Invalid
from fuzzing.program import Kind
from fuzzing.rules.movement import WRITABLE_VIEWS, scatter_call


def write(d: Draft, x: Value) -> None:
    if d.chance(0.3):
        state = {y.name for y in d.inputs if y.state}
        x = d.pick(x, *[y for y in d.values if y.name in state] * 3)
    if x.tensor.is_leaf and x.tensor.requires_grad:
        x = d.add(f"{x}.clone()", Kind.EXACT)
    base = x
    for _ in range(d.pick(0, 1, 1, 2, 3)):
        x = d.pick(*WRITABLE_VIEWS)(d, x)
    match d.between(0, 6):
        case 0:
            d.state(f"{x}.fill_({d.number(x)})", Kind.EXACT, x)
        case 1:
            d.state(f"{x}.masked_fill_({d.partner(x, 'bool')}, {d.number(x)})", Kind.EXACT, x)
        case 2:
            d.state(*scatter_call(d, x, "_"), x)
        case 3:  # from its own old value at other places, so it cannot simply be overwritten
            call = d.pick(f"flip({d.dims(x)})", f"roll(1, {d.dim(x)})", f"amax({d.dim(x)}, True)")
            _combine(d, x, d.add(f"{x}.{call}", Kind.EXACT))
        case _:
            _combine(d, x, d.partner(x, x.dtype))
    if d.chance(0.5):
        d.add(f"{base} * {d.number(base)}", Kind.ROUNDED)


def _combine(d: Draft, x: Value, y: Value) -> None:
    if y.name == x.name or (
        y.tensor.requires_grad and not x.tensor.requires_grad and d.chance(0.6)
    ):
        y = d.add(f"{y}.detach().clone()", Kind.EXACT)
    d.state(f"{x}.{d.pick('copy_', 'copy_', 'add_', 'sub_', 'mul_')}({y})", Kind.ROUNDED, x)


def gradient(d: Draft, y: Value) -> None:
    sources = [x for x in d.values if x.tensor.requires_grad and x.name != y.name]
    if not (y.tensor.requires_grad and sources):
        raise Invalid("there is nothing to differentiate")
    seed = d.new(y.shape, y.dtype, "uniform", constant=True)
    # The libraries differ in which constant gradients keep a history, so a second derivative is
    # of the gradient times x, and asks for no source by name.
    if d.chance(0.5) or any("create_graph" in step.text for step in d.steps):
        d.state(f"{y}.backward({seed}, retain_graph=True)", Kind.GRADIENT)
        return
    x = d.pick(*[x for x in sources if x.tensor.is_leaf] or sources)
    text = f"lib.autograd.grad({y}, {x}, {seed}, retain_graph=True)[0].clone()"
    if d.chance(0.3):
        text = f"lib.autograd.grad({y}, {x}, {seed}, create_graph=True)[0] * {x}"
    found = d.add(text, Kind.GRADIENT)
    if d.chance(0.4):  # as an optimizer does
        change = d.add(f"{found}.detach() * {d.literal(lambda: d.pick(0.5, 0.125))}", Kind.ROUNDED)
        d.state(f"with lib.no_grad(): {x}.sub_({change})", Kind.ROUNDED, x)


RULES = {write: 10, gradient: 4}
