"""The ways to fit the labelled people. Each gives all its settings at once, for cross-validation to choose from."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from sklearn import config_context
from sklearn.linear_model import enet_path
from sklearn.svm import SVR

from neurofed_node.matching.study import Array, Rows, Rule, Study, normalised, through

PENALTIES = np.logspace(-3, 2, 11)  # in units of the kernel's mean diagonal
_ENOUGH_TO_CORRELATE = 20  # outputs
_FEW = (1, 3, _ENOUGH_TO_CORRELATE)
_SCREENED = 200  # features that the elastic net chooses from
_FINE_TUNING_STEPS, _FINE_TUNING_RATE = 40, 0.1
_SHARES = np.array([0.3, 0.6, 0.9, 0.99])  # of the variance that the outputs leave, which own features explain
_STRENGTHS = np.array([0.01, 0.05, 0.2, 1])  # the variance that the outputs explain, over the rest


@dataclass(frozen=True)
class Labelled:
    """All that a fit may see: these rows of the study, and their z-scored label."""

    study: Study
    rows: Rows
    label: Array
    people: int  # in the whole fit, so that its folds have the settings that it has

    @cached_property
    def outputs(self) -> Array:
        return np.asarray(self.study.outputs[self.rows])

    @cached_property
    def correlations(self) -> Array:
        """Of each source output with the label."""
        return np.asarray(normalised(self.outputs.T) @ normalised(self.label[None])[0])

    def gram(self, correlates: bool) -> Array:
        return np.asarray(self.study.grams[correlates][np.ix_(self.rows, self.rows)])

    @cached_property
    def centred_gram(self) -> tuple[Array, float]:
        """Scaled to a mean diagonal of one, and what it was divided by."""
        gram = self.gram(False)
        gram = gram - gram.mean(0) - gram.mean(1)[:, None] + gram.mean()
        return gram / (scale := float(gram.diagonal().mean()) or 1.0), scale

    @cached_property
    def spectrum(self) -> tuple[Array, Array]:
        values, vectors = np.linalg.eigh(self.centred_gram[0])
        return values.clip(0), vectors

    def from_duals(self, duals: Array, **parts: Array) -> Rule:
        """A rule from weights on the centred kernel, which is unbiased in these people."""
        duals = (duals - duals.mean(0)) / self.centred_gram[1]
        bias = self.label.mean() - self.gram(False).mean(0) @ duals
        if parts:
            bias -= self.outputs.mean(0) @ parts["output_weights"]
        return Rule(bias, people=self.rows, people_weights=duals, **parts)  # type: ignore[arg-type]


def basic(given: Labelled) -> Rule:
    """The one source output that follows the label best, in either direction."""
    best = int(np.abs(given.correlations).argmax())
    slope = given.correlations[best] * given.label.std() / (given.outputs[:, best].std() or 1)
    bias = given.label.mean() - slope * given.outputs[:, best].mean()
    return Rule(np.array([bias]), np.array([best]), np.array([[slope]]))


def fine_tuning(given: Labelled) -> Rule:
    """That output's last two layers, trained on four fifths. Basic matching stands unless the other fifth improves."""
    start, study = basic(given), given.study
    (best,), held_out = start.outputs, np.arange(len(given.rows)) % 5 == 0
    if (which := next((index for index, tail in enumerate(study.tails) if best in tail.outputs), None)) is None:
        return start
    tail, slope = study.tails[which], start.output_weights.item()
    *hidden, (weights, biases) = ((w.astype(float), b.astype(float)) for w, b in tail.layers)
    column = [best - tail.outputs.start]
    layers = [*hidden, (weights[:, column] * slope, biases[column] * slope + start.bias)]
    inputs, wanted, rule = tail.inputs[given.rows], given.label[:, None], start
    train, lowest = inputs[~held_out], np.square(through(layers, inputs[held_out]) - wanted[held_out]).mean()
    for _ in range(_FINE_TUNING_STEPS):
        below = [train, *([through(hidden, train).clip(0)] if hidden else [])]
        error = (through(layers[-1:], below[-1]) - wanted[~held_out]) / len(train)
        errors = [error @ layers[-1][0].T * (below[-1] > 0), error] if hidden else [error]
        # Each step is scaled by its input's size, so that one rate suits every source.
        rates = [_FINE_TUNING_RATE / (1 + np.square(x).sum(1).mean()) for x in below]
        layers = [
            (w - r * x.T @ e, b - r * e.sum(0)) for (w, b), x, e, r in zip(layers, below, errors, rates, strict=True)
        ]
        hidden = layers[:-1]
        if (loss := np.square(through(layers, inputs[held_out]) - wanted[held_out]).mean()) < lowest:
            lowest, rule = loss, Rule(np.zeros(1), tail=which, layers=layers)
    return rule


def _ridge_path(features: Array, label: Array) -> Array:
    """Kernel ridge's weights at each penalty, solved over the features, of which there are few."""
    values, vectors = np.linalg.eigh(features.T @ features)
    along, penalties = vectors.T @ (features.T @ label), PENALTIES * (values.sum() / len(label) or 1)
    return np.asarray(vectors @ (along[:, None] / (values[:, None] + penalties)))


def _stacked(given: Labelled, among: Rows, most: int) -> Rule:
    """Kernel ridge with the correlation kernel, on the outputs that follow the label best.

    A correlation drops a person's mean and spread over the outputs. Among a handful that is too much, so those get
    the linear kernel, and their number is a setting too.
    """
    chosen = among[np.argsort(-np.abs(given.correlations[among]))[:most]]
    outputs, mean = given.outputs[:, chosen], given.label.mean()
    if len(chosen) >= _ENOUGH_TO_CORRELATE:
        weights = _ridge_path(normalised(outputs), given.label - mean)
        return Rule(np.full(len(PENALTIES), mean), chosen, weights, correlates=True)
    centred, weights = outputs - outputs.mean(0), np.zeros((len(chosen), len(_FEW), len(PENALTIES)))
    for index, count in enumerate(_FEW):
        weights[:count, index] = _ridge_path(centred[:, :count], given.label - mean)
    weights = weights.reshape(len(chosen), -1)
    return Rule(mean - outputs.mean(0) @ weights, chosen, weights)


