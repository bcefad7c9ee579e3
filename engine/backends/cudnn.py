"""The switches of cuDNN, which scripts set. The engine's kernels are its own."""

enabled, benchmark, deterministic, allow_tf32 = False, False, True, False


def is_available() -> bool:
    return False


def version() -> None:
    return None
