"""`report.html`: one file that needs no network and runs no script."""

from collections.abc import Sequence

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined

from neurofed import wording
from neurofed.report import figures
from neurofed.results import RunResult
from neurofed_common.plan import Plan
from neurofed_common.v1.run_pb2 import Round


def render_report(plan: Plan, result: RunResult, rounds: Sequence[Round], digest: str) -> str:
    pages = Environment(loader=PackageLoader("neurofed.report", "."), autoescape=True, undefined=StrictUndefined)
    pages.filters |= {"figure": wording.figure, "duration": wording.duration}
    return pages.get_template("report.html").render(
        plan=plan,
        plan_yaml=yaml.safe_dump(
            plan.model_dump(mode="json"), sort_keys=False, allow_unicode=True, default_flow_style=None
        ),
        result=result,
        digest=digest,
        seconds=sum(finished.seconds for finished in rounds),
        synthetic_notice=wording.SYNTHETIC_NOTICE,
        learning_curves=figures.learning_curves(plan.label, result, rounds),
        test_errors=figures.test_errors(plan.label, result) if result.test else None,
    )
