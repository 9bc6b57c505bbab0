"""The meta-matching experiment: K people are labelled, and everyone else is the query."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from joblib import Parallel, delayed
from threadpoolctl import threadpool_limits

from neurofed_node import machine
from neurofed_node.matching.choice import fit_methods, pick
from neurofed_node.matching.study import Array, Rows, Study, normalised

SIZES = (10, 20, 50, 100, 200)
MIN_QUERY = 20
DEFAULT = "default"


class Trial(NamedTuple):
    k: int
    draw: int
    method: str
    r: float
    cod: float  # the coefficient of determination, against the mean of the K


def one_draw(study: Study, rows: Rows, label: Array, k: int, draw: int) -> list[Trial]:
    """`rows` has one scan for each person."""
    order = np.random.default_rng([k, draw]).permutation(len(rows))
    known, query = order[:k], order[k:]
    fitted = fit_methods(study, rows[known], label[known], known)
    trials = {}
    for name, (rule, _) in fitted.items():
        predicted = rule.predict(study, rows[query])[:, 0]
        r = (
            np.prod(normalised(np.stack([predicted, label[query]])), 0).sum()
            if np.ptp(predicted) > 1e-9 * label.std()
            else 0
        )
        cod = 1 - np.square(predicted - label[query]).sum() / np.square(label[known].mean() - label[query]).sum()
        trials[name] = Trial(k, draw, name, float(r), float(cod))
    return [trials[pick(fitted)]._replace(method=DEFAULT), *trials.values()]


def _draws(study: Study, rows: Rows, label: Array, k: int, draws: Sequence[int]) -> list[Trial]:
    with threadpool_limits(1):
        return [trial for draw in draws for trial in one_draw(study, rows, label, k, draw)]


def sweep(study: Study, rows: Rows, label: Array, draws: int, progress: Callable[[int, int], None]) -> list[Trial]:
    """Over each K that leaves enough people to query."""
    workers = min(machine.cores(), draws)
    jobs = [(k, range(first, draws, workers)) for k in SIZES if k + MIN_QUERY <= len(rows) for first in range(workers)]
    study.grams  # noqa: B018  (computed once, here, and not in each worker)
    trials: list[Trial] = []
    for done, found in enumerate(
        Parallel(workers, return_as="generator")(delayed(_draws)(study, rows, label, *job) for job in jobs), 1
    ):
        trials += found
        progress(done, len(jobs))
    return sorted(trials, key=lambda trial: trial[:2])
