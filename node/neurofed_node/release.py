"""Every figure that leaves a site is made here: over enough people, and rounded."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from neurofed_common.errors import SiteError
from neurofed_common.v1 import task_pb2
from neurofed_common.v1.task_pb2 import Count, LabelScale, Score, Training
from neurofed_node.datasets.cohort import Cohort, Example

_DIGITS = 3


def rounded(value: float, unit: float) -> float:
    """To a thousandth of the power of ten below `unit`: ages with a deviation of 16 years go to 0.01."""
    return round(float(value), _DIGITS - math.floor(math.log10(unit or 1)))


def _count(examples: Sequence[Example], min_subjects: int) -> Count | None:
    people = len({example.person for example in examples})
    return Count(people=people, scans=len(examples)) if people >= min_subjects else None


def describe(cohort: Cohort, min_subjects: int) -> task_pb2.Cohort:
    labels = np.array([example.label for example in cohort.part("train")])
    spread = float(labels.std()) if np.ptp(labels) else 0.0
    return task_pb2.Cohort(
        train=_count(cohort.part("train"), min_subjects),
        validation=_count(cohort.part("validation"), min_subjects),
        test=_count(cohort.part("test"), min_subjects),
        label=LabelScale(mean=rounded(labels.mean(), spread), sd=rounded(spread, spread)),
        synthetic=cohort.synthetic,
    )


def training(examples: Sequence[Example], loss: float, scale: LabelScale) -> Training:
    return Training(scans=len(examples), mae=rounded(loss * scale.sd, scale.sd))


def score(
    examples: Sequence[Example], outputs: NDArray[np.float64], scale: LabelScale, min_subjects: int
) -> Score | None:
    """`outputs` are standardised predictions. None if they cover too few people."""
    if not (count := _count(examples, min_subjects)):
        return None
    if not np.isfinite(outputs).all():
        raise SiteError(task_pb2.FAILURE_NON_FINITE, "The model's predictions are not finite.")
    labels, predictions = np.array([example.label for example in examples]), outputs * scale.sd + scale.mean
    # The rounding follows the site's own labels too, so that no choice of scale can turn it off.
    unit = max(scale.sd, float(labels.std()))
    (label_variance, covariance), (_, prediction_variance) = np.cov(labels, predictions, bias=True)
    return Score(
        count=count,
        mae=rounded(np.abs(predictions - labels).mean(), unit),
        baseline_mae=rounded(np.abs(scale.mean - labels).mean(), unit),
        label_mean=rounded(labels.mean(), unit),
        prediction_mean=rounded(predictions.mean(), unit),
        # Four significant digits: r is their ratio, and must hold when the predictions barely vary.
        label_variance=rounded(label_variance, label_variance),
        prediction_variance=rounded(prediction_variance, prediction_variance),
        covariance=rounded(covariance, math.sqrt(label_variance * prediction_variance)),
    )
