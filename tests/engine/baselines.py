"""The targets that can be compiled for with no device."""

from engine.passes.binaries import building
from engine.targets import registry

OPTIONS = registry.baselines()
TARGETS = {name: options.target for name, options in OPTIONS.items()}


def binary_of(kind, builder):
    """The machine code of a hand-written kernel, for a kind of device."""
    backend = registry.backend(kind)
    with building(backend, builder.target) as (build, binaries):
        build(backend.print(builder.kernel, builder.target))
    return binaries[0]