def stacking(given: Labelled) -> Rule:
    """On the first source's best outputs, no more of them than there are people."""
    return _stacked(given, np.array(given.study.sources[0]), given.people)


def multilayer(given: Labelled) -> Rule:
    """On all outputs of all sources."""
    return _stacked(given, np.arange(count := given.outputs.shape[1]), count)


def combined(given: Labelled) -> Rule:
    """The outputs and the study's own features in one Gaussian process.

    It averages over which outputs matter (all, or any one), how much, and how much the own features add, each by its
    evidence. So it needs no cross-validation, leans on the sources while people are few, and lets go as they grow.
    """
    (values, vectors), count = given.spectrum, given.outputs.shape[1]
    outputs = given.outputs - given.outputs.mean(0)
    scales = np.sqrt(outputs.var(0).mean() + outputs.var(0)).clip(1e-9) / np.sqrt(2)  # a timid output stays timid
    outputs, label = vectors.T @ (outputs / scales), vectors.T @ (given.label - given.label.mean())
    evidence, output_weights, duals = [], [], []
    for share in _SHARES:
        precision = 1 / (share * values + 1 - share)
        inner, along = outputs.T @ (outputs * precision[:, None]), outputs.T @ (precision * label)
        spectrum, basis = np.linalg.eigh(inner)
        for strength in _STRENGTHS:
            alone, together = strength / (1 + strength * inner.diagonal()), strength / (count + strength * spectrum)
            weights = np.c_[np.diag(alone * along), basis @ (together * (basis.T @ along))]
            # The centring took one degree of freedom, in which the kernel is zero.
            log_size = np.log(np.r_[strength / alone, 1]) - np.log(precision).sum() - np.log(1 - share)
            log_size[-1] += np.log1p(strength * spectrum.clip(0) / count).sum()
            misfit = (label @ (precision * label) - along @ weights).clip(1e-12)
            prior = np.log(np.r_[np.full(count, 0.5 / count), 0.5])
            evidence.append(prior - log_size / 2 - (len(label) - 1) / 2 * np.log(misfit))
            output_weights.append(weights)
            duals.append(share * precision[:, None] * (label[:, None] - outputs @ weights))
    chances = np.exp(np.concatenate(evidence) - np.max(evidence))[:, None]
    chances /= chances.sum()
    weights = np.hstack(output_weights) @ chances / scales[:, None]
    return given.from_duals(vectors @ (np.hstack(duals) @ chances), outputs=np.arange(count), output_weights=weights)


def ridge(given: Labelled) -> Rule:
    values, vectors = given.spectrum
    along = vectors.T @ (given.label - given.label.mean())
    return given.from_duals(vectors @ (along[:, None] / (values[:, None] + PENALTIES)))


def kernel_ridge(given: Labelled) -> Rule:
    """With the correlation kernel."""
    values, vectors = np.linalg.eigh(given.gram(True))
    along = vectors.T @ (given.label - given.label.mean())
    duals = vectors @ (along[:, None] / (values[:, None] + PENALTIES))
    return Rule(np.full(len(PENALTIES), given.label.mean()), people=given.rows, people_weights=duals, correlates=True)


def elastic_net(given: Labelled) -> Rule:
    """Half L1, on the features that follow the label best here. At these penalties few others would enter."""
    own, label = given.study.own[given.rows], given.label - given.label.mean()
    pull = np.abs(label.astype(np.float32) @ own)
    kept = np.argpartition(-pull, min(_SCREENED, len(pull) - 1))[:_SCREENED]
    means = own[:, kept].mean(0, dtype=float)
    spread = float((own[:, kept] - means).std()) or 1.0
    features, strongest = (
        np.asfortranarray((own[:, kept] - means) / spread),
        2 * float(pull.max()) / spread / len(label),
    )
    with warnings.catch_warnings(action="ignore"), config_context(skip_parameter_validation=True):
        alphas = (strongest or 1) * np.logspace(-0.1, -1.3, 5)
        _, weights, _ = enet_path(
            features, label, alphas=alphas, tol=1e-2, max_iter=100, precompute=False, check_input=False
        )
    return Rule(given.label.mean() - means @ weights / spread, features=kept, feature_weights=weights / spread)


def svr(given: Labelled) -> Rule:
    """With the linear kernel."""
    costs, gram = (0.1, 1, 10), given.centred_gram[0]
    duals = np.zeros((len(gram), len(costs)))
    with config_context(assume_finite=True, skip_parameter_validation=True):
        machines = [SVR(kernel="precomputed", C=cost, tol=1e-2).fit(gram, given.label) for cost in costs]
    for index, machine in enumerate(machines):
        duals[machine.support_, index] = machine.dual_coef_[0]
    rule = given.from_duals(duals)
    return replace(rule, bias=rule.bias - given.label.mean() + [machine.intercept_[0] for machine in machines])


Method = Callable[[Labelled], Rule]

MATCHING: dict[str, Method] = {
    "combined": combined,
    "basic": basic,
    "fine-tuning": fine_tuning,
    "stacking": stacking,
    "multilayer": multilayer,
}
CLASSICAL: dict[str, Method] = {"kernel-ridge": kernel_ridge, "ridge": ridge, "elastic-net": elastic_net, "svr": svr}
METHODS = MATCHING | CLASSICAL
