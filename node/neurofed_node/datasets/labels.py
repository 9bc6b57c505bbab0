"""Each scan's value of a label, from whichever of the site's tables has it."""

import difflib
import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from neurofed_common.errors import NeuroFedError, SiteError
from neurofed_common.v1.task_pb2 import FAILURE_LABELS_UNREADABLE
from neurofed_node.datasets import numbers
from neurofed_node.datasets.bids import Scan, read_sidecar
from neurofed_node.datasets.codings import Coding, Numbers
from neurofed_node.datasets.findings import Findings
from neurofed_node.datasets.ids import Ids
from neurofed_node.datasets.tables import Table, cell, heading
from neurofed_node.settings import LabelSource

log = logging.getLogger(__name__)

_GAPS = ("", "n/a", "na", "nan")  # even among words, where `none` may be a class


class Source(NamedTuple):
    table: Table  # with no columns if it cannot be read
    rank: int  # higher is more specific
    person: str | None  # the owner of a sessions table


class _Row(NamedTuple):
    scan: Scan  # with no session if the row is about the person
    rank: int
    text: str
    fault: str | None  # why the cell cannot be trusted


def _sources(root: Path, people: Collection[str]) -> Iterator[Source]:
    if (root / "participants.tsv").exists():
        yield Source(Table.read(root / "participants.tsv", "participant_id"), 0, None)
    others = [(path, 1, None) for path in sorted(root.glob("phenotype/[!.]*.tsv"))]
    for path, rank, person in [*others, *((root / name / f"{name}_sessions.tsv", 2, name) for name in sorted(people))]:
        try:
            if path.exists():
                yield Source(Table.read(path, "session_id" if person else "participant_id"), rank, person)
        except NeuroFedError as error:
            if person:  # the person's own ages may be in it, so a baseline age must not stand in
                yield Source(Table(path, [], []), rank, person)
            log.warning("%s", error)


