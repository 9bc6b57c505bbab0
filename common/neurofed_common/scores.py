"""Figures for the whole federation, from the moments that each site released."""

import math
from collections.abc import Collection, Iterable, Sequence
from statistics import NormalDist
from typing import NamedTuple

from neurofed_common.errors import NeuroFedError
from neurofed_common.plan import Plan
from neurofed_common.v1.run_pb2 import Round
from neurofed_common.v1.task_pb2 import Band, ClassScore, Cohort, Count, LabelScale, Score, Scores, Summary


class Estimate(NamedTuple):
    mean: float
    variance: float  # of that mean


def _mean(pairs: Iterable[tuple[int, float]]) -> float:
    # fsum gives the same bits in any order, and protobuf's maps have no fixed one.
    pairs = list(pairs)
    return math.fsum(count * value for count, value in pairs) / sum(count for count, _ in pairs)


def _variance_of_mean(pairs: Iterable[tuple[int, float]]) -> float:
    """Of `_mean`, given each site's own. The sites are taken as fixed, and their people as drawn."""
    pairs = list(pairs)
    return math.fsum(count**2 * variance for count, variance in pairs) / sum(count for count, _ in pairs) ** 2


def _total(counts: Collection[Count]) -> Count:
    return Count(people=sum(count.people for count in counts), scans=sum(count.scans for count in counts))


def pooled_summary(summaries: Iterable[Summary]) -> Summary:
    """Over the sites that released one. The classes are those of the sites that released them."""
    if not (sites := [site for site in summaries if site.count.scans]):
        return Summary()
    mean = _mean((site.count.scans, site.mean) for site in sites)
    return Summary(
        count=_total([site.count for site in sites]),
        mean=mean,
        sd=math.sqrt(_mean((site.count.scans, site.sd**2 + (site.mean - mean) ** 2) for site in sites)),
        class_scans=map(sum, zip(*(site.class_scans for site in sites if site.class_scans), strict=True)),
    )


def pooled_scales(plan: Plan, cohorts: Collection[Cohort]) -> list[LabelScale]:
    """Each label over the training sites."""
    scales = []
    for index, label in enumerate(plan.labels):
        summary = pooled_summary(cohort.labels[index] for cohort in cohorts)
        counts = pooled_summary(cohort.columns[index] for cohort in cohorts).class_scans or [1] * len(label.classes)
        if not summary.count.scans:
            raise NeuroFedError(f'No site has enough training people with "{label.name}". Take it out of `label`.')
        if label.classes:
            if all(cohort.columns[index].class_scans for cohort in cohorts) and 0 in counts:
                absent = label.class_names[list(counts).index(0)]
                raise NeuroFedError(f'Nobody at any site is in the class "{absent}". Take it out of `classes`.')
            scales.append(LabelScale(class_shares=[(count + 1) / (sum(counts) + len(counts)) for count in counts]))
        elif not summary.sd:
            raise NeuroFedError(f'Every training scan has the same "{label.name}". Choose a label that varies.')
        else:
            offset, factor = (summary.mean, summary.sd) if plan.training.standardise_labels else (0, 1)
            scales.append(LabelScale(mean=summary.mean, sd=summary.sd, offset=offset, factor=factor))
    return scales


def centred(scales: Sequence[LabelScale], own: Sequence[Summary]) -> list[LabelScale]:
    """With each number's outputs taken from one site's mean, where that covers enough people."""
    return [
        LabelScale(mean=scale.mean, sd=scale.sd, offset=summary.mean, factor=scale.factor)
        if scale.factor and summary.count.scans
        else scale
        for scale, summary in zip(scales, own, strict=True)
    ]


def _wins(members: Iterable[Band], others: Collection[Band]) -> float:
    """How many pairs of scans the member wins, if each band is bell-shaped."""
    return math.fsum(
        one.scans * other.scans * NormalDist(other.mean, math.hypot(one.sd, other.sd) or 1e-9).cdf(one.mean)
        for one in members
        for other in others
    )


def _pooled_class(sites: Sequence[ClassScore]) -> ClassScore:
    """Pairs within a site are counted exactly, and pairs across two sites from the bands."""
    members, others = [band for s in sites for band in s.members], [band for s in sites for band in s.others]
    scans, rest = sum(site.scans for site in sites), sum(band.scans for band in others)
    exact = math.fsum(
        s.auc * s.scans * sum(band.scans for band in s.others) - _wins(s.members, s.others) for s in sites
    )
    return ClassScore(
        scans=scans,
        recall=_mean((site.scans, site.recall) for site in sites) if scans else 0,
        auc=(_wins(members, others) + exact) / (scans * rest) if scans and rest else 0,
        members=members,
        others=others,
    )


def pooled(scores: Iterable[Score]) -> Score | None:
    """The score that one site holding all these scans would have released."""
    if not (sites := [(score.count.scans, score) for score in scores if score.count.scans]):
        return None
    label = _mean((n, s.label_mean) for n, s in sites)
    prediction = _mean((n, s.prediction_mean) for n, s in sites)
    return Score(
        count=_total([s.count for _, s in sites]),
        error=_mean((n, s.error) for n, s in sites),
        baseline_error=_mean((n, s.baseline_error) for n, s in sites),
        label_mean=label,
        prediction_mean=prediction,
        label_variance=_mean((n, s.label_variance + (s.label_mean - label) ** 2) for n, s in sites),
        prediction_variance=_mean((n, s.prediction_variance + (s.prediction_mean - prediction) ** 2) for n, s in sites),
        covariance=_mean(
            (n, s.covariance + (s.label_mean - label) * (s.prediction_mean - prediction)) for n, s in sites
        ),
        error_variance=_variance_of_mean((n, s.error_variance) for n, s in sites),
        difference_variance=_variance_of_mean((n, s.difference_variance) for n, s in sites),
        classes=map(_pooled_class, zip(*(s.classes for _, s in sites if s.classes), strict=True)),
    )


def overall_error(sites: Collection[Scores], scales: Sequence[LabelScale], baseline: bool = False) -> Estimate | None:
    """The one figure that training follows: a lone label's error, or else the mean over standardised labels."""
    parts = []
    for index, scale in enumerate(scales):
        if score := pooled(site.labels[index] for site in sites):
            unit = scale.sd if scale.sd and len(scales) > 1 else 1
            parts.append(((score.baseline_error if baseline else score.error) / unit, score.error_variance / unit**2))
    if not parts:
        return None
    return Estimate(_mean((1, error) for error, _ in parts), _variance_of_mean((1, spread) for _, spread in parts))


def training_error(finished: Round, site: str | None = None) -> Estimate | None:
    sites = [part for name, part in finished.training.items() if site in (None, name) and part.HasField("error")]
    if not sites:
        return None
    return Estimate(
        _mean((s.scans, s.error) for s in sites), _variance_of_mean((s.scans, s.error_variance) for s in sites)
    )


def validation_error(finished: Round, scales: Sequence[LabelScale], site: str | None = None) -> Estimate | None:
    """None when no site has enough validation people."""
    names = [site] if site else finished.judges or finished.validation
    return overall_error([finished.validation[name] for name in names if name in finished.validation], scales)


def value(estimate: Estimate | None) -> float | None:
    return estimate.mean if estimate else None
