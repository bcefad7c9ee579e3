"""What scripts import for an export that they seldom ask for."""

from typing import Any, NoReturn

__all__ = ["export", "is_in_onnx_export"]


def export(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        "there is no export to ONNX; save the state_dict, which is a safetensors file that "
        "other libraries read"
    )


def is_in_onnx_export() -> bool:
    return False
