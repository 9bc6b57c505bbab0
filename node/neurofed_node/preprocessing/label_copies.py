"""A dataset's label tables, copied into its derivative as valid BIDS."""

import csv
import io
import json
import logging
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from blake3 import blake3

from neurofed_common.errors import NeuroFedError
from neurofed_common.files import replacing
from neurofed_node.datasets import numbers
from neurofed_node.datasets.bids import read_sidecar
from neurofed_node.datasets.labels import LabelTables, Source
from neurofed_node.datasets.tables import cell, heading

log = logging.getLogger(__name__)

_IDS = ("participant_id", "session_id")
_WRITTEN = ".labels.json"  # the digest of each copy, which tells them from the user's own files and edits


def _tidy(tables: LabelTables, source: Source, people: Collection[str]) -> bytes:
    """These people's rows, with tabs, IDs in full and n/a. Values and ragged rows stay as typed."""
    header = [heading(name) if heading(name) in _IDS else name for name in source.table.columns]
    rows = [(scan, row) for scan, row in tables.rows(source) if scan and scan.person in people]
    while header and not header[-1] and not any(cell(row, len(header) - 1) for _, row in rows):
        header.pop()
    # Among words, `none` or `NA` may be a class.
    numeric = [numbers.are_mostly_numbers([cell(row, index) for _, row in rows]) for index in range(len(header))]
    lines = [header]
    for scan, row in rows:
        ids = dict(zip(_IDS, scan, strict=True))
        gaps = [
            not text or (is_number and numbers.is_missing(text)) for text, is_number in zip(row, numeric, strict=False)
        ]
        cells = [ids.get(name) or ("n/a" if gap else text) for name, text, gap in zip(header, row, gaps, strict=False)]
        lines.append(cells + row[len(header) :] * any(row[len(header) :]))
    csv.writer(text := io.StringIO(), delimiter="\t", lineterminator="\n").writerows(lines)
    return text.getvalue().encode()


def _sidecar(path: Path) -> bytes:
    try:
        return json.dumps(read_sidecar(path), indent=2, ensure_ascii=False).encode()
    except NeuroFedError:  # as it is, so that the node refuses it too, and does not guess the units
        return path.read_bytes()


def _copies(tables: LabelTables, people: Collection[str]) -> Iterator[tuple[Path, bytes]]:
    sources = [source for source in tables.sources if not source.person or source.person in people]
    yield from ((source.table.path, _tidy(tables, source, people)) for source in sources)
    sidecars = [tables.root / "sessions.json", *(source.table.path.with_suffix(".json") for source in sources)]
    yield from ((path, _sidecar(path)) for path in sidecars if path.exists())


def copy_labels(tables: LabelTables, people: Collection[str], root: Path) -> None:
    """Each copy is as private as its source. One that the user has edited is left alone."""
    written = read_sidecar(root / _WRITTEN)
    copies = {str(path.relative_to(tables.root)): content for path, content in _copies(tables, set(people))}
    for name in copies.keys() | written.keys():
        if (copy := root / name).exists() and blake3(copy.read_bytes()).hexdigest() != written.get(name):
            log.warning("%s has your own changes, so it was not copied afresh. Delete it to get the source's.", copy)
        elif name in copies:
            copy.parent.mkdir(exist_ok=True)
            with replacing(copy) as draft:
                draft.touch(0o600)
                draft.write_bytes(copies[name])
                shutil.copymode(tables.root / name, draft)
            written[name] = blake3(copies[name]).hexdigest()
        else:
            copy.unlink(missing_ok=True)
            del written[name]
    (root / _WRITTEN).write_text(json.dumps(written))
