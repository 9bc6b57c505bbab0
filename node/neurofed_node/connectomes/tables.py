"""Tables of regional signals or of edges, as the field's pipelines write them."""

import csv
import re
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from neurofed_common.errors import NeuroFedError
from neurofed_common.files import replacing
from neurofed_common.regions import MAX_REGIONS, numbered
from neurofed_common.text import read_text
from neurofed_node.anatomy.volume import UnusableScanError
from neurofed_node.prediction_table import as_text

Matrix = NDArray[np.floating[Any]]  # float32, which is twice as fast and precise enough

_MAX_BYTES = 256 * 2**20
_ROW_NAMES = ("", "node", "region", "unnamed: 0", "time", "tr", "frame", "volume")  # above a column that is no region
_GAP = re.compile(r"(?i)|n/?a|#n/a")


class Table(NamedTuple):
    values: Matrix  # NaN where a cell is empty
    labels: tuple[str, ...] | None  # of the columns

    @property
    def regions(self) -> tuple[str, ...]:
        return self.labels or numbered(self.values.shape[1])


def _is_number(cell: str) -> bool:
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return bool(_GAP.fullmatch(cell))
    return True


def _is_header(rows: list[list[str]], square: bool) -> bool:
    """A header of whole numbers looks like data. It differs from it by its count, or by the decimals below it."""
    first = rows[0]
    if first[0].startswith("#") or not all(map(_is_number, first)):
        return True
    if not first[0] and all(cell.isdigit() for cell in first[1:]):  # above a column of row numbers
        return True
    if square:
        return len(rows) == len(first) + 1
    if not all(cell.isdigit() for cell in first) or len(set(first)) < len(first):
        return False
    return sorted(first, key=int) == first or not all(cell.lstrip("-").isdigit() for cell in rows[1])


@lru_cache(maxsize=16)
def _labels(header: tuple[str, ...]) -> tuple[str, ...]:
    """Numbers after one prefix are those numbers, and numbers that start at 0 are counted from 1."""
    labels = tuple(cell.lstrip("#").strip() for cell in header)
    parts = [match for label in labels if (match := re.fullmatch(r"(\D*)(\d{1,9})(?:\.0*)?", label))]
    if len(parts) == len(labels) and len({match[1] for match in parts}) == 1:
        numbers = [int(match[2]) for match in parts]
        labels = tuple(str(number + (0 in numbers)) for number in numbers)
    if len(set(labels)) < len(labels):
        raise UnusableScanError("its header names a region twice")
    return labels


def _rows(path: Path) -> list[list[str]]:
    if not path.exists():
        raise UnusableScanError(
            f"{path.name} is missing, or a link to nothing. In a DataLad dataset, run `datalad get`"
        )
    try:
        lines = [line for line in read_text(path, _MAX_BYTES).splitlines() if line.strip("\t;, ")]
    except NeuroFedError as error:
        raise UnusableScanError(str(error).rstrip(".")) from None
    lines = [re.sub(r"^#\s+", "#", line) for line in lines]
    delimiter = next((mark for mark in "\t;," if lines and mark in lines[-1]), " ")
    rows = list(
        csv.reader(map(str.strip, lines) if delimiter == " " else lines, delimiter=delimiter, skipinitialspace=True)
    )
    while rows and sum(map(bool, rows[0])) < len(rows[-1]) / 2 and not all(map(_is_number, rows[0])):
        del rows[0]  # a title or a comment
    if len(rows) < 2:
        raise UnusableScanError(f"{path.name} holds no table")
    while not any(row[-1:] != [""] for row in rows):  # a delimiter at the end of every line
        rows = [row[:-1] for row in rows]
    return rows


def _values(rows: list[list[str]], path: Path) -> Matrix:
    try:
        return np.fromiter(map(float, chain.from_iterable(rows)), np.float32).reshape(len(rows), -1)
    except ValueError:
        if odd := next((cell for row in rows for cell in row if not _is_number(cell.strip())), None):
            raise UnusableScanError(f'{path.name} has "{odd[:30]}", which is not a number') from None
        return np.array(
            [["nan" if _GAP.fullmatch(c.strip()) else c.replace(",", ".") for c in row] for row in rows], np.float32
        )


def read_table(path: Path, square: bool = False) -> Table:
    """Time × regions, or if `square` regions × regions. A first column of row names is dropped."""
    rows = _rows(path)
    if short := next((index for index, row in enumerate(rows) if len(row) != len(rows[1 if index else 0])), None):
        raise UnusableScanError(
            f"{path.name} is truncated or ragged: row {short + 1} has {len(rows[short])} cells, not {len(rows[1])}"
        )
    rows[0] = [cell.strip() for cell in rows[0]]
    header, body = (rows[0], rows[1:]) if _is_header(rows, square) or len(rows[0]) < len(rows[1]) else (None, rows)
    width = len(body[0])
    if header and (
        header[0].casefold() in _ROW_NAMES or len(header) == width - 1 or (square and width == len(body) + 1)
    ):
        names, body, width = [row[0].strip() for row in body], [row[1:] for row in body], width - 1
        header = header[-width:]
        if not square and not any(map(_is_number, names)):  # so the rows are the regions
            return Table(_values(body, path).T, _labels(tuple(names)))
        if square and names != header and sorted(names) == sorted(header):  # the rows alone were sorted
            body = [body[names.index(name)] for name in header]
    if header and len(header) != width:
        raise UnusableScanError(f"the header of {path.name} has {len(header)} cells, and its rows {width}")
    if square and len(body) != width:
        raise UnusableScanError(f"{path.name} has {len(body)} rows and {width} columns, which is not a square matrix")
    return Table(_values(body, path), _labels(tuple(header)) if header else None)


def require_size(regions: int, path: Path) -> None:
    if not 2 <= regions <= MAX_REGIONS:
        raise UnusableScanError(f"{path.name} has {regions:,} regions, and the limit is 2 to {MAX_REGIONS:,}")


def write_table(path: Path, table: Table) -> None:
    """With a header of region labels, and n/a for what is missing."""
    with replacing(path, sync=False) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter="\t", lineterminator="\n")
        writer.writerow(map(as_text, table.regions))
        writer.writerows(
            ["n/a" if value != value else f"{value:.7g}" for value in row] for row in table.values.tolist()
        )
