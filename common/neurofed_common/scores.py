"""Figures for the whole federation, from the moments that each site released."""

import math
from collections.abc import Collection

from neurofed_common.v1.run_pb2 import Round
from neurofed_common.v1.task_pb2 import Cohort, Count, LabelScale, Score


def _mean(pairs: list[tuple[int, float]]) -> float:
    # fsum gives the same bits in any order, and protobuf's maps have no fixed one.
    return math.fsum(count * value for count, value in pairs) / sum(count for count, _ in pairs)


def pooled_scale(cohorts: Collection[Cohort]) -> LabelScale:
    """The mean and standard deviation of the label over all sites' training scans."""
    mean = _mean([(site.train.scans, site.label.mean) for site in cohorts])
    variance = _mean([(site.train.scans, site.label.sd**2 + (site.label.mean - mean) ** 2) for site in cohorts])
    return LabelScale(mean=mean, sd=math.sqrt(variance))


def pooled(scores: Collection[Score]) -> Score | None:
    """The score that one site holding all these scans would have released."""
    if not scores:
        return None
    sites = [(score.count.scans, score) for score in scores]
    label = _mean([(n, s.label_mean) for n, s in sites])
    prediction = _mean([(n, s.prediction_mean) for n, s in sites])
    return Score(
        count=Count(people=sum(s.count.people for s in scores), scans=sum(s.count.scans for s in scores)),
        mae=_mean([(n, s.mae) for n, s in sites]),
        baseline_mae=_mean([(n, s.baseline_mae) for n, s in sites]),
        label_mean=label,
        prediction_mean=prediction,
        label_variance=_mean([(n, s.label_variance + (s.label_mean - label) ** 2) for n, s in sites]),
        prediction_variance=_mean(
            [(n, s.prediction_variance + (s.prediction_mean - prediction) ** 2) for n, s in sites]
        ),
        covariance=_mean(
            [(n, s.covariance + (s.label_mean - label) * (s.prediction_mean - prediction)) for n, s in sites]
        ),
    )


def pearson_r(score: Score) -> float | None:
    """None when the labels or the predictions do not vary."""
    spread = math.sqrt(score.label_variance * score.prediction_variance)
    return max(-1.0, min(1.0, score.covariance / spread)) if spread else None


def training_mae(finished: Round) -> float:
    return _mean([(site.scans, site.mae) for site in finished.training.values()])


def validation_mae(finished: Round) -> float | None:
    """None when no site has enough validation people."""
    scores = finished.validation.values()
    return _mean([(score.count.scans, score.mae) for score in scores]) if scores else None
