"""The alert rules under promtool, and the dashboards under Grafana's own types."""

import json
from pathlib import Path

import pytest
import yaml

from containers import CHART, NODE_MODULES, attempt, run

ALERT_TESTS = Path(__file__).with_name("alerts.test.yaml")
PANEL_TYPES = {"stat": "stat", "timeseries": "timeseries", "bargauge": "bargauge", "state-timeline": "statetimeline"}


def test_each_alert_fires_when_it_should_and_not_before():
    run("promtool", "test", "rules", ALERT_TESTS)

    (group,) = yaml.safe_load((CHART / "alerts.yaml").read_text())["groups"]
    cases = [case for test in yaml.safe_load(ALERT_TESTS.read_text())["tests"] for case in test["alert_rule_test"]]
    covered = {(case["alertname"], "exp_alerts" in case) for case in cases}
    assert covered == {(rule["alert"], fires) for rule in group["rules"] for fires in (True, False)}


def type_check(dashboard):
    """`Plain` turns Grafana's enums into the strings that JSON holds."""
    lines = [
        "import type { Dashboard } from '@grafana/schema';",
        "type Plain<T> = 0 extends 1 & T ? any : T extends string ? `${T}`",
        "  : T extends object ? { [K in keyof T]: Plain<T[K]> } : T;",
        f"const dashboard: Plain<Dashboard> = {json.dumps(dashboard, indent=1)};",
    ]
    for kind, module in PANEL_TYPES.items():
        (source,) = NODE_MODULES.glob(
            f"node_modules/@grafana/schema/dist/types/raw/composable/{module}/panelcfg/x/*.gen.d.ts"
        )
        lines.append(f"import type {{ Options as {module} }} from './{source.relative_to(NODE_MODULES)}';")
        options = [panel["options"] for panel in dashboard["panels"] if panel["type"] == kind]
        lines.append(f"const all_{module}: Partial<Plain<{module}>>[] = {json.dumps(options, indent=1)};")
    (NODE_MODULES / "check.ts").write_text("\n".join(lines))
    flags = "--noEmit", "--strict", "--skipLibCheck", "--module", "preserve", "--target", "es2022"
    return attempt("node_modules/.bin/tsc", *flags, "check.ts", cwd=NODE_MODULES)


@pytest.mark.parametrize("name", ["training", "health"])
def test_dashboards_type_check(name):
    dashboard = json.loads((CHART / "dashboards" / f"{name}.json").read_text())
    assert {panel["type"] for panel in dashboard["panels"]} <= PANEL_TYPES.keys()
    checked = type_check(dashboard)
    assert checked.returncode == 0, checked.stdout

    dashboard["panels"][0]["gridPos"]["w"] = "wide"
    dashboard["panels"][0]["options"]["colorMode"] = "rainbow"
    assert type_check(dashboard).stdout.count("error TS") == 2
