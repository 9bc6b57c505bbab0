"""Each scan's value of one label, from whichever of the site's tables has it."""

import difflib
import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from neurofed_common.errors import NeuroFedError, SiteError
from neurofed_common.v1.task_pb2 import FAILURE_LABELS_UNREADABLE
from neurofed_node.datasets import numbers
from neurofed_node.datasets.bids import Scan, read_sidecar
from neurofed_node.datasets.tables import Table, cell, heading
from neurofed_node.settings import LabelSource

log = logging.getLogger(__name__)

_PER_YEAR = {"y|yrs?|years?": 1.0, "mos?|mths?|months?": 12.0, "w|wks?|weeks?": 365.25 / 7, "d|days?": 365.25}
_AGES = (-1, 125)  # years, from before birth


@dataclass
class Labels:
    values: dict[Scan, float] = field(default_factory=dict)
    skipped: dict[Scan, str] = field(default_factory=dict)
    notes: dict[Scan, str] = field(default_factory=dict)


class _Source(NamedTuple):
    table: Table
    rank: int  # higher is more specific
    person: str | None  # the owner of a sessions table


class _Entry(NamedTuple):
    session: str | None
    rank: int
    value: float | None
    remark: str | None  # why there is no value, or how it was interpreted


class _Names:
    """Matches the IDs in a table to folders, after a spreadsheet has dropped `sub-` or the zeros."""

    def __init__(self, prefix: str, names: Collection[str]) -> None:
        self._prefix, self._names = prefix, names
        self._by_core = defaultdict(list)
        for name in sorted(names):
            self._by_core[self._core(name)].append(name)

    def _core(self, name: str) -> str:
        return re.sub(r"^0+(?=\d+$)", "", name.casefold().removeprefix(self._prefix).removesuffix(".0"))

    def match(self, typed: str, table: Table, spelt_out: Collection[str] = ()) -> str | None:
        """`spelt_out` holds the table's IDs: a folder that has a row of its own takes no near match."""
        if typed in self._names:
            return typed
        found = [name for name in self._by_core.get(self._core(typed), []) if name not in spelt_out]
        if self._prefix + typed in found and (len(found) == 1 or typed.startswith("0")):
            return self._prefix + typed
        if len(found) > 1:
            raise NeuroFedError(f'"{typed}" in {table.path} could mean {" or ".join(found)}. Write the ID in full.')
        return found[0] if found else None


def _sources(root: Path, people: Collection[str]) -> Iterator[_Source]:
    if (root / "participants.tsv").exists():
        yield _Source(Table.read(root / "participants.tsv", "participant_id"), 0, None)
    others = [(path, 1, None) for path in sorted(root.glob("phenotype/[!.]*.tsv"))]
    for path, rank, person in [*others, *((root / name / f"{name}_sessions.tsv", 2, name) for name in sorted(people))]:
        try:
            if path.exists():
                yield _Source(Table.read(path, "session_id" if person else "participant_id"), rank, person)
        except NeuroFedError as error:
            if person:  # the person's own ages may be in it, so a baseline age must not stand in
                yield _Source(Table(path, [], []), rank, person)
            log.warning("%s", error)


def _is_age(label: LabelSource) -> bool:
    """A person's age now, and not a gestational age or an age gap."""
    return any(re.fullmatch(r"age(_at_(scan|mri|visit))?", heading(name)) for name in (label.name, label.column))


def _units_per_year(root: Path, source: _Source, column: str) -> float:
    for sidecar in (source.table.path.with_suffix(".json"), *([root / "sessions.json"] if source.person else [])):
        for name, entry in read_sidecar(sidecar).items():
            if heading(name) == heading(column) and isinstance(entry, dict) and entry.get("Units"):
                units = set(re.findall("[a-z]+", str(entry["Units"]).casefold()))
                found = [
                    per_year
                    for pattern, per_year in _PER_YEAR.items()
                    if any(re.fullmatch(pattern, unit) for unit in units)
                ]
                if len(found) != 1:
                    raise NeuroFedError(
                        f'{sidecar} gives "{column}" in {entry["Units"]!r}. Write years, months, weeks or days.'
                    )
                return found[0]
    return 1.0


