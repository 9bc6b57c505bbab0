"""The report's tables, and their CSV."""

import csv
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from neurofed.record import Record
from neurofed.results import Comparison, RunResult, Tested
from neurofed_common import scores
from neurofed_common.plan_parts import Label
from neurofed_common.v1.task_pb2 import Cohort, Exclusions, Summary
from neurofed_node.prediction_table import as_text

EVERYONE = "All sites"
PARTS = ("train", "validation", "test")
STAGES = tuple(Exclusions.DESCRIPTOR.fields_by_name)


class Tally(NamedTuple):
    """A count of people, to which sites that had too few to say would add."""

    known: int
    suppressed: int  # sites

    def __str__(self) -> str:
        return str(self.known) if not self.suppressed else f"at least {self.known}" if self.known else "few"


class People(NamedTuple):
    """One site, or all."""

    site: str
    parts: dict[str, Tally]
    excluded: dict[str, Tally]
    scans: int
    columns: list[tuple[Label, Summary]]


def _people(name: str, cohorts: Mapping[str, Cohort], record: Record) -> People:
    def part(which: str) -> Tally:
        counts = [
            getattr(c, which).people
            for site, c in cohorts.items()
            if which == "test" or site not in record.plan.test_sites
        ]
        return Tally(sum(counts), counts.count(0))

    def stage(which: Any) -> Tally:
        lost = [cohort.exclusions for cohort in cohorts.values()]
        return Tally(sum(getattr(site, which) for site in lost), sum(not site.HasField(which) for site in lost))

    summed = [record.run.summed] * record.run.HasField("summed")
    described = [*cohorts.values(), *(summed if name == EVERYONE else ())]
    return People(
        name,
        {which: part(which) for which in PARTS},
        {which: stage(which) for which in STAGES},
        sum(getattr(cohort, which).scans for cohort in cohorts.values() for which in PARTS),
        [
            (column, scores.pooled_summary(cohort.columns[index] for cohort in described))
            for index, column in enumerate(record.plan.labels + record.plan.demographics)
            if any(cohort.columns[index].count.scans for cohort in (*record.run.cohorts.values(), *summed))
        ],
    )


def people(record: Record) -> list[People]:
    """Each site, and then all."""
    cohorts = dict(sorted(record.run.cohorts.items()))
    return [
        *(_people(site, {site: cohort}, record) for site, cohort in cohorts.items()),
        _people(EVERYONE, cohorts, record),
    ]


def as_csv(rows: Sequence[Mapping[str, object]]) -> str | None:
    if not rows:
        return None
    text, columns = io.StringIO(), list(dict.fromkeys(name for row in rows for name in row))
    table = csv.writer(text)
    for row in ({name: name for name in columns}, *rows):
        cells = map(row.get, columns)
        table.writerow(as_text(c) if isinstance(c, str) else f"{c:.5g}" if isinstance(c, float) else c for c in cells)
    return text.getvalue()


def cohort(sites: Sequence[People]) -> str | None:
    """A suppressed cell is empty."""
    rows: list[dict[str, object]] = []
    for site in sites:
        for column, summary in site.columns:
            row: dict[str, object] = {"site": site.site, "column": column.name}
            if summary.count.scans:
                row |= {"people": summary.count.people, "scans": summary.count.scans}
                row |= {f"scans:{name}": n for name, n in zip(column.class_names, summary.class_scans, strict=False)}
                row |= {} if column.classes else {"mean": summary.mean, "sd": summary.sd}
            rows.append(row)
    return as_csv(rows)


def flow(sites: Sequence[People]) -> str | None:
    return as_csv([{"site": s.site, **{name: str(n) for name, n in (s.excluded | s.parts).items()}} for s in sites])


def _flat(content: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in content.items():
        if isinstance(value, tuple):
            yield from _flat(dict(zip(("low", "high"), value, strict=True)), prefix + name.removesuffix("interval"))
        elif isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{name}_")
        else:
            yield prefix + name, value


def tests(result: RunResult) -> str | None:
    """A row for each model, label and site."""
    rows = []
    models: dict[str, RunResult | Comparison] = {"federated": result, **result.comparisons}
    for name, model in models.items():
        places: dict[str, Tested] = {**model.sites, EVERYONE: model}
        for site, tested in places.items():
            for label, figures in tested.labels.items():
                if figures:
                    row = {"model": name, "label": label, "site": site}
                    rows.append(row | dict(_flat(figures.model_dump(exclude_none=True))))
    return as_csv(rows)


def history(record: Record) -> str:
    what, rows = "mae" if record.plan.measures_mae else "loss", []
    for finished in record.federated_rounds:
        row: dict[str, object] = {
            "round": finished.number,
            "seconds": finished.seconds,
            "learning_rate": finished.learning_rate,
        }
        for site in (None, *(() if record.plan.privacy.secure_aggregation else record.plan.training_sites)):
            where = f":{site}" if site else ""
            row[f"training_{what}{where}"] = scores.value(scores.training_error(finished, site))
            row[f"validation_{what}{where}"] = scores.value(scores.validation_error(finished, record.run.scales, site))
        rows.append(row | ({"left_out": "; ".join(sorted(finished.absent))} if record.plan.min_sites else {}))
    return as_csv(rows) or ""
