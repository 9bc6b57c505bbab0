"""A column of cells as numbers, with no silent guesses."""

import math
import re
import unicodedata
from collections.abc import Collection, Sequence

from neurofed_common.errors import NeuroFedError

_MISSING = {"", "n/a", "na", "nan", "#n/a", "n.a.", "null", "none", "-", "."}
_REPEATS = {int(digit * length) for digit in "789" for length in range(2, 7)} | {997, 998, 9997, 9998}
_CODES = {-1, -7, -8, -9, *(-code for code in _REPEATS), *(_REPEATS - {77, 88})}
_LARGEST = 1e30

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?"
_GROUPED = r"[+-]?[1-9]\d{{0,2}}(?:[{0}]\d{{3}})+(?:[{1}]\d*)?"


def is_missing(cell: str) -> bool:
    return cell.casefold() in _MISSING


def are_mostly_numbers(cells: Collection[str]) -> bool:
    filled = [cell for cell in cells if not is_missing(cell)]
    return (
        sum(bool(re.fullmatch(r"(?i)[\d\s.,'+−–-]*\d(e[+-]?\d+)?[\s.,+]*", cell)) for cell in filled) > len(filled) / 2
    )


def _is_ambiguous(cell: str, mark: str) -> bool:
    return bool(re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}[{mark}]\d{{3}}", cell))


def require_clear_marks(cells: Collection[str], where: str) -> None:
    """`1,234` is a decimal among decimal commas, and `1.234` unless there are any. Otherwise it could be either."""
    marks = {
        mark
        for mark in ",."
        for cell in cells
        if re.fullmatch(rf"[+-]?[\d.,]*[{mark}]\d+", cell) and cell.count(mark) == 1 and not _is_ambiguous(cell, mark)
    }
    for cell in cells:
        if (_is_ambiguous(cell, ",") and marks != {","}) or (_is_ambiguous(cell, ".") and "," in marks):
            raise NeuroFedError(
                f'{where} has "{cell}", whose mark could be for decimals or thousands. '
                "Save all its numbers with a decimal point and no thousands separator."
            )


def parse_number(cell: str) -> tuple[float, str | None]:
    """A cell's value, with a note if it had to be interpreted. Raises ValueError if it has none."""
    text = unicodedata.normalize("NFKC", cell).casefold().replace("−", "-").replace("–", "-")
    text = re.sub(r"(?<=\d)[\s'\u2019](?=\d{3}\b)", "", text)
    for thousands, decimal in (",.", ".,"):
        if re.fullmatch(_GROUPED.format(thousands, decimal), text) and not _is_ambiguous(text, thousands):
            text = text.replace(thousands, "")
    text = text.replace(",", ".")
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
