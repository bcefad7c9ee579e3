"""What to do about the names of PyTorch's that scripts often use and the engine lacks."""

from collections.abc import Callable
from typing import NoReturn

_SHARD = "use Module.shard, as in docs/devices.md"
_EXPORT = "save the state_dict, which is a safetensors file that other libraries read"
_ADVICE = {
    "engine.random": "use engine.manual_seed and its relatives",
    "engine.export": _EXPORT,
    "engine.hub": "use zoo.load",
    "engine.profiler": "use engine.profile, as in docs/engine.md",
    "engine.nn.SyncBatchNorm": f"{_SHARD}; batch norm then sees the whole batch",
}


def explainer(module: str) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`."""

    def explain(name: str) -> NoReturn:
        advice = _ADVICE.get(f"{module}.{name}", "docs/porting.md lists what PyTorch has beyond it")
        raise AttributeError(f"module {module!r} has no attribute {name!r}; {advice}")

    return explain
