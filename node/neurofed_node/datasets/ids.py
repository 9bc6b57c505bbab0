"""Matching the IDs in a table to folders, after a spreadsheet has dropped `sub-` or the zeros."""

import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from neurofed_common.errors import NeuroFedError


class Ids:
    def __init__(self, prefix: str, names: Collection[str]) -> None:
        self._prefix, self._names = prefix, set(names)
        self._by_core = defaultdict(list)
        for name in sorted(names):
            self._by_core[self._core(name)].append(name)

    def _core(self, name: str) -> str:
        return re.sub(r"^0+(?=\d+$)", "", name.casefold().removeprefix(self._prefix).removesuffix(".0"))

    def match(self, typed: str, where: Path | str, spelt_out: Collection[str] = ()) -> str | None:
        """`spelt_out` holds the table's IDs: a folder that has a row of its own takes no near match."""
        if typed in self._names:
            return typed
        found = [name for name in self._by_core.get(self._core(typed), []) if name not in spelt_out]
        if self._prefix + typed in found and (len(found) == 1 or typed.startswith("0")):
            return self._prefix + typed
        if len(found) > 1:
            raise NeuroFedError(f'"{typed}" in {where} could mean {" or ".join(found)}. Write the ID in full.')
        return found[0] if found else None
