"""The compose file's own services, with every dashboard query put to its Prometheus in mid-run."""

import json
import re
import time
import urllib.parse

import pytest

from containers import CHART, ROOT, VERSION, ask, attempt, get, inspect, logs, run
from support.federation import wait_for

FILE = ROOT / "docker" / "compose.yaml"
ENVIRONMENT = {"NEUROFED_VERSION": VERSION, "PROMETHEUS_IMAGE": "localhost/test-prometheus"}
DASHBOARDS = [json.loads(path.read_text()) for path in sorted(CHART.glob("dashboards/*.json"))]
PANELS = {f"{dashboard['uid']}: {panel['title']}": panel for dashboard in DASHBOARDS for panel in dashboard["panels"]}


def container(service):
    return f"neurofed-demo_{service}_1"


def api(path, **parameters):
    page = get(f"http://127.0.0.1:9090/api/v1/{path}?{urllib.parse.urlencode(parameters)}")
    return page and json.loads(page)["data"]


def query(expression):
    return (api("query", query=expression) or {}).get("result")


@pytest.fixture(scope="module")
def run_id():
    """No Grafana server is packaged for Debian or conda-forge, so that one service is left out."""
    services = "coordinator", "sites", "start", "north", "south", "west", "prometheus"
    run("podman-compose", "--file", FILE, "up", "--detach", *services, env=ENVIRONMENT)
    try:
        wait_for(lambda: time.sleep(2) or query("neurofed_run_rounds_finished >= 8"), seconds=400)
    except AssertionError:
        pytest.fail("\n".join(logs(container(service)) for service in services))
    (training,) = ask(container("coordinator"), "runs")
    assert training["status"] == "running"
    return training["id"]


def test_dockers_own_compose_accepts_the_file():
    services = json.loads(run("docker-compose", "--file", FILE, "config", "--format=json", env=ENVIRONMENT))["services"]
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}
    mounted = [volume["source"] for volume in services["grafana"]["volumes"]]
    assert all((ROOT / source).exists() for source in mounted)


def test_prometheus_scrapes_every_party_and_has_the_alerts(run_id):
    assert [target["health"] for target in api("targets")["activeTargets"]] == ["up"] * 4
    assert len(query("neurofed_node_connected == 1")) == 3
    (group,) = api("rules")["groups"]
    assert {(rule["health"], rule["state"]) for rule in group["rules"] if "Diverging" not in rule["name"]} == {
        ("ok", "inactive")
    }


@pytest.mark.parametrize(("service", "port"), [("coordinator", 9464), ("north", 9465)])
def test_promtool_passes_the_metrics(run_id, service, port):
    (network,) = inspect(container(service))["NetworkSettings"]["Networks"].values()
    page = get(f"http://{network['IPAddress']}:{port}/metrics")
    assert "phase_seconds_total{" in page
    run("promtool", "check", "metrics", input=page)


@pytest.mark.parametrize("title", PANELS)
def test_every_panel_has_data(run_id, title):
    for target in PANELS[title]["targets"]:
        expression = re.sub(r"\$__(rate_interval|range)", "1m", target["expr"])
        if "gpu" in expression:  # there is no GPU here, so these can only be shown to parse, and to name real metrics
            assert query(expression.replace("$site", ".*")) == []
            assert set(re.findall(r"neurofed_\w+", expression)) <= api("metadata").keys()
            continue
        for chosen_run, chosen_site in ((".*", ".*"), (run_id, "north")):
            found = query(expression.replace("$run", chosen_run).replace("$site", chosen_site))
            assert found, expression
            for series in found:
                assert series["value"][1] not in ("NaN", "+Inf")
                assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= series["metric"].keys()
                assert re.fullmatch(chosen_site, series["metric"].get("site", "north"))


def test_the_variables_list_the_run_and_its_sites(run_id):
    for dashboard in DASHBOARDS:
        queries = [variable["query"] for variable in dashboard["templating"]["list"] if variable["type"] == "query"]
        asked = [re.fullmatch(r"label_values\((\w+), (\w+)\)", text).groups() for text in queries]
        assert [api(f"label/{label}/values", **{"match[]": name}) for name, label in asked] == [
            [run_id],
            ["north", "south", "west"],
        ]


def test_starting_again_submits_no_second_run(run_id):
    assert attempt("podman", "start", "--attach", container("start")).returncode == 0
    assert len(ask(container("coordinator"), "runs")) == 1
