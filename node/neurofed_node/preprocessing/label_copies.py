"""A dataset's label tables, copied into its derivative as valid BIDS."""

import csv
import json
from collections.abc import Collection
from pathlib import Path

from neurofed_common.errors import NeuroFedError
from neurofed_common.files import replacing
from neurofed_node.datasets import numbers
from neurofed_node.datasets.bids import Scan, read_sidecar
from neurofed_node.datasets.labels import LabelTables, Source
from neurofed_node.datasets.tables import heading

_TABLES = ("participants.*", "sessions.json", "phenotype/*", "sub-*/sub-*_sessions.*")


def _tidy(tables: LabelTables, source: Source) -> list[list[str]]:
    """Tabs, IDs in full and n/a. Values stay as typed, and so does a row of the wrong length."""
    header = [
        heading(name) if heading(name) in ("participant_id", "session_id") else name for name in source.table.columns
    ]
    width = max((index + 1 for index, name in enumerate(header) if name), default=0)
    if any(any(row[width : len(header)]) for row in source.table.rows):
        width = len(header)
    lines = [header[:width]]
    for scan, row in tables.rows(source):
        ids = dict(zip(("participant_id", "session_id"), scan or (), strict=False))
        cells = row if any(row[width:]) else row[:width]
        names = [*header, *[""] * len(cells)]
        lines.append(
            [
                ids.get(name) or ("n/a" if numbers.is_missing(text) else text)
                for name, text in zip(names, cells, strict=False)
            ]
        )
    return lines


def _copy_sidecar(source: Path, copy: Path) -> set[Path]:
    if not source.exists():
        return set()
    try:
        content = json.dumps(read_sidecar(source), indent=2, ensure_ascii=False).encode()
    except NeuroFedError:  # as it is, so that the node refuses it too, and does not guess the units
        content = source.read_bytes()
    with replacing(copy) as draft:
        draft.write_bytes(content)
    return {copy}


def copy_labels(source_root: Path, scans: Collection[Scan], root: Path) -> None:
    tables = LabelTables(source_root, scans)
    written = _copy_sidecar(source_root / "sessions.json", root / "sessions.json")
    for source in tables.sources:
        copy = root / source.table.path.relative_to(source_root)
        copy.parent.mkdir(exist_ok=True)
        with replacing(copy) as draft, draft.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter="\t", lineterminator="\n").writerows(_tidy(tables, source))
        written |= {copy} | _copy_sidecar(source.table.path.with_suffix(".json"), copy.with_suffix(".json"))
    for stale in {path for pattern in _TABLES for path in root.glob(pattern)} - written:
        stale.unlink()
