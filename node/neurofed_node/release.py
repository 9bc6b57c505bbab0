"""Every figure that leaves a site is made here: over enough people, and rounded."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from neurofed_common.errors import SiteError
from neurofed_common.plan import Plan
from neurofed_common.plan_parts import Label
from neurofed_common.v1 import task_pb2
from neurofed_common.v1.task_pb2 import (
    Band,
    ClassScore,
    Count,
    Exclusions,
    LabelScale,
    Score,
    Scores,
    Summary,
    Training,
)
from neurofed_node import outputs
from neurofed_node.datasets.cohort import Cohort, Example, column_of, people_in, people_of
from neurofed_node.outputs import Floats

People = NDArray[np.int64]  # a number for each scan's person

_DIGITS = 3
_MAX_BANDS = 40


def rounded(value: float, unit: float) -> float:
    """To a thousandth of the power of ten below `unit`: ages with a deviation of 16 years go to 0.01."""
    return round(float(value), _DIGITS - math.floor(math.log10(unit or 1)))


def _significant(value: float) -> float:
    return rounded(value, abs(value))


def _count(people: People, min_subjects: int) -> Count | None:
    different = len(np.unique(people))
    return Count(people=different, scans=len(people)) if different >= min_subjects else None


def _has_small_class(classes: Floats, people: People, min_subjects: int) -> bool:
    return any(not _count(people[classes == present], min_subjects) for present in np.unique(classes))


def _summary(parts: Sequence[Sequence[Example]], index: int, column: Label, min_subjects: int) -> Summary:
    """Over the parts that have enough people with this column: a smaller one would show by subtraction."""
    parts = [[e for e in part if (e.labels + e.demographics)[index] is not None] for part in parts]
    examples = [example for part in parts if people_in(part) >= min_subjects for example in part]
    values, people = column_of(examples, index), people_of(examples)
    if not (count := _count(people, min_subjects)):
        return Summary()
    if column.classes:
        counts = np.bincount(values.astype(int), minlength=len(column.classes)).tolist()
        return Summary(count=count, class_scans=() if _has_small_class(values, people, min_subjects) else counts)
    spread = float(values.std()) if np.ptp(values) else 0.0
    return Summary(count=count, mean=rounded(values.mean(), spread), sd=rounded(spread, spread))


def describe(cohort: Cohort, plan: Plan, min_subjects: int) -> task_pb2.Cohort:
    parts = [cohort.part("train"), cohort.part("validation"), cohort.part("test")]
    train, validation, test = (_count(people_of(part), min_subjects) for part in parts)
    training = [_summary(parts[:1], *label, min_subjects) for label in enumerate(plan.labels)]
    for summary in training:
        summary.ClearField("class_scans")  # with those of all parts and of the test, they would give the validation's
    return task_pb2.Cohort(
        train=train,
        validation=validation,
        test=test,
        labels=training,
        columns=[_summary(parts, *column, min_subjects) for column in enumerate(plan.labels + plan.demographics)],
        exclusions=Exclusions(**{stage: lost for stage, lost in cohort.lost.items() if not 0 < lost < min_subjects}),
        synthetic=cohort.synthetic,
        preprocessing=cohort.prepared.wire,
    )


def _mean_and_its_variance(values: Floats, unit: float) -> tuple[float, float]:
    if not np.isfinite(values).all():
        raise SiteError(task_pb2.FAILURE_NON_FINITE, "The model's errors are not finite.")
    return rounded(values.mean(), unit), _significant(values.var(ddof=1) / len(values)) if len(values) > 1 else 0


def training(scans: int, losses: Floats, plan: Plan, scales: Sequence[LabelScale]) -> Training:
    """`losses` are those of each batch or resample, in the units of the network's outputs."""
    if plan.privacy.epsilon:
        return Training(scans=scans)
    factor, unit = (scales[0].factor, scales[0].sd) if plan.measures_mae else (1, 0.1)
    error, variance = _mean_and_its_variance(losses * factor, unit)
    return Training(scans=scans, error=error, error_variance=variance)


def resampled(examples: Sequence[Example], errors: Floats, scales: Sequence[LabelScale], min_subjects: int) -> Scores:
    """From (resamples, labels) mean errors, each on a quarter of `examples`."""
    scores, people = [], people_of(examples)
    for index, scale in enumerate(scales):
        count = _count(people[np.isfinite(column_of(examples, index))], min_subjects)
        if count and len(known := errors[np.isfinite(errors[:, index]), index]):
            error, variance = _mean_and_its_variance(known, scale.sd or 0.1)
            scores.append(Score(count=count, error=error, error_variance=variance))
        else:
            scores.append(Score())
    return Scores(labels=scores)


