"""The errors that the engine raises for its users."""


class EngineError(RuntimeError):
    """Base of every error that reports a mistake or a limit rather than a bug."""


class ShapeError(EngineError, ValueError):
    """Shapes or dtypes that do not fit the operation."""


class OutOfRangeError(EngineError, IndexError):
    """An index, label or dimension outside its range."""


class GradientError(EngineError):
    """A gradient that cannot be computed as asked."""


class JitError(EngineError):
    """Something that a jitted function cannot replay."""


class DeviceError(EngineError):
    """A device that is missing, mismatched or failing."""


class OutOfMemoryError(DeviceError, MemoryError):
    """An allocation that does not fit the device."""


class CompileError(EngineError):
    """A kernel that cannot be built."""


class BlockSizeError(CompileError):
    """A kernel whose driver, having built it, allows only smaller blocks of threads."""

    def __init__(self, message: str, allowed: int = 0) -> None:
        super().__init__(message)
        self.allowed = allowed
