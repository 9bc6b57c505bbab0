"""ComBat (Johnson et al. 2007; Fortin et al. 2018), from means over sites (Chen et al. 2022).

A feature is its mean, plus the covariates' effects, plus a site's shift, plus noise that the site scales. Two means
over the sites, weighted by their scans, give the very estimates that the pooled data would. Each site then finds
its own shift and scale. Features are (scans, F), and covariates (scans, P) with NaN for a gap.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from neurofed_common.plan_parts import Label

Floats = NDArray[np.float64]

_TOLERANCE, _ITERATIONS = 1e-10, 200  # empirical Bayes converges in about ten
_CONSTANT = 1e-6  # of the largest spread: a feature that varies less is left as it is


class Effects(NamedTuple):
    """Of the covariates."""

    centre: Floats  # (P,)
    slopes: Floats  # (P, F)

    def of(self, covariates: Floats) -> Floats:
        """A gap has no effect."""
        return np.asarray(np.nan_to_num(covariates - self.centre) @ self.slopes)


class Reference(NamedTuple):
    """What the features would be with no site's influence."""

    effects: Effects
    mean: Floats  # (F,)
    variance: Floats

    @classmethod
    def of(cls, arrays: Mapping[str, Floats]) -> Self:
        slopes = arrays.get("slopes", np.zeros((0, len(arrays["mean"]))))
        return cls(Effects(arrays.get("centre", np.zeros(0)), slopes), arrays["mean"], arrays["variance"])

    @property
    def varies(self) -> NDArray[np.bool_]:
        return np.asarray(self.variance > _CONSTANT**2 * self.variance.max())


class Adjustment(NamedTuple):
    """One site's, for each feature."""

    scale: Floats
    offset: Floats

    def apply(self, features: Floats, covariates: Floats, effects: Effects) -> Floats:
        return features * self.scale + self.offset + effects.of(covariates) * (1 - self.scale)


def owners(covariates: Sequence[Label]) -> list[Label]:
    """Of each column: a number has one, and classes have one for each but the first."""
    return [covariate for covariate in covariates for _ in covariate.classes[1:] or [()]]


def columns(covariate: Label, values: Floats) -> Floats:
    """A class is given as its index."""
    values = values[:, None]
    return (
        np.where(np.isnan(values), np.nan, values == np.arange(1, covariate.outputs)) if covariate.classes else values
    )


def means_of(covariates: Floats) -> Floats:
    """NaN for a column of gaps."""
    known = np.isfinite(covariates).sum(0)
    return np.where(known, np.nansum(covariates, 0) / known.clip(1), np.nan)


def centred(covariates: Floats) -> Floats:
    """Exactly 0 for a gap, and in a column that does not vary."""
    varies = np.fmax.reduce(covariates) > np.fmin.reduce(covariates)
    return np.asarray(np.nan_to_num(covariates - means_of(covariates)) * varies)


def _filled(covariates: Floats) -> Floats:
    return np.where(np.isnan(covariates), means_of(covariates), covariates)


def covariate_moments(features: Floats, covariates: Floats) -> dict[str, Floats]:
    """A site's first contribution. Centring at the site stands for the pooled regression's column for each site."""
    design, scans = centred(covariates), len(features)
    return {
        "known": np.isfinite(covariates).mean(0),
        "total": np.nansum(covariates, 0) / scans,
        "gram": design.T @ design / scans,
        "cross": design.T @ features / scans,
    }


def effects_from(moments: Mapping[str, Floats]) -> Effects:
    """From the mean of `covariate_moments`."""
    spread = np.sqrt(moments["gram"].diagonal()).clip(1e-150)  # so that no covariate's units decide the rank
    inverse = np.linalg.pinv(moments["gram"] / spread / spread[:, None], 1e-10, hermitian=True)
    slopes = inverse @ (moments["cross"] / spread[:, None]) / spread[:, None]
    return Effects(moments["total"] / moments["known"].clip(1e-150), slopes)


def residual_moments(features: Floats, covariates: Floats, effects: Effects) -> dict[str, Floats]:
    """A site's second contribution. Their means are those of the `Reference`."""
    residuals = features - effects.of(_filled(covariates))
    return {"mean": residuals.mean(0), "variance": residuals.var(0)}


def _shrunk(means: Floats, variances: Floats, scans: int) -> tuple[Floats, Floats]:
    """Empirical Bayes over the features, with a normal prior on the shifts and an inverse gamma on the variances."""
    if len(means) < 2 or not (spread := variances.var(ddof=1)):
        return means, variances
    usual, between = means.mean(), scans * means.var(ddof=1)
    shape, rate = 2 + variances.mean() ** 2 / spread, variances.mean() + variances.mean() ** 3 / spread
    squares = variances
    for _ in range(_ITERATIONS):
        shifts, before = (between * means + squares * usual) / (between + squares), squares
        squares = (((scans - 1) * variances + scans * (means - shifts) ** 2) / 2 + rate) / (scans / 2 + shape - 1)
        if np.abs(squares / before - 1).max() < _TOLERANCE:
            break
    return shifts, squares


def _likely_means(shifts: Floats, slopes: Floats) -> Floats:
    """A scanner shifts features at random, and a covariate along its slopes, so regression tells the two apart."""
    return np.asarray(np.linalg.lstsq((slopes - slopes.mean(1, keepdims=True)).T, shifts)[0])


def estimate(features: Floats, covariates: Floats, reference: Reference, hidden: Sequence[int] = ()) -> Adjustment:
    """A site's adjustment. The mean of a covariate that nobody there has is estimated from the features.

    The `hidden` covariates will be gaps when it is applied, so the site's mean of each stands in for them.
    """
    effects, varies, covariates = reference.effects, reference.varies, _filled(covariates)
    spread = np.sqrt(reference.variance[varies])

    def standardised() -> Floats:
        return np.asarray((features - effects.of(covariates) - reference.mean)[:, varies] / spread)

    unknown = np.flatnonzero(np.isnan(covariates[0]))
    likely = _likely_means(standardised().mean(0), effects.slopes[unknown][:, varies] / spread)
    covariates[:, unknown] = effects.centre[unknown] + likely
    scores = standardised()
    variances = scores.var(0, ddof=1)
    shifts, squares = _shrunk(scores.mean(0), np.where(variances > 0, variances, 1), len(scores))
    scale, level = np.ones_like(reference.mean), reference.mean.copy()
    scale[varies] = 1 / np.sqrt(squares)
    level[varies] += shifts * spread
    stand_in = np.where(np.isin(np.arange(len(effects.centre)), [*hidden, *unknown]), covariates.mean(0), np.nan)
    return Adjustment(scale, reference.mean - level * scale + effects.of(stand_in) * (1 - scale))
