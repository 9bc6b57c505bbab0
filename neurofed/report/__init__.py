"""The run's report: one page that holds all its figures, and the same figures and tables as files."""

import math
from importlib.metadata import version

import yaml

from neurofed.record import Record
from neurofed.report import figures, tables
from neurofed.report.differences import Differences
from neurofed.report.edges import Edges
from neurofed.results import RunResult
from neurofed_common import extras
from neurofed_common.regions import MapNotes
from neurofed_node.report.look import render

_LIBRARIES = ("torch", "monai", "numpy", "scipy", "nibabel", "SimpleITK", "deepbet")


def render_report(record: Record, result: RunResult) -> dict[str, str | None]:
    """Each file's text by its name. None for a figure that this run does not have."""
    plan, people = record.plan, tables.people(record)
    edges, differences = Edges.of(record), Differences.of(record, result)
    drawings = {
        "edges": edges.figure(result.synthetic) if edges else None,
        "participant-flow": figures.participant_flow(people[-1], result),
        "learning-curves": figures.learning_curves(record, result),
        "test-results": figures.test_results(plan, result),
        "site-differences": differences[0].figure(result.synthetic) if differences else None,
        "bias": figures.bias(record, result),
        "comparisons": figures.comparisons(plan, result),
    }
    page = render(
        __package__,
        "report.html",
        synthetic=result.synthetic,
        plan=plan,
        plan_yaml=yaml.safe_dump(
            plan.model_dump(mode="json"), sort_keys=False, allow_unicode=True, default_flow_style=None
        ),
        result=result,
        run=record.run,
        people=people,
        differences=differences,
        maps=[MapNotes.of(file.notes, name) for name, file in zip(plan.maps, record.files, strict=False)],
        drawings=drawings,
        digest=record.model.tensors.digest,
        parameters=sum(math.prod(spec.shape) for spec in extras.without(record.model.tensors).layout.specs),
        seconds=sum(finished.seconds for finished in record.rounds),
        libraries={name: version(name) for name in _LIBRARIES},
    )
    return {
        **{f"figures/{name}.svg": drawing for name, drawing in drawings.items()},
        "tables/cohort.csv": tables.cohort(people),
        "tables/participant-flow.csv": tables.flow(people),
        "tables/test-results.csv": tables.tests(result),
        "tables/site-differences.csv": tables.as_csv([row for label in differences for row in label.table()]),
        "tables/edges.csv": tables.as_csv(edges.strongest(1000)) if edges else None,
        "report.html": page,
    }
