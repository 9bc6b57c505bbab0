"""A site's figures as numbers that can be added over sites, and back again, for secure aggregation."""

import math
from collections.abc import Iterator, Sequence

from neurofed_common.plan import Plan
from neurofed_common.plan_parts import Label
from neurofed_common.v1.task_pb2 import Band, ClassScore, Count, Result, Score, Summary, Task, Training


def _padded(items: Sequence[float], length: int) -> list[float]:
    return list(items) or [0] * length


def _of_summary(label: Label, summary: Summary) -> list[float]:
    n, mean = summary.count.scans, summary.mean
    classes = _padded(summary.class_scans, len(label.classes))
    return [summary.count.people, n, n * mean, n * (summary.sd**2 + mean**2), *classes]


def _of_score(label: Label, score: Score) -> list[float]:
    n, truth, guess = score.count.scans, score.label_mean, score.prediction_mean
    means = score.error, score.baseline_error, truth, guess
    moments = score.label_variance + truth**2, score.prediction_variance + guess**2, score.covariance + truth * guess
    classes: list[float] = []
    for one in score.classes:
        pairs = one.scans * (rest := sum(band.scans for band in one.others))
        classes += [one.scans, rest, one.scans * one.recall, pairs, pairs * one.auc]
    return [
        score.count.people,
        n,
        *(n * value for value in (*means, *moments)),
        n**2 * score.error_variance,
        n**2 * score.difference_variance,
        *_padded(classes, 5 * len(label.classes)),
    ]


def addends(plan: Plan, task: Task, result: Result) -> list[float]:
    """Their number depends on the plan and the task alone. What the site withholds adds nothing."""
    if task.HasField("prepare"):
        columns = plan.labels + plan.labels + plan.demographics
        summaries = [*result.cohort.labels, *result.cohort.columns] or [Summary()] * len(columns)
        return [number for pair in zip(columns, summaries, strict=True) for number in _of_summary(*pair)]
    if task.HasField("train"):
        part = result.training
        n = part.scans * part.HasField("error")
        return [n, n * part.error, n**2 * part.error_variance]
    scores = result.scores.labels or [Score()] * len(plan.labels)
    return [number for pair in zip(plan.labels, scores, strict=True) for number in _of_score(*pair)]


def without_addends(result: Result) -> Result:
    """What a site says in the open: how many people it has, how it prepared them, and how long it took."""
    rest = Result(seconds=result.seconds, epsilon=result.epsilon)
    if result.HasField("cohort"):
        rest.cohort.CopyFrom(result.cohort)
        for summary in (*rest.cohort.labels, *rest.cohort.columns):
            summary.Clear()
    return rest


def _take(sums: Iterator[float], count: int) -> list[float]:
    return [next(sums) for _ in range(count)]


def _variance(square: float, mean: float) -> float:
    return square - mean**2 if square - mean**2 > 1e-13 * square else 0  # less than that is rounding


def _summary(label: Label, sums: Iterator[float]) -> Summary:
    people, n, total, squares, *classes = _take(sums, 4 + len(label.classes))
    if not n:
        return Summary()
    return Summary(
        count=Count(people=round(people), scans=round(n)),
        mean=total / n,
        sd=math.sqrt(_variance(squares / n, total / n)),
        class_scans=map(round, classes) if any(classes) else (),
    )


def _class_score(scans: float, rest: float, right: float, pairs: float, wins: float) -> ClassScore:
    """The AUC is over pairs of scans within a site: pairs across sites would need each site's own bands."""
    return ClassScore(
        scans=round(scans),
        recall=right / (scans or 1),
        auc=wins / (pairs or 1),
        members=[Band(scans=round(scans))],
        others=[Band(scans=round(rest))],
    )


def _score(label: Label, sums: Iterator[float]) -> Score:
    people, n, *totals, error_variance, difference_variance = _take(sums, 11)
    classes = [_class_score(*_take(sums, 5)) for _ in label.classes]
    if not n:
        return Score()
    error, baseline, truth, guess, truth_square, guess_square, product = (total / n for total in totals)
    return Score(
        count=Count(people=round(people), scans=round(n)),
        error=error,
        baseline_error=baseline,
        label_mean=truth,
        prediction_mean=guess,
        label_variance=_variance(truth_square, truth),
        prediction_variance=_variance(guess_square, guess),
        covariance=product - truth * guess,
        error_variance=error_variance / n**2,
        difference_variance=difference_variance / n**2,
        classes=classes if any(one.scans for one in classes) else (),
    )


def summed(plan: Plan, task: Task, sums: Iterator[float]) -> Result:
    """The figures that one site with everyone's people would have released. Takes from `sums` as many as it needs."""
    result = Result()
    if task.HasField("prepare"):
        result.cohort.labels.extend(_summary(label, sums) for label in plan.labels)
        result.cohort.columns.extend(_summary(column, sums) for column in plan.labels + plan.demographics)
    elif task.HasField("train"):
        n, error, variance = _take(sums, 3)
        if n:
            result.training.CopyFrom(Training(scans=round(n), error=error / n, error_variance=variance / n**2))
    else:
        scores = [_score(label, sums) for label in plan.labels]
        if any(score.count.scans for score in scores):
            result.scores.labels.extend(scores)
    return result