def _variance_by_person(values: Floats, people: People) -> float:
    """Of the mean over scans, when one person's scans are not independent."""
    totals = np.bincount(np.unique(people, return_inverse=True)[1], values - values.mean())
    return _significant(len(totals) / (len(totals) - 1) * np.square(totals).sum() / len(values) ** 2)


def _bands(values: Floats, people: People, min_subjects: int) -> list[Band]:
    """Runs of neighbouring values, each from enough people."""
    groups: list[list[int]] = [[]]
    for index in np.argsort(values):
        if len(groups[-1]) >= len(values) / _MAX_BANDS and _count(people[groups[-1]], min_subjects):
            groups.append([])
        groups[-1].append(index)
    if len(groups) > 1 and not _count(people[groups[-1]], min_subjects):
        groups[-2:] = [groups[-2] + groups[-1]]
    unit = float(values.std()) if len(values) else 0
    return [
        Band(scans=len(g), mean=rounded(values[g].mean(), unit), sd=rounded(values[g].std(), unit)) for g in groups if g
    ]


def _class_score(index: int, values: Floats, predicted: Floats, people: People, min_subjects: int) -> ClassScore:
    member = values == index
    odds = predicted[:, index] - np.logaddexp.reduce(np.delete(predicted, index, 1), 1)
    own, others = odds[member], np.sort(odds[~member])
    wins = (np.searchsorted(others, own, "left") + np.searchsorted(others, own, "right")).sum() / 2
    return ClassScore(
        scans=len(own),
        recall=rounded(np.mean(predicted[member].argmax(1) == index), 0.1) if len(own) else 0,
        auc=rounded(wins / (len(own) * len(others) or 1), 0.1),
        members=_bands(own, people[member], min_subjects),
        others=_bands(odds[~member], people[~member], min_subjects),
    )


def _score(values: Floats, predicted: Floats, rival: Floats, people: People, scale: LabelScale, count: Count) -> Score:
    own, baseline, rivals = (
        outputs.errors(values, p, scale) for p in (predicted, outputs.uninformed(predicted, scale), rival)
    )
    # The rounding follows the site's own labels too, so that no choice of scale can turn it off.
    unit = max(scale.sd, float(values.std())) if predicted.ndim == 1 else 0.1
    score = Score(
        count=count,
        error=rounded(own.mean(), unit),
        baseline_error=rounded(baseline.mean(), unit),
        error_variance=_variance_by_person(own, people),
        difference_variance=_variance_by_person(own - rivals, people),
    )
    if predicted.ndim == 1:
        (label_variance, covariance), (_, prediction_variance) = np.cov(values, predicted, bias=True)
        score.label_mean, score.prediction_mean = rounded(values.mean(), unit), rounded(predicted.mean(), unit)
        # Four significant digits: r is their ratio, and must hold when the predictions barely vary.
        score.label_variance, score.prediction_variance = (
            _significant(label_variance),
            _significant(prediction_variance),
        )
        score.covariance = rounded(covariance, math.sqrt(label_variance * prediction_variance))
    return score


def scores(
    examples: Sequence[Example],
    predicted: Sequence[Floats],
    scales: Sequence[LabelScale],
    min_subjects: int,
    *,
    rivals: Sequence[Floats] | None = None,
    final: bool = False,
) -> Scores | None:
    """None if no label has enough people. `rivals` are the federated model's predictions, for a comparison."""
    if not all(np.isfinite(values).all() for values in predicted):
        raise SiteError(task_pb2.FAILURE_NON_FINITE, "The model's predictions are not finite.")
    released, everyone = [], people_of(examples)
    for index, scale in enumerate(scales):
        known = np.isfinite(values := column_of(examples, index))
        values, own, people = values[known], predicted[index][known], everyone[known]
        if not (count := _count(people, min_subjects)):
            released.append(Score())
            continue
        rival = rivals[index][known] if rivals else outputs.uninformed(own, scale)
        released.append(_score(values, own, rival, people, scale, count))
        if final and own.ndim > 1 and not _has_small_class(values, people, min_subjects):
            released[-1].classes.extend(_class_score(c, values, own, people, min_subjects) for c in range(own.shape[1]))
    return Scores(labels=released) if any(score.count.scans for score in released) else None
