"""The two Grafana dashboards. `make generate` writes them into the chart."""

from itertools import count
from typing import Any

Json = dict[str, Any]

SOURCE = {"type": "prometheus", "uid": "${datasource}"}
RUN, SITE = 'run=~"$run"', 'site=~"$site"'
GREEN, ORANGE, RED, GREY = "green", "orange", "red", "#8e8e8e"


def of_run(name: str) -> str:
    # Grouped, so that a line goes on unbroken when the coordinator comes back as another pod.
    return f"max by (run) (neurofed_run_{name}{{{RUN}}})"


def of_run_sites(name: str) -> str:
    return f"max by (site) (neurofed_run_site_{name}{{{RUN}, {SITE}}})"


def of_sites(name: str, also: str = "") -> str:
    return f"max by (site) (neurofed_site_{name}{{{SITE}{also}}})"


def change(function: str, name: str, by: str = "site", also: str = "", window: str = "$__rate_interval") -> str:
    return f"sum by ({by}) ({function}(neurofed_site_{name}_total{{{SITE}{also}}}[{window}]))"


def steps(base: str, *limits: tuple[float, str]) -> Json:
    stages = [{"value": None, "color": base}, *({"value": value, "color": colour} for value, colour in limits)]
    return {"color": {"mode": "thresholds"}, "thresholds": {"mode": "absolute", "steps": stages}}


def words(*states: tuple[str, str]) -> Json:
    options = {
        str(index): {"text": text, "color": colour, "index": index} for index, (text, colour) in enumerate(states)
    }
    return {"mappings": [{"type": "value", "options": options}]}


def panel(kind: str, title: str, about: str, queries: dict[str, str], options: Json, field: Json) -> Json:
    now = kind in ("stat", "bargauge")
    targets = [
        {
            "refId": "ABCDEF"[index],
            "datasource": SOURCE,
            "expr": query,
            "legendFormat": legend,
            "instant": now,
            "range": not now,
        }
        for index, (legend, query) in enumerate(queries.items())
    ]
    config = {"defaults": field, "overrides": []}
    return {
        "type": kind,
        "title": title,
        "description": about,
        "datasource": SOURCE,
        "targets": targets,
        "options": options,
        "fieldConfig": config,
    }


LATEST = {"calcs": ["lastNotNull"], "fields": "", "values": False}
LEGEND = {"legend": {"showLegend": True, "displayMode": "list", "placement": "bottom", "calcs": []}}
TOOLTIP = {"tooltip": {"mode": "multi", "sort": "desc"}}


def stat(title: str, about: str, query: str, **field: Any) -> Json:
    options = {"reduceOptions": LATEST, "graphMode": "none", "colorMode": "value", "textMode": "value"}
    return panel("stat", title, about, {title: query}, options, steps("text") | field)


def lines(title: str, about: str, queries: dict[str, str], **field: Any) -> Json:
    style = {"color": {"mode": "palette-classic"}, "min": 0, "custom": {"lineWidth": 2, "showPoints": "never"}}
    return panel("timeseries", title, about, queries, LEGEND | TOOLTIP, style | field)


def bars(title: str, about: str, legend: str, query: str, **field: Any) -> Json:
    options = {"reduceOptions": LATEST, "orientation": "horizontal", "displayMode": "basic"}
    return panel("bargauge", title, about, {legend: query}, options, {"min": 0} | steps("blue") | field)


def timeline(title: str, about: str, query: str, *states: tuple[str, str]) -> Json:
    options = {"mergeValues": True, "showValue": "never", "rowHeight": 0.8} | LEGEND | TOOLTIP
    return panel(
        "state-timeline", title, about, {"{{site}}": query}, options, {"color": {"mode": "fixed"}} | words(*states)
    )


def variable(name: str, query: str) -> Json:
    choice = {"multi": True, "includeAll": True, "allValue": ".*", "current": {"text": "All", "value": "$__all"}}
    common = {"type": "query", "name": name, "label": name.title(), "datasource": SOURCE, "query": query, "refresh": 2}
    return common | {"sort": 1} | choice


def dashboard(uid: str, title: str, rows: list[tuple[int, list[Json]]]) -> Json:
    panels, top, ids = [], 0, count(1)
    for height, row in rows:
        width = 24 // len(row)
        for place, content in enumerate(row):
            panels.append(
                {"id": next(ids), "gridPos": {"x": place * width, "y": top, "w": width, "h": height}} | content
            )
        top += height
    variables = [
        {"type": "datasource", "name": "datasource", "label": "Data source", "query": "prometheus"},
        # The coordinator exposes one run at a time, so "All" follows whichever is training.
        variable("run", "label_values(neurofed_run_active, run)"),
        variable("site", "label_values(neurofed_site_state, site)"),
    ]
    link = {"type": "dashboards", "title": "NeuroFed", "tags": ["neurofed"], "includeVars": True, "keepTime": True}
    return {
        "uid": uid,
        "title": title,
        "tags": ["neurofed"],
        "schemaVersion": 41,
        "editable": True,
        "graphTooltip": 1,
        "refresh": "10s",
        "time": {"from": "now-30m", "to": "now"},
        "links": [link | {"icon": "dashboard", "tooltip": "", "asDropdown": False, "targetBlank": False}],
        "templating": {"list": variables},
        "panels": panels,
    }