class LabelTables:
    """participants.tsv, phenotype/*.tsv and each person's sessions table, read once."""

    def __init__(self, root: Path, scans: Collection[Scan]) -> None:
        self.root = root
        self._sessions = defaultdict[str, set[str]](set)
        for scan in scans:
            self._sessions[scan.person].update(filter(None, [scan.session]))
        self._people = Ids("sub-", self._sessions)
        try:
            self.sources = list(_sources(root, self._sessions))
        except NeuroFedError as error:
            raise SiteError(FAILURE_LABELS_UNREADABLE, str(error)) from None

    def read(self, label: LabelSource, scans: Collection[Scan], coding: Coding | None = None) -> Findings[float]:
        """The most specific source wins: a row for the scan's session, then sessions, phenotype and participants."""
        coding, labels, entries = coding or Numbers(label), Findings[float](), defaultdict(list)
        people = {scan.person for scan in scans}
        try:
            for source, rows in self._rows_by_source(label):
                where = f'"{label.column}" in {source.table.path}'
                read = coding.reader([row.text for row in rows], lambda s=source: self._describe(s, label), where)  # type: ignore[misc]
                for row in (row for row in rows if row.scan.person in people):
                    value, remark = (None, row.fault) if row.fault else read(row.text)
                    entries[row.scan].append((row, value, remark))
            coding.require_sound(f'The column "{label.column}" in {self.root}')
        except NeuroFedError as error:
            raise SiteError(FAILURE_LABELS_UNREADABLE, str(error)) from None
        listed = {scan.person for scan in entries}
        for scan in scans:
            _settle(labels, scan, entries.get(scan) or entries.get(Scan(scan.person), []), label.column)
            if scan.person not in listed:
                labels.skipped[scan] = f"it has no {label.column}, since no row has its ID"
        return labels

    def cells(self, label: LabelSource) -> list[str]:
        """The column as it was typed, without its gaps."""
        return [row.text for _, rows in self._rows_by_source(label) for row in rows if row.text.casefold() not in _GAPS]

    def rows(self, source: Source) -> Iterator[tuple[Scan | None, list[str]]]:
        """Each row, with whom it is about, if that person has scans."""
        table = source.table
        who, when = table.find("participant_id"), table.find("session_id")
        when = table.find("session") if when is None else when
        ids = {cell(row, who) for row in table.rows} if who is not None else set()
        for row in table.rows:
            person, session = source.person or self._people.match(cell(row, who or 0), table.path, ids), None
            if person and self._sessions[person] and when is not None and not numbers.is_missing(cell(row, when)):
                session = Ids("ses-", self._sessions[person]).match(row[when], table.path) or row[when]
            yield (Scan(person, session) if person else None), row

    def _rows_by_source(self, label: LabelSource) -> Iterator[tuple[Source, list[_Row]]]:
        if all(source.table.find(label.column) is None for source in self.sources):
            raise self._no_such_column(label)
        for source in self.sources:
            table = source.table
            if source.person and not table.columns:
                yield source, [_Row(Scan(source.person), source.rank, "", f"{table.path.name} cannot be read")]
            elif (column := table.find(label.column)) is not None:
                shortest = _shortest_safe_row(table, column)
                yield (
                    source,
                    [
                        _Row(scan, source.rank, cell(row, column), _shift(table, row, column, shortest))
                        for scan, row in self.rows(source)
                        if scan
                    ],
                )

    def _describe(self, source: Source, label: LabelSource) -> Mapping[str, Any]:
        described: dict[str, Any] = {}
        for sidecar in (
            *([self.root / "sessions.json"] if source.person else []),
            source.table.path.with_suffix(".json"),
        ):
            for name, entry in read_sidecar(sidecar).items():
                if heading(name) == heading(label.column) and isinstance(entry, dict):
                    described |= entry
        return described

    def _no_such_column(self, label: LabelSource) -> NeuroFedError:
        if not self.sources:
            return NeuroFedError(
                f'{self.root} has no participants.tsv. Add one with the columns participant_id and "{label.column}".'
            )
        columns = list(dict.fromkeys(name for source in self.sources for name in source.table.columns if name))
        columns = [name for name in columns if heading(name) not in ("participant_id", "session_id")]
        by_heading = {heading(name): name for name in columns}
        near = difflib.get_close_matches(heading(label.column), by_heading, n=1, cutoff=0.5)
        example = by_heading[near[0]] if near else "COLUMN"
        return NeuroFedError(
            f'{self.sources[0].table.path} has no column "{label.column}" '
            f"(it has: {', '.join(columns[:30]) or 'no others'}).\n"
            f"Name one of those, or map the label to it, as in --labels {label.name}={example}."
        )


def _shortest_safe_row(table: Table, column: int) -> int:
    """A short row may have lost empty cells at its end, or else one before the label, which shifts a later one in.

    That can pass unseen only if the later column holds numbers too.
    """
    width = max(index for index, name in enumerate(table.columns) if name) + 1
    for shift in range(1, width - column):
        if any(re.fullmatch(r"[+-]?[\d.,]*\d", cell(row, column + shift)) for row in table.rows):
            return width - shift + 1
    return 0


def _shift(table: Table, row: list[str], column: int, shortest: int) -> str | None:
    if any(row[len(table.columns) :]) or column < len(row) < shortest:
        return f"its row in {table.path.name} has {len(row)} cells, and the header {len(table.columns)}"
    return None


def _settle(
    labels: Findings[float], scan: Scan, entries: Sequence[tuple[_Row, float | None, str | None]], column: str
) -> None:
    filled = [entry for entry in entries if entry[1] is not None or entry[2]]
    best = [entry for entry in filled if entry[0].rank == max(row.rank for row, _, _ in filled)]
    texts = {value: row.text for row, value, _ in best if value is not None}
    if len(texts) > 1:
        labels.skipped[scan] = f"its rows disagree on {column}: {' and '.join(texts[value] for value in sorted(texts))}"
    elif texts:
        (labels.values[scan],) = texts
        labels.note(scan, next(remark for _, value, remark in best if value is not None))
    else:
        labels.skipped[scan] = next((remark for _, _, remark in best if remark), f"it has no {column}")
