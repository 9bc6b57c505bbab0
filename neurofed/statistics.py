"""Intervals and tests, from released moments. People are the observations, however many scans each has."""

import math
from typing import NamedTuple

from scipy.special import stdtr, stdtrit

from neurofed_common.v1.task_pb2 import Score

_LEVEL = 0.975  # for 95% intervals


def interval(mean: float, variance: float, people: int) -> tuple[float, float]:
    reach = float(stdtrit(max(1, people - 1), _LEVEL)) * math.sqrt(variance)
    return mean - reach, mean + reach


def p_of_mean(mean: float, variance: float, people: int) -> float | None:
    """Student's two-sided test against zero."""
    return 2 * float(stdtr(max(1, people - 1), -abs(mean) / math.sqrt(variance))) if variance else None


def correlation(covariance: float, one_variance: float, other_variance: float) -> float | None:
    """None when either does not vary."""
    spread = math.sqrt(max(0, one_variance * other_variance))
    return max(-1.0, min(1.0, covariance / spread)) if spread else None


def pearson_r(score: Score) -> float | None:
    return correlation(score.covariance, score.label_variance, score.prediction_variance)


def p_of_r(r: float | None, people: int) -> float | None:
    if r is None or people < 3:
        return None
    return 2 * float(stdtr(people - 2, -abs(r) * math.sqrt((people - 2) / max(1 - r**2, 1e-12))))


class Gap(NamedTuple):
    """The prediction less the label, as moments."""

    mean: float
    variance: float
    covariance: float  # with the label


def gap(score: Score, corrected_by: Score | None = None) -> Gap:
    """`corrected_by` holds other people, whose line of gap against label is taken out."""
    slope = intercept = 0.0
    if corrected_by:
        other = gap(corrected_by)
        slope = other.covariance / corrected_by.label_variance
        intercept = other.mean - slope * corrected_by.label_mean
    weight = 1 + slope  # of the label, in what is subtracted from the prediction
    return Gap(
        score.prediction_mean - weight * score.label_mean - intercept,
        max(0, score.prediction_variance - 2 * weight * score.covariance + weight**2 * score.label_variance),
        score.covariance - weight * score.label_variance,
    )
