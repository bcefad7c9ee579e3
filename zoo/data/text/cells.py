"""Reads a table's cell as a label, a number or a list, however the tool that saved it spelt it."""

import ast
import math
import re
import unicodedata
from typing import Any

from zoo.data.text import rows

# As spreadsheets and pandas write a value that is missing, or that could not be computed.
_NO_VALUE = re.compile(r"|#?n/a|nan|null|-?inf|#(div/0|value|ref|num|null)!|#name\?", re.IGNORECASE)
_LIST = re.compile(r"""\[(\s*(-?['"\d].*)?)\]""", re.DOTALL)  # As pandas writes one into a cell.
_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[^\s,]+""")
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,(\d\d?|\d{4,})")  # But 1,000 may be a thousand.
_LARGEST = 1e18  # Its square is still a float32.


def label(value: Any, column: str) -> str:
    """Spacing does not count, and 1.0 is 1."""
    text = " ".join(rows.cell_text("" if value is None else value, f"its {column}").split())
    if _NO_VALUE.fullmatch(text):
        raise rows.RowError(f"it has no {column}")
    return re.sub(r"^(-?\d+)(\.0+|,00?)$", r"\1", unicodedata.normalize("NFC", text))


def number(value: Any, column: str) -> float:
    text = label(value, column).replace("\N{MINUS SIGN}", "-")
    try:
        found = float(text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text)
    except ValueError:
        found = math.nan
    if not abs(found) < _LARGEST:
        raise rows.RowError(f"its {column} must be a plain number, such as 3.5, not {text[:40]!r}")
    return found


def is_list(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_LIST.fullmatch(value.strip()))
    return isinstance(value, list)


def items(value: Any, column: str) -> list[Any]:
    """Of a list; or of one spelt as JSON, Python or NumPy spell it, the last with no commas."""
    if isinstance(value, list):
        return value
    found = _ITEM.findall(value.strip()[1:-1])
    if "..." in found:
        raise rows.RowError(f"its {column} has been shortened with '...'. Save the table as JSON")
    try:
        return [_unquoted(each) if each[0] in "'\"" else each.rstrip(".") for each in found]
    except (SyntaxError, ValueError):
        raise rows.RowError(f"its {column} has a quote that does not end") from None


def _unquoted(item: str) -> str:
    """JSON spells a rare character as two halves."""
    text: str = ast.literal_eval(item.replace("\\/", "/").replace("\n", "\\n"))
    return text.encode("utf-16", "surrogatepass").decode("utf-16")
