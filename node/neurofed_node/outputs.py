"""Between labels and a model's outputs: one output for a number, and one for each class."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from neurofed_common.plan_parts import Label
from neurofed_common.v1.task_pb2 import LabelScale

Floats = NDArray[np.float64]


class Targets(NamedTuple):
    """Both are (scans, labels). A class is its index, and a gap has the weight 0."""

    values: Floats
    weights: Floats

    def rows(self, indices: NDArray[np.int64]) -> "Targets":
        return Targets(self.values[indices], self.weights[indices])


def spans(labels: Sequence[Label]) -> Iterator[slice]:
    """Where each label's outputs are."""
    start = 0
    for label in labels:
        yield slice(start, start := start + label.outputs)


def targets(values: Sequence[Sequence[float | None]], scales: Sequence[LabelScale]) -> Targets:
    table = np.array(values, float).reshape(len(values), len(scales))
    weights, table = np.isfinite(table).astype(float), np.nan_to_num(table)
    for column, scale in enumerate(scales):
        if shares := np.array(scale.class_shares).tolist():
            weights[:, column] /= len(shares) * np.take(shares, table[:, column].astype(int))
        else:
            table[:, column] = (table[:, column] - scale.offset) / scale.factor
    return Targets(table, weights)


def predictions(outputs: Floats, labels: Sequence[Label], scales: Sequence[LabelScale]) -> list[Floats]:
    """For each label, (scans,) in its units, or (scans, classes) of log-probabilities."""
    return [
        outputs[:, span] - np.logaddexp.reduce(outputs[:, span], 1, keepdims=True)
        if label.classes
        else outputs[:, span.start] * scale.factor + scale.offset
        for label, span, scale in zip(labels, spans(labels), scales, strict=True)
    ]


def errors(values: Floats, predicted: Floats, scale: LabelScale) -> Floats:
    """Each scan's absolute error, or its cross-entropy with the classes weighed equally. NaN for a gap."""
    if predicted.ndim == 1:
        return np.abs(predicted - values)
    classes, shares = np.nan_to_num(values).astype(int), np.array(scale.class_shares)
    losses = -predicted[np.arange(len(values)), classes] / (len(shares) * shares[classes])
    return np.where(np.isnan(values), np.nan, losses)


def uninformed(predicted: Floats, scale: LabelScale) -> Floats:
    """What one would predict without the scan."""
    return np.full_like(predicted, scale.mean if predicted.ndim == 1 else -np.log(predicted.shape[1]))