def training() -> Json:
    done = f"{of_run('rounds_finished')} / {of_run('rounds_planned')}"
    gain = f"{of_run('best_validation_mae')} / {of_run('baseline_mae')}"
    curves = {
        "Training": of_run("training_mae"),
        "Validation": of_run("validation_mae"),
        "Guessing the mean": of_run("baseline_mae"),
    }
    headline = [
        stat("Run", "Whether it is still training.", of_run("active"), **words(("Ended", GREY), ("Training", GREEN))),
        stat("Rounds finished", "Each is durable.", of_run("rounds_finished")),
        stat("Progress", "Of the planned rounds.", done, unit="percentunit", decimals=0),
        stat(
            "Time left",
            "At the recent pace. Early stopping may end it sooner.",
            of_run("eta_seconds"),
            unit="dtdurations",
            noValue="–",
        ),
        stat("Best validation MAE", "In the label's units.", of_run("best_validation_mae"), decimals=2),
        stat(
            "Error against guessing",
            "Below 100%, the model has learnt something.",
            gain,
            unit="percentunit",
            decimals=0,
            **steps(GREEN, (0.8, ORANGE), (1, RED)),
        ),
    ]
    learning = [
        lines("Is it learning?", "Mean absolute error over all sites.", curves),
        lines(
            "Validation MAE by site", "The averaged model at each site.", {"{{site}}": of_run_sites("validation_mae")}
        ),
    ]
    pace = [
        bars(
            "Which site is slow?",
            "Training time in the last round.",
            "{{site}}",
            of_run_sites("training_seconds"),
            unit="s",
        ),
        timeline(
            "Who is the run waiting for?",
            "A round ends with its last site.",
            of_run_sites("awaited"),
            ("Done", GREEN),
            ("Awaited", ORANGE),
        ),
        lines("Scans per second", "While training.", {"{{site}}": of_run_sites("scans_per_second")}),
    ]
    detail = [
        lines("Training MAE by site", "Each site's own model.", {"{{site}}": of_run_sites("training_mae")}),
        lines(
            "Round duration",
            "With transfers, validation and the checkpoint.",
            {"Round": of_run("round_duration_seconds")},
            unit="s",
        ),
        lines("Learning rate", "As the schedule set it.", {"Rate": of_run("learning_rate")}, unit="sci"),
    ]
    return dashboard("neurofed-training", "NeuroFed: Training", [(4, headline), (9, learning), (8, pace), (8, detail)])


def health() -> Json:
    def in_state(state: str) -> str:
        return of_sites("state", f', state="{state}"')

    def phases(*names: str) -> dict[str, str]:
        return {"{{site}}": change("rate", "phase_seconds", also=f', phase=~"{"|".join(names)}"')}

    alarm, days = steps(GREEN, (1, RED)), {"unit": "d", "decimals": 0} | steps(RED, (7, ORANGE), (30, GREEN))
    expiry = "(neurofed_certificate_expiry_timestamp_seconds - time()) / 86400"
    refused = f"round(sum({change('increase', 'refused_updates', window='$__range')}))"
    headline = [
        stat("Sites online", "With a connected node.", f"sum({in_state('online')})"),
        stat("Sites offline", "Enrolled, but not connected.", f"sum({in_state('offline')})", **alarm),
        stat("Rounds finished", "Of the chosen run.", of_run("rounds_finished")),
        stat("Runs queued", "Waiting for their turn.", "max(neurofed_runs_queued)"),
        stat("Refused updates", "In the time shown.", refused, **alarm),
        stat("Next certificate expiry", "Of any party.", f"min({expiry})", **days),
    ]
    state = f"2 * {in_state('online')} + {in_state('offline')}"
    links = [
        timeline(
            "Sites", "As the coordinator sees them.", state, ("Invited", GREY), ("Offline", RED), ("Online", GREEN)
        ),
        lines(
            "Traffic",
            "Weights from (up) and to (down) each site.",
            {"{{site}} {{direction}}": change("rate", "transfer_bytes", "site, direction")},
            unit="Bps",
        ),
    ]
    time = [
        lines(
            "Time spent computing",
            "Preparing, training and scoring.",
            phases("preparing", "training", "scoring"),
            unit="percentunit",
        ),
        lines(
            "Time spent on transfers",
            "High for a site with a slow link.",
            phases("downloading", "uploading"),
            unit="percentunit",
        ),
        lines("Time spent idle", "Low for the site that the others wait for.", phases("idle"), unit="percentunit"),
    ]
    trouble = {
        "{{site}} retries": change("increase", "retries"),
        "{{site}} connections": change("increase", "connections"),
    }
    memory = f"{of_sites('gpu_memory_used_bytes')} / {of_sites('gpu_memory_bytes')}"
    gpus = [
        lines(
            "GPU use",
            "Empty for sites that train on a CPU.",
            {"{{site}}": of_sites("gpu_utilization_ratio")},
            unit="percentunit",
            max=1,
        ),
        lines("GPU memory", "Of the whole card.", {"{{site}}": memory}, unit="percentunit", max=1),
    ]
    own_memory = "max(process_resident_memory_bytes and on (job, instance) neurofed_runs_queued)"
    upkeep = [
        lines("Retries and reconnections", "Steady counts mean a bad link, or a worker that keeps dying.", trouble),
        bars(
            "Certificates",
            "Time left, for the ten that end first.",
            "{{holder}}",
            f"bottomk(10, min by (holder) ({expiry}))",
            **days,
        ),
        lines("Coordinator memory", "Resident.", {"Coordinator": own_memory}, unit="bytes"),
    ]
    return dashboard(
        "neurofed-health", "NeuroFed: Federation health", [(4, headline), (8, links), (7, time), (7, gpus), (8, upkeep)]
    )
