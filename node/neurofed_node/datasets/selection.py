"""Who is in a plan's cohort: the people who have a scan, meet its conditions, and have a label."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from neurofed_common.errors import NeuroFedError, SiteError
from neurofed_common.plan import Plan
from neurofed_common.plan_parts import MAX_CLASSES, Condition, Label, Range
from neurofed_node.datasets import numbers
from neurofed_node.datasets.bids import Scan
from neurofed_node.datasets.codings import Classes, classes_among
from neurofed_node.datasets.findings import Findings
from neurofed_node.datasets.labels import LabelTables
from neurofed_node.settings import LabelSource, SiteSettings

Values = list[float | None]  # one for each column. A class is its index


class Selected(NamedTuple):
    eligible: Findings[Any]  # those who meet the conditions
    labelled: Findings[Values]  # and have at least one label


def read_column(tables: LabelTables, site: SiteSettings, column: Label, scans: Collection[Scan]) -> Findings[float]:
    source = site.label(column.name)
    return tables.read(source, scans, Classes(source, column.classes) if column.classes else None)


def _meeting(
    tables: LabelTables, site: SiteSettings, name: str, condition: Condition, scans: Collection[Scan]
) -> Findings[float]:
    source = site.label(name)
    if not isinstance(condition, Range):
        values = [[text.strip() for text in value.split("|")] for value in condition]
        return tables.read(source, scans, Classes(source, values, exhaustive=False))
    found = tables.read(source, scans)
    low, high = (
        -math.inf if condition.min is None else condition.min,
        math.inf if condition.max is None else condition.max,
    )
    for scan in [scan for scan, value in found.values.items() if not low <= value <= high]:
        found.skipped[scan] = f"its {name}, {found.values.pop(scan):g}, is outside the plan's range"
    return found


def select(
    tables: LabelTables,
    site: SiteSettings,
    labels: Sequence[Label],
    where: Mapping[str, Condition],
    found: Findings[Any],
) -> Selected:
    for name, condition in where.items():
        found = _meeting(tables, site, name, condition, found.values).after(found)
    columns, labelled = [read_column(tables, site, label, found.values) for label in labels], Findings[Values]()
    for scan in found.values:
        if any(scan in column.values for column in columns):
            labelled.values[scan] = [column.values.get(scan) for column in columns]
            for column in columns:
                gap = column.skipped.get(scan, "it has no")
                labelled.note(scan, column.notes.get(scan) if gap.startswith("it has no") else gap)
        else:
            labelled.skipped[scan] = "; ".join(column.skipped[scan] for column in columns[:3])
    return Selected(found, labelled.after(found))


def demographics(tables: LabelTables, site: SiteSettings, plan: Plan, scans: Collection[Scan]) -> dict[Scan, Values]:
    """Age and sex, for the cohort table where the site offers them. Only ComBat and a comparison need them."""
    columns: list[Mapping[Scan, float]] = []
    for column in plan.demographics:
        try:
            columns.append(read_column(tables, site, column, scans).values)
        except SiteError:
            if column.name in plan.columns:
                raise
            columns.append({})
    return {scan: [column.get(scan) for column in columns] for scan in scans}


def spelt_classes(tables: LabelTables, sources: Sequence[LabelSource]) -> dict[str, list[str]]:
    """With no plan to name the classes, a column of words has those that it spells."""
    classes = {}
    for source in sources:
        if (cells := tables.cells(source)) and not numbers.are_mostly_numbers(cells):
            if len(names := classes_among(cell.replace("|", " ")[:100] for cell in cells)[:MAX_CLASSES]) < 2:
                raise NeuroFedError(
                    f'Everyone has the same "{source.column}", {cells[0]}. Choose a column that varies.'
                )
            classes[source.name] = sorted(names)
    return classes
