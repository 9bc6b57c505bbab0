"""FLightcase's round: one model goes through several random 75/25 draws, and their snapshots are averaged."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from neurofed_common.plan import Plan
from neurofed_common.tensors import Tensors
from neurofed_common.v1.task_pb2 import LabelScale, Task
from neurofed_node import outputs
from neurofed_node.datasets.cohort import Example, column_of, people_of
from neurofed_node.outputs import Floats
from neurofed_node.training.learner import Learner, Progress

_VALIDATION_SHARE = 0.25


class Resampled(NamedTuple):
    losses: Floats  # in training, for each resample
    errors: Floats  # (resamples, labels), each on the people who were left out of it


def _mean_snapshot(snapshots: Sequence[Tensors], weights: Floats) -> Tensors:
    arrays = [snapshot.arrays() for snapshot in snapshots]
    return Tensors.pack(
        {
            name: np.asarray(
                sum(w * other[name] for w, other in zip(weights / weights.sum(), arrays, strict=True)), last.dtype
            )
            if last.dtype.kind == "f"
            else last
            for name, last in arrays[-1].items()
        }
    )


def train_through_resamples(
    learner: Learner,
    plan: Plan,
    examples: Sequence[Example],
    task: Task.Train,
    scales: Sequence[LabelScale],
    progress: Progress,
) -> Resampled:
    """Leaves the learner with the mean of the snapshots, each weighted by one over its validation error."""
    count, people = plan.training.resamples, people_of(examples)
    targets = outputs.targets([example.labels for example in examples], scales)
    snapshots, losses, errors = [], [], []
    for index in range(count):
        number = task.round * count + index
        drawn = np.random.default_rng([plan.seed, number]).permutation(people.max() + 1)
        place = np.argsort(drawn)[people]  # so scans come in the draw's order, as they do from FLightcase's split
        order = np.argsort(place, kind="stable")
        left_out = place[order] < max(1, round(_VALIDATION_SHARE * len(drawn)))
        training, held = order[~left_out], [examples[row] for row in order[left_out]]
        inputs = [examples[row].tensor for row in training]
        batches = learner.train(inputs, targets.rows(training), number, task.learning_rate, lambda _: None)
        predicted = outputs.predictions(learner.predict([e.tensor for e in held], lambda _: None), plan.labels, scales)
        each = [outputs.errors(column_of(held, label), predicted[label], scale) for label, scale in enumerate(scales)]
        errors.append([np.nanmean(scans) if np.isfinite(scans).any() else np.nan for scans in each])
        losses.append(batches.mean())
        snapshots.append(learner.weights())
        progress((index + 1) / count)
    overall = np.nanmean(np.array(errors) / [scale.sd or 1 for scale in scales], 1)
    learner.load(_mean_snapshot(snapshots, 1 / overall.clip(1e-9)))
    return Resampled(np.array(losses), np.array(errors))