def _no_such_column(root: Path, label: LabelSource, sources: Sequence[_Source]) -> NeuroFedError:
    if not sources:
        return NeuroFedError(
            f'{root} has no participants.tsv. Add one with the columns participant_id and "{label.column}".'
        )
    columns = list(dict.fromkeys(name for source in sources for name in source.table.columns if name))
    columns = [name for name in columns if heading(name) not in ("participant_id", "session_id")]
    by_heading = {heading(name): name for name in columns}
    near = difflib.get_close_matches(heading(label.column), by_heading, n=1, cutoff=0.5)
    example = by_heading[near[0]] if near else "COLUMN"
    return NeuroFedError(
        f'{sources[0].table.path} has no column "{label.column}" (it has: {", ".join(columns[:30]) or "no others"}).\n'
        f"Name one of those, or map the label to it, as in --labels {label.name}={example}."
    )


def _entries(root: Path, label: LabelSource, scans: Sequence[Scan]) -> dict[str, list[_Entry]]:
    sessions = defaultdict(set)
    for scan in scans:
        sessions[scan.person].update([scan.session] if scan.session else [])
    people, sources = _Names("sub-", set(sessions)), list(_sources(root, sessions))
    entries, as_typed, is_age = defaultdict(list), [], _is_age(label)
    if all(source.table.find(label.column) is None for source in sources):
        raise _no_such_column(root, label, sources)
    for source in sources:
        table = source.table
        if source.person and not table.columns:
            entries[source.person].append(_Entry(None, source.rank, None, f"{table.path.name} cannot be read"))
        if (column := table.find(label.column)) is None:
            continue
        who, when = table.find("participant_id"), table.find("session_id")
        when = table.find("session") if when is None else when
        ids = {cell(row, who) for row in table.rows} if who is not None else set()
        numbers.require_clear_marks([cell(row, column) for row in table.rows], f'"{label.column}" in {table.path}')
        per_year = _units_per_year(root, source, label.column) if is_age else 1.0
        shortest = _shortest_safe_row(table, column)
        for row in table.rows:
            if not (person := source.person or people.match(cell(row, who or 0), table, ids)):
                continue
            session = None
            if when is not None and not numbers.is_missing(cell(row, when)) and sessions[person]:
                session = _Names("ses-", sessions[person]).match(row[when], table) or row[when]
            remark: str | None
            if any(row[len(table.columns) :]) or column < len(row) < shortest:
                value, remark = (
                    None,
                    f"its row in {table.path.name} has {len(row)} cells, and the header {len(table.columns)}",
                )
            else:
                value, remark = _read_cell(cell(row, column), table, label)
            if value is not None:
                as_typed.append(value)
                value /= per_year
                if is_age and not _AGES[0] <= value <= _AGES[1] and value not in label.real_values:
                    value, remark = None, f"{value:g} is not an age in years"
            entries[person].append(_Entry(session, source.rank, value, remark))
    numbers.refuse_codes(as_typed, label.real_values, f'The column "{label.column}" in {root}')
    return entries


def _shortest_safe_row(table: Table, column: int) -> int:
    """A short row may have lost empty cells at its end, or else one before the label, which shifts a later one in.

    That can pass unseen only if the later column holds numbers too.
    """
    width = max(index for index, name in enumerate(table.columns) if name) + 1
    for shift in range(1, width - column):
        if any(re.fullmatch(r"[+-]?[\d.,]*\d", cell(row, column + shift)) for row in table.rows):
            return width - shift + 1
    return 0


def _read_cell(text: str, table: Table, label: LabelSource) -> tuple[float | None, str | None]:
    if numbers.is_missing(text):
        return None, None
    try:
        value, note = numbers.parse_number(text)
    except ValueError as error:
        return None, f"{error} in {table.path.name}"
    if value in label.missing_values:
        return None, None
    return value, note and f'"{text}" is read as {note}, {value:g}'


def read_labels(root: Path, label: LabelSource, scans: Sequence[Scan]) -> Labels:
    """The most specific source wins: a row for the scan's session, then sessions over phenotype over participants."""
    try:
        entries = _entries(root, label, scans)
    except NeuroFedError as error:
        raise SiteError(FAILURE_LABELS_UNREADABLE, str(error)) from None
    labels = Labels()
    for scan in scans:
        own = entries.get(scan.person, [])
        rows = [row for row in own if row.session == scan.session] or [row for row in own if row.session is None]
        filled = [row for row in rows if row.value is not None or row.remark]
        best = [row for row in filled if row.rank == max(row.rank for row in filled)]
        values = sorted({row.value for row in best if row.value is not None})
        if len(values) > 1:
            labels.skipped[scan] = f"its rows disagree on {label.column}: {' and '.join(f'{v:g}' for v in values)}"
        elif not values:
            labels.skipped[scan] = next((row.remark for row in best if row.remark), f"it has no {label.column}")
        else:
            labels.values[scan] = values[0]
            if note := next((row.remark for row in best if row.value is not None), None):
                labels.notes[scan] = note
    return labels
