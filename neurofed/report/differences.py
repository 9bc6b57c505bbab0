"""How the sites differ: in a label, in the model's error, and in what they gain by joining."""

import math
from typing import NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.figure import Figure

from neurofed.record import Record
from neurofed.results import Difference, Figures, RunResult
from neurofed_common import scores
from neurofed_common.plan_parts import Label
from neurofed_common.v1.task_pb2 import Summary
from neurofed_node.report.look import COLOURS, GREY, WIDTH, styled, svg


class SiteRow(NamedTuple):
    site: str
    summary: Summary
    shift: float | None  # from all the other sites: in deviations, or for classes the total variation distance
    tested: Figures | None
    alone: Figures | None  # of the site's own model, on the same people

    @property
    def gain(self) -> Difference | None:
        return self.alone.difference if self.alone else None

    @property
    def verdict(self) -> str | None:
        if not self.gain:
            return None
        return "gains" if self.gain.interval[0] > 0 else "loses" if self.gain.interval[1] < 0 else "unclear"


def _shares(summary: Summary) -> np.ndarray:
    return np.asarray(np.divide(summary.class_scans, sum(summary.class_scans)))


def _shift(label: Label, own: Summary, others: Summary) -> float | None:
    if label.classes:
        return (
            float(np.abs(_shares(own) - _shares(others)).sum() / 2) if own.class_scans and others.class_scans else None
        )
    spread = math.sqrt((own.sd**2 + others.sd**2) / 2)
    return (own.mean - others.mean) / spread if own.count.scans and others.count.scans and spread else None


class Differences(NamedTuple):
    label: Label
    rows: list[SiteRow]

    @classmethod
    def of(cls, record: Record, result: RunResult) -> list["Differences"]:
        """For each label. Nothing if there is one site, or if masks hide the sites' own figures."""
        if len(result.sites) < 2 or record.plan.privacy.secure_aggregation:
            return []
        found = []
        for index, label in enumerate(record.plan.labels):
            summaries, rows = {site: record.run.cohorts[site].columns[index] for site in result.sites}, []
            for site, own in summaries.items():
                others = scores.pooled_summary(summary for name, summary in summaries.items() if name != site)
                single = result.comparisons.get(f"{site} alone")
                alone = single.sites[site].labels[label.name] if single else None
                rows.append(
                    SiteRow(site, own, _shift(label, own, others), result.sites[site].labels[label.name], alone)
                )
            found.append(cls(label, rows))
        return found

    @property
    def between(self) -> float | None:
        """The share of a number's variance that lies between the sites' means."""
        known = [row.summary for row in self.rows if row.summary.count.scans]
        everyone = scores.pooled_summary(known)
        if len(known) < 2 or not everyone.sd:
            return None
        return sum(s.count.scans * (s.mean - everyone.mean) ** 2 for s in known) / everyone.count.scans / everyone.sd**2

    @property
    def worst(self) -> SiteRow | None:
        tested = [row for row in self.rows if row.tested]
        return max(tested, key=lambda row: row.tested.error if row.tested else 0) if len(tested) > 1 else None

    def table(self) -> list[dict[str, object]]:
        worst = self.worst.tested.error if self.worst and self.worst.tested else None
        return [
            {
                "label": self.label.name,
                "site": row.site,
                "shift": row.shift,
                "error": row.tested and row.tested.error,
                "share_of_worst": row.tested.error / worst if row.tested and worst else None,
                "error_alone": row.alone and row.alone.error,
                "gain": row.gain and row.gain.mean,
                "gain_low": row.gain and row.gain.interval[0],
                "gain_high": row.gain and row.gain.interval[1],
            }
            for row in self.rows
        ]

    @styled
    def figure(self, synthetic: bool) -> str:
        figure, label = Figure(figsize=(WIDTH, 1.3 + 0.34 * len(self.rows))), self.label
        left, right = figure.subplots(1, 2, sharey=True)
        for place, (_, summary, _, tested, alone) in enumerate(self.rows):
            if summary.class_scans:
                shares = _shares(summary)
                colours = [COLOURS[index % len(COLOURS)] for index in range(len(shares))]
                left.barh(place, shares, 0.6, shares.cumsum() - shares, color=colours, label=label.class_names)
            elif summary.count.scans and not label.classes:
                left.errorbar(summary.mean, place, xerr=summary.sd, fmt="s", color=COLOURS[2], lw=1.4, ms=5)
            if tested and alone:
                right.plot((tested.error, alone.error), (place, place), color=GREY, lw=1)
                right.plot(alone.error, place, "o", mec=COLOURS[1], mfc="white", mew=1.5, ms=6, label="The site alone")
            if tested:
                right.plot(tested.error, place, "o", color=COLOURS[0], ms=6, label="Federated")
        if self.worst and self.worst.tested:
            right.axvline(self.worst.tested.error, color=GREY, ls="--", lw=1, zorder=0, label="The worst site")
        left.set_yticks(range(len(self.rows)), [row.site for row in self.rows])
        what = f"Share in each class of {label.name}" if label.classes else f"{label.name}, mean ± deviation"
        left.set(xlabel=what + " (synthetic data)" * synthetic, ylim=(len(self.rows) - 0.5, -0.5))
        right.set_xlabel("Cross-entropy in the test" if label.classes else "Mean absolute error in the test")
        right.set_xlim(0, 1.05 * right.get_xlim()[1])
        keys: dict[str, Artist] = {}
        for axes in (left, right):
            axes.grid(axis="x")
            keys |= {name: handle for handle, name in zip(*axes.get_legend_handles_labels(), strict=True)}
        if keys:
            figure.legend(keys.values(), keys, loc="outside lower center", ncols=6)
        return svg(figure)
