"""The coordinator's Prometheus metrics, read from its state at each scrape.

Labels stay bounded: `site` ranges over the members, and `run` names one run, the present or the last.
"""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from neurofed_common import scores
from neurofed_common.v1.control_pb2 import SITE_STATE_ONLINE
from neurofed_common.v1.run_pb2 import RUN_STATUS_RUNNING, Run
from neurofed_coordinator.run_queue import RunQueue
from neurofed_coordinator.sites import Sites


class FederationMetrics(Collector):
    def __init__(self, queue: RunQueue, sites: Sites) -> None:
        self._queue = queue
        self._sites = sites

    def collect(self) -> Iterator[Metric]:
        yield from self._site_metrics()
        queued = sum(run.status != RUN_STATUS_RUNNING for run in self._queue.store.unfinished())
        yield GaugeMetricFamily("neurofed_runs_queued", "Runs that wait for their turn.", value=queued)
        if self._queue.latest_id:
            yield from self._run_metrics(self._queue.store.find(self._queue.latest_id))

    def _site_metrics(self) -> Iterator[Metric]:
        online = GaugeMetricFamily("neurofed_site_online", "1 while the site's node is connected.", labels=["site"])
        moved = CounterMetricFamily("neurofed_transfer_bytes", "Payload bytes moved.", labels=["site", "direction"])
        refused = CounterMetricFamily("neurofed_refused_updates", "Updates that failed a check.", labels=["site"])
        connections = CounterMetricFamily("neurofed_site_connections", "Times the node connected.", labels=["site"])
        for site in self._sites.describe():
            tally = self._sites.tallies[site.name]
            online.add_metric([site.name], site.state == SITE_STATE_ONLINE)
            moved.add_metric([site.name, "up"], tally.bytes_up)
            moved.add_metric([site.name, "down"], tally.bytes_down)
            refused.add_metric([site.name], tally.refused_updates)
            connections.add_metric([site.name], tally.connections)
        yield from (online, moved, refused, connections)

    def _run_metrics(self, run: Run) -> Iterator[Metric]:
        figures: list[tuple[str, str, float | None]] = [
            ("active", "1 while the run is training.", run.status == RUN_STATUS_RUNNING),
            ("rounds_finished", "Rounds finished.", run.finished_rounds),
            ("rounds_planned", "The plan's rounds.", run.planned_rounds),
            ("eta_seconds", "Time left at the recent pace.", self._queue.eta_seconds(run)),
        ]
        for last in self._queue.store.rounds(run.id, after=run.finished_rounds - 1):
            figures += [
                ("round_duration_seconds", "How long the last round took.", last.seconds),
                ("learning_rate", "The last round's learning rate.", last.learning_rate),
                ("training_mae", "The last round's training error.", scores.training_mae(last)),
                ("validation_mae", "The last round's validation error.", scores.validation_mae(last)),
            ]
        for name, meaning, value in figures:
            if value is not None:
                gauge = GaugeMetricFamily(f"neurofed_run_{name}", meaning, labels=["run"])
                gauge.add_metric([run.id], value)
                yield gauge
