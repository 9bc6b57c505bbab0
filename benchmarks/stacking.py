"""Stacking with its penalty chosen by five-fold cross-validation, beside the same through GridSearchCV."""

import json
import time

import numpy as np
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import GridSearchCV

from neurofed_node.matching.choice import fit_methods
from neurofed_node.matching.methods import PENALTIES
from neurofed_node.matching.study import Study
from neurofed_node.matching.sweep import SIZES

DRAWS, OUTPUTS = 10, 67


def ours(study, rows, label):
    fit_methods(study, rows, label, rows, ["stacking"])


def theirs(study, rows, label):
    best = np.argsort(-np.abs(np.corrcoef(study.outputs[rows].T, label)[-1, :-1]))[: len(rows)]
    search = GridSearchCV(KernelRidge(kernel="precomputed"), {"alpha": PENALTIES}, scoring="neg_mean_squared_error")
    search.fit(np.corrcoef(study.outputs[np.ix_(rows, best)]), label)


def main():
    rng = np.random.default_rng(0)
    study, seconds = Study(rng.normal(size=(400, OUTPUTS)), np.empty((400, 0)), [range(OUTPUTS)], []), {}
    draws = [(rng.permutation(400)[:k], rng.normal(size=k)) for k in SIZES for _ in range(DRAWS)]
    for name, side in (("neurofed", ours), ("grid_search", theirs)):
        started = time.perf_counter()
        for rows, label in draws:
            side(study, rows, label)
        seconds[name] = round(time.perf_counter() - started, 3)
    print(json.dumps({"ratio": round(seconds["grid_search"] / seconds["neurofed"], 1), **seconds}))


if __name__ == "__main__":
    main()
