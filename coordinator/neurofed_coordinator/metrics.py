"""The coordinator's Prometheus metrics, read from its state at each scrape.

Labels stay bounded: `site` ranges over the members, and `run` names one run, the present or the last.
"""

from collections.abc import Iterator

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from neurofed_common import scores
from neurofed_common.heartbeats import heartbeat_metrics
from neurofed_common.identity import Identity
from neurofed_common.monitoring import family
from neurofed_common.plan import parse_plan
from neurofed_common.runs import enum_word, rounds_done
from neurofed_common.v1.control_pb2 import SiteState
from neurofed_common.v1.run_pb2 import RUN_STATUS_QUEUED, Round, Run
from neurofed_coordinator.members import Members
from neurofed_coordinator.own_certificates import OwnCertificates
from neurofed_coordinator.run_queue import RunQueue
from neurofed_coordinator.sites import Sites

_STATES = {number: enum_word(SiteState, number) for number in SiteState.values() if number}


class FederationMetrics(Collector):
    def __init__(self, queue: RunQueue, sites: Sites, members: Members, own: OwnCertificates) -> None:
        self._queue = queue
        self._sites = sites
        self._members = members
        self._own = own

    def collect(self) -> Iterator[Metric]:
        store = self._queue.store
        queued = sum(run.status == RUN_STATUS_QUEUED for run in store.unfinished())
        yield family("neurofed_runs_queued", "Runs that wait for their turn.", [({}, queued)])
        own = {("authority", "authority"): self._own.authority, ("coordinator", "coordinator"): self._own.server}
        certificates = own | {Identity.of(held): held for held in self._members.enrolled()}
        yield family(
            "neurofed_certificate_expiry_timestamp_seconds",
            "When each certificate ends.",
            (
                ({"holder": name, "role": str(role)}, held.not_valid_after_utc.timestamp())
                for (name, role), held in certificates.items()
            ),
        )
        yield from self._site_metrics()
        if self._queue.latest_id:
            run = store.find(self._queue.latest_id)
            yield from self._run_metrics(run)
            fit = run.fits[0]  # the federated model, and none of its comparisons
            if fit.finished_rounds:
                last, best = (
                    store.rounds(run.id, after=n - 1, limit=1)[0] for n in (fit.finished_rounds, fit.best_round)
                )
                yield from _round_metrics(run, last, best)

    def _site_metrics(self) -> Iterator[Metric]:
        sites = self._sites.describe()
        tallies = [({"site": site.name}, self._sites.tallies[site.name]) for site in sites]
        yield family(
            "neurofed_site_state",
            "1 for the state that the site is in.",
            (
                ({"site": site.name, "state": word}, site.state == state)
                for site in sites
                for state, word in _STATES.items()
            ),
        )
        yield family(
            "neurofed_site_transfer_bytes_total",
            "Bytes of weights from (up) and to (down) the site.",
            (
                (site | {"direction": way}, moved)
                for site, t in tallies
                for way, moved in (("up", t.bytes_up), ("down", t.bytes_down))
            ),
        )
        yield family(
            "neurofed_site_refused_updates_total",
            "Updates that failed a check.",
            ((s, t.refused_updates) for s, t in tallies),
        )
        yield family(
            "neurofed_site_connections_total", "Times the node connected.", ((s, t.connections) for s, t in tallies)
        )
        yield from heartbeat_metrics(
            "neurofed_site", {site.name: site.heartbeat for site in sites if site.heartbeat.activity}
        )

    def _run_metrics(self, run: Run) -> Iterator[Metric]:
        federation, waiting = self._queue.federation, {site.name for site in self._queue.waiting_for(run)}
        for name, meaning, value in (
            ("active", "1 while the run is training.", federation is not None),
            ("rounds_finished", "Rounds finished.", rounds_done(run)),
            ("rounds_planned", "The most rounds that the plan allows.", sum(fit.planned_rounds for fit in run.fits)),
            ("eta_seconds", "Time left at the recent pace.", self._queue.eta_seconds(run)),
            (
                "advanced_timestamp_seconds",
                "When it last started or finished a round.",
                federation.advanced_at if federation else None,
            ),
        ):
            yield family(f"neurofed_run_{name}", meaning, [({"run": run.id}, value)])
        samples = (({"run": run.id, "site": site}, site in waiting) for site in run.sites)
        yield family("neurofed_run_site_awaited", "1 while the run waits for the site's answer.", samples)


def _round_metrics(run: Run, last: Round, best: Round) -> Iterator[Metric]:
    baseline = scores.overall_error(last.validation.values(), run.scales, baseline=True)
    for name, meaning, value in (
        ("round_duration_seconds", "How long the last round took.", last.seconds),
        ("learning_rate", "The last round's learning rate.", last.learning_rate),
        ("training_mae", "The last round's training error.", scores.value(scores.training_error(last))),
        (
            "validation_mae",
            "The last round's validation error.",
            scores.value(scores.validation_error(last, run.scales)),
        ),
        (
            "best_validation_mae",
            "The lowest validation error so far.",
            scores.value(scores.validation_error(best, run.scales)),
        ),
        ("baseline_mae", "The validation error of guessing the mean.", scores.value(baseline)),
    ):
        yield family(f"neurofed_run_{name}", meaning, [({"run": run.id}, value)])
    recipe, seconds = parse_plan(run.plan).training, last.training_seconds
    speeds = {
        site: recipe.scans_a_round(run.cohorts[site].train.scans) / seconds[site] for site in seconds if seconds[site]
    }
    for name, meaning, by_site in (
        (
            "training_mae",
            "The site's last training error.",
            {site: scores.value(scores.training_error(last, site)) for site in last.training},
        ),
        (
            "validation_mae",
            "The site's last validation error.",
            {site: scores.value(scores.validation_error(last, run.scales, site)) for site in last.validation},
        ),
        ("training_seconds", "How long the site trained in the last round.", dict(seconds)),
        ("scans_per_second", "The site's training speed in the last round.", speeds),
    ):
        yield family(
            f"neurofed_run_site_{name}", meaning, (({"run": run.id, "site": s}, v) for s, v in by_site.items())
        )
