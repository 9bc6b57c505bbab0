"""Predictions as the columns of a table, for `predict` and for a site's own report."""

import csv
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from neurofed_common.files import replacing
from neurofed_common.plan_parts import Label
from neurofed_node.datasets.bids import Scan
from neurofed_node.outputs import Floats

Cell = float | str | None


def as_text(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{text}" if re.match(r"[=+@\t\r]|-[^\d.]", text) else text


def columns(labels: Sequence[Label], predicted: Sequence[Floats], prefix: str = "prediction") -> dict[str, list[Cell]]:
    """`prediction` alone for one label, and otherwise `prediction:LABEL`. Classes add their probabilities."""
    table: dict[str, list[Cell]] = {}
    for label, values in zip(labels, predicted, strict=True):
        which = f":{label.name}" * (len(labels) > 1)
        table[prefix + which] = [label.class_names[i] for i in values.argmax(1)] if label.classes else values.tolist()
        for index, name in enumerate(label.class_names):
            table[f"{prefix.replace('prediction', 'probability', 1)}{which}:{name}"] = np.exp(values[:, index]).tolist()
    return table


def write_table(path: Path, scans: Sequence[Scan], table: Mapping[str, Sequence[Cell]]) -> None:
    ids: dict[str, Sequence[Cell]] = {"participant_id": [scan.person for scan in scans]}
    if any(scan.session for scan in scans):
        ids["session_id"] = [scan.session for scan in scans]
    with replacing(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter="\t", lineterminator="\n")
        writer.writerow(map(as_text, [*ids, *table]))
        for row in zip(*ids.values(), *table.values(), strict=True):
            writer.writerow("n/a" if c is None else as_text(c) if isinstance(c, str) else f"{c:.6g}" for c in row)
