"""Choosing each method's setting, and then the method, by cross-validation on the labelled people alone."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from neurofed_common.errors import NeuroFedError
from neurofed_node.matching.methods import METHODS, Labelled
from neurofed_node.matching.study import Array, Rows, Rule, Study

FOLDS = 5
MIN_PEOPLE = 10
USUAL = "combined"
_CLEARLY = 2  # standard errors, by which another method must beat the usual one


class Fitted(NamedTuple):
    rule: Rule  # in the label's units
    errors: Array  # each row's squared error, when it was left out


def folds_of(people: Rows, seed: int = 0) -> Rows:
    """A fold for each row. One person's scans stay together."""
    names, person = np.unique(people, return_inverse=True)
    return np.asarray(np.random.default_rng(seed).permutation(len(names))[person] % FOLDS)


def require_enough(label: Array, people: Rows, name: str) -> None:
    if (count := len(np.unique(people))) < MIN_PEOPLE:
        raise NeuroFedError(f'Only {count} people have a usable scan and "{name}", and matching needs {MIN_PEOPLE}.')
    if not np.ptp(label):
        raise NeuroFedError(
            f'Everyone has the same "{name}", so there is nothing to predict. Choose a label that varies.'
        )


def fit_methods(
    study: Study, rows: Rows, label: Array, people: Rows, names: Iterable[str] = METHODS
) -> dict[str, Fitted]:
    """`label` and `people` are those of `rows`. No other row's label is ever passed in."""
    mean, spread, folds = float(label.mean()), float(label.std()) or 1.0, folds_of(people)
    scores, fitted = (label - mean) / spread, {}
    whole = Labelled(study, rows, scores, count := len(np.unique(people)))
    parts = [
        (Labelled(study, rows[folds != fold], scores[folds != fold], count), folds == fold) for fold in np.unique(folds)
    ]
    for name in names:
        rule = METHODS[name](whole)
        errors = np.zeros((len(rows), len(rule.bias)))
        for given, left_out in parts:
            errors[left_out] = np.square(METHODS[name](given).predict(study, rows[left_out]) - scores[left_out, None])
        best = int(errors.mean(0).argmin())
        fitted[name] = Fitted(rule.setting(best).scaled(spread, mean), errors[:, best] * spread**2)
    return fitted


def pick(fitted: dict[str, Fitted]) -> str:
    """With few people the lowest error is mostly luck, so a method must beat the usual one clearly."""
    lowest = min(fitted, key=lambda name: fitted[name].errors.mean())
    if USUAL not in fitted:
        return lowest
    gain = fitted[USUAL].errors - fitted[lowest].errors
    return lowest if gain.mean() > _CLEARLY * gain.std(ddof=1) / np.sqrt(len(gain)) else USUAL
