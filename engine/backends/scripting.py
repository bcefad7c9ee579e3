"""TorchScript's marks, as in `jit.script` and `jit.ignore`. What they mark stays plain Python."""

from types import SimpleNamespace
from typing import Any, Final

from engine.frontend.jit import jit


def _unchanged(marked: Any = None, *more: Any, **options: Any) -> Any:
    return marked if callable(marked) else _unchanged


compiler = SimpleNamespace(disable=_unchanged, is_compiling=lambda: False, reset=lambda: None)
vars(jit).update(
    dict.fromkeys(("script", "script_if_tracing", "ignore", "unused", "export"), _unchanged),
    **dict.fromkeys(("is_scripting", "is_tracing"), lambda: False),
    Final=Final,
    annotate=lambda kind, value: value,
)
