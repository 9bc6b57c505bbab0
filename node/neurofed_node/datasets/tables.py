"""A site's tables, as spreadsheets save them."""

import csv
import io
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from neurofed_common.errors import NeuroFedError
from neurofed_common.text import read_text

MAX_TABLE_BYTES = 256 * 2**20
_MAX_TITLE_LINES = 50


def heading(name: str) -> str:
    """What two spellings of a column's name have in common."""
    return re.sub(r"[\s_]+", "_", name.strip().casefold())


def cell(row: list[str], column: int) -> str:
    return row[column] if column < len(row) else ""


@dataclass(frozen=True)
class Table:
    path: Path
    columns: list[str]
    rows: list[list[str]]  # as they are in the file, so some may be short or long

    @classmethod
    def read(cls, path: Path, key: str) -> Self:
        """The header is the first line with the column `key`, and it shows what separates the cells."""
        lines = io.StringIO(read_text(path, MAX_TABLE_BYTES), newline=None).readlines()
        try:
            for start, line in enumerate(lines[:_MAX_TITLE_LINES]):
                for delimiter in "\t;,|":
                    if key in map(heading, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])):
                        # Strict, because a stray quote would otherwise swallow the rows below it.
                        reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
                        columns, *rows = ([text.strip() for text in row] for row in reader)
                        return cls(path, columns, [row for row in rows if any(row)])
        except csv.Error as error:
            raise NeuroFedError(f"{path} is not a valid table ({error}). Look for a stray quotation mark.") from None
        raise NeuroFedError(f'{path} has no column "{key}". Add it to the header.')

    def find(self, name: str) -> int | None:
        """Where a column is. An exact match wins over one in another case."""
        exact = [index for index, column in enumerate(self.columns) if column == name]
        found = exact or [index for index, column in enumerate(self.columns) if heading(column) == heading(name)]
        if len(found) > 1:
            raise NeuroFedError(f'{self.path} has {len(found)} columns called "{name}". Rename all but one.')
        return found[0] if found else None
