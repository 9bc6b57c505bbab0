"""What is known of a small study's people without their label, and a fitted rule that predicts it from that."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Rows = NDArray[np.int64]
Array = NDArray[Any]
Layer = tuple[Array, Array]  # weights (inputs, outputs) and biases


def normalised(rows: Array) -> Array:
    """Each row centred and of unit length, so that the product of two is their correlation."""
    centred = rows - rows.mean(1, keepdims=True)
    return np.asarray(centred / np.linalg.norm(centred, axis=1, keepdims=True).clip(1e-12))


def through(layers: list[Layer], inputs: Array) -> Array:
    """With a ReLU between each two."""
    for depth, (weights, biases) in enumerate(layers):
        inputs = (inputs.clip(0) if depth else inputs) @ weights + biases
    return inputs


class Tail(NamedTuple):
    """The last layers of a source network, and what enters them."""

    inputs: Array
    layers: list[Layer]
    outputs: range  # among the study's


@dataclass(frozen=True)
class Study:
    """Each row comes from one scan alone, so nobody's figures reach a fit that they are not part of."""

    outputs: Array  # of all source models, in the source cohorts' standard deviations
    own: Array  # the study's own features: edges in its own atlas, or voxels
    sources: list[range]  # each model's outputs
    tails: list[Tail]

    @cached_property
    def own_normalised(self) -> Array:
        return normalised(self.own)

    @cached_property
    def grams(self) -> dict[bool, Array]:
        """Products of each two people's own features: as they are, and normalised."""
        return {
            flag: (own := rows.astype(float)) @ own.T for flag, rows in ((False, self.own), (True, self.own_normalised))
        }


_NONE = np.empty(0, int)


@dataclass(frozen=True)
class Rule:
    """A sum of parts, each of which may be empty. The last axis of `bias` and the weights runs over settings."""

    bias: Array
    outputs: Rows = field(default_factory=lambda: _NONE)
    output_weights: Array = field(default_factory=lambda: _NONE)
    people: Rows = field(default_factory=lambda: _NONE)  # whose own features are combined, until the rule is `detached`
    people_weights: Array = field(default_factory=lambda: _NONE)
    features: Rows = field(default_factory=lambda: _NONE)
    feature_weights: Array = field(default_factory=lambda: _NONE)
    correlates: bool = False  # the outputs, or the own features, are normalised first
    tail: int | None = None
    layers: list[Layer] = field(default_factory=list)

    def from_sources(self, study: Study, rows: Rows) -> Array:
        total = np.zeros((len(rows), len(self.bias)))
        if len(self.outputs):
            outputs = study.outputs[np.ix_(rows, self.outputs)]
            total += (normalised(outputs) if self.correlates else outputs) @ self.output_weights
        if self.tail is not None:
            total += through(self.layers, study.tails[self.tail].inputs[rows])
        return total

    def predict(self, study: Study, rows: Rows) -> Array:
        """(rows, settings)."""
        total = self.bias + self.from_sources(study, rows)
        if len(self.people):
            total += study.grams[self.correlates][np.ix_(rows, self.people)] @ self.people_weights
        if len(self.features):
            total += (study.own_normalised if self.correlates else study.own)[
                np.ix_(rows, self.features)
            ] @ self.feature_weights
        return np.asarray(total)

    def _weighted(self, change: Any) -> dict[str, Any]:
        names = ("output_weights", "people_weights", "feature_weights")
        return {name: change(getattr(self, name)) for name in names if len(getattr(self, name))}

    def setting(self, index: int) -> Self:
        return replace(self, bias=self.bias[[index]], **self._weighted(lambda weights: weights[:, [index]]))

    def scaled(self, factor: float, offset: float) -> Self:
        layers = [*self.layers[:-1], *((weights * factor, biases * factor) for weights, biases in self.layers[-1:])]
        return replace(
            self, bias=self.bias * factor + offset, layers=layers, **self._weighted(lambda weights: weights * factor)
        )

    def detached(self, study: Study) -> Self:
        """The same rule with one weight for each feature, so that it holds no person's scan."""
        if not len(self.people):
            return self
        own = (study.own_normalised if self.correlates else study.own)[self.people].astype(float)
        weights = own.T @ self.people_weights
        return replace(
            self, people=_NONE, people_weights=_NONE, features=np.arange(len(weights)), feature_weights=weights
        )
