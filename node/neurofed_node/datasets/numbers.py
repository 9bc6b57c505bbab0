"""A column of cells as numbers, with no silent guesses."""

import math
import re
from collections.abc import Collection, Sequence

from neurofed_common.errors import NeuroFedError

_MISSING = {"", "n/a", "na", "nan", "#n/a", "n.a.", "null", "none", "-", "."}
_CODES = {-1, -9, -99, -999, -9999, -99999, 99, 777, 888, 999, 7777, 8888, 9999, 99999}
_LARGEST = 1e30

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?"
_GROUPED = r"[+-]?[1-9]\d{{0,2}}(?:{0}\d{{3}})+(?:{1}\d*)?"


def is_missing(cell: str) -> bool:
    return cell.casefold() in _MISSING


def _is_grouped(cell: str, thousands: str, decimal: str) -> bool:
    return bool(re.fullmatch(_GROUPED.format(re.escape(thousands), re.escape(decimal)), cell))


def decimal_mark(cells: Collection[str], where: str) -> str:
    """ "," or ".", from the cells that can be read only one way. `1,234` alone could be either."""
    for mark, other in (",.", ".,"):
        if any(
            re.fullmatch(rf"[+-]?[\d{other}]*[{mark}]\d+", cell) and not _is_grouped(cell, mark, other)
            for cell in cells
        ):
            return mark
    for cell in cells:
        if cell.count(",") == 1 and _is_grouped(cell, ",", "."):
            raise NeuroFedError(
                f'{where} has "{cell}", whose comma could mark decimals or thousands. '
                "Save the numbers with a decimal point and no thousands separator."
            )
    return "."


def parse_number(cell: str, mark: str) -> tuple[float, str | None]:
    """A cell's value, with a note if it had to be interpreted. Raises ValueError if it has none."""
    thousands = "," if mark == "." else "."
    text = cell.casefold().replace("−", "-").replace("–", "-")
    text = re.sub(r"(?<=\d)[\s'\u2019](?=\d{3}\b)", "", text)
    text = (text.replace(thousands, "") if _is_grouped(text, thousands, mark) else text).replace(",", ".")
    if re.fullmatch(rf"[+-]?{_NUMBER}", text):
        value, note = float(text), None
    elif capped := re.fullmatch(rf"({_NUMBER})\s*\+", text):
        value, note = float(capped[1]), "its lower bound"
    elif (band := re.fullmatch(rf"({_NUMBER})\s*-\s*({_NUMBER})", text)) and float(band[1]) < float(band[2]):
        value, note = (float(band[1]) + float(band[2])) / 2, "its midpoint"
    else:
        raise ValueError(f'"{cell}" is not a number')
    if not math.isfinite(value) or abs(value) > _LARGEST:
        raise ValueError(f'"{cell}" is too large')
    return value, note


def refuse_codes(values: Sequence[float], real_values: Collection[float], where: str) -> None:
    """Stop at a usual code for "missing" that lies far from every ordinary value."""
    ordinary = [value for value in values if value not in _CODES]
    if not ordinary:
        return
    low, high = min(ordinary), max(ordinary)
    for code in sorted(_CODES.intersection(values).difference(real_values)):
        if code < 0 <= low or not low - (high - low) <= code <= high + (high - low):
            raise NeuroFedError(
                f"{where} has {code:g} among values from {low:g} to {high:g}, which looks like a code for missing. "
                f"Start again with --missing-values={code:g} if it is one, or --real-values={code:g} if not."
            )
