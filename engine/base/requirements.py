"""What operations require of their operands' values, and the error for each.

A kernel reports a fault as an index and a size. An unmet requirement is the index of its `code`.
"""

from enum import Enum

from engine.base.errors import EngineError, OutOfRangeError, ShapeError

_FIRST_CODE = -0x7EC0DE00_00000000  # far from any index that a program computes


class Requirement(Enum):
    DIVISOR = ShapeError, "ZeroDivisionError: an integer is divided by 0; clamp the divisor"
    PROBABILITY = ShapeError, "a probability must lie from 0 to 1, and not be NaN"
    DEVIATION = ShapeError, "a standard deviation must not be negative or NaN"
    SCALE = ShapeError, "the scale of a distribution must be above 0, and not NaN"
    NUMBER = ShapeError, "a distribution's loc, logits or value must not be NaN"
    LOGITS = ShapeError, "logits must not be NaN or infinity, nor all minus infinity in any row"
    BINARY = ShapeError, "a value of a Bernoulli distribution must be 0 or 1"
    CATEGORY = ShapeError, "a value of a Categorical distribution must be one of its classes"
    QUANTILE = OutOfRangeError, "q must hold fractions from 0 to 1"
    REPEATS = ShapeError, "repeats must not be negative, and must add up to any output_size"
    WEIGHTS = (
        OutOfRangeError,
        "the weights of a draw must be finite, not negative, and not all 0 in any row",
    )
    CATEGORY_WEIGHTS = (
        ShapeError,
        "the probs of a Categorical must be finite, not negative, and not all 0 in any row",
    )
    OFFSETS = (
        OutOfRangeError,
        "offs must hold each group's end: from 0, never falling, and at most the length that it "
        "cuts; for the groups' sizes, pass sizes.cumsum(0)",
    )
    RING = (
        OutOfRangeError,
        "with a window, a row's positions must be consecutive, and its page table must hold them "
        "and the first one's window; give the table more pages, or attend to fewer tokens at once",
    )
    VARIANCE = ShapeError, "a variance must not be negative"
    BAGS = ShapeError, "offsets must start at 0, never fall, and lie within the input"
    LENGTHS = ShapeError, "a length must lie from 0 to the size of the dimension that it cuts"
    SINGULAR = ShapeError, "the matrix is singular; add a small multiple of the identity to it"
    DEFINITE = (
        ShapeError,
        "the matrix is not positive-definite; add a small multiple of the identity to it",
    )
    BCE_INPUT = (
        ShapeError,
        "binary_cross_entropy expects an input from 0 to 1, with no NaN; "
        "for logits, use binary_cross_entropy_with_logits",
    )
    BCE_TARGET = (
        ShapeError,
        "binary_cross_entropy expects a target from 0 to 1; divide a mask of 0 and 255 by 255",
    )

    @property
    def code(self) -> int:
        return _FIRST_CODE + list(Requirement).index(self)

    def error(self) -> EngineError:
        kind, message = self.value
        error: EngineError = kind(message)
        return error


def fault_error(index: int, size: int) -> EngineError:
    if 0 <= index - _FIRST_CODE < len(Requirement):
        return list(Requirement)[index - _FIRST_CODE].error()
    return OutOfRangeError(f"index or label {index} is out of range for a dimension of size {size}")
