"""Each strategy's update rule, on numbers small enough to work out by hand."""

import tracemalloc

import numpy as np
import pytest
import torch
from pydantic import TypeAdapter

from neurofed_common.strategies import StrategySettings
from neurofed_common.tensors import Tensors
from neurofed_coordinator.strategies import Update, strategy_for
from neurofed_node.training.drift import Controls, Pull


def strategy(name, **settings):
    return strategy_for(TypeAdapter(StrategySettings).validate_python({"name": name, **settings}))


def after(rule, updates):
    """The weight after each of these mean updates, from 1."""
    state, weights, path = {}, {"w": np.array([1.0])}, []
    for update in updates:
        state, weights = rule.step(state, weights, {"w": weights["w"] + update})
        path.append(weights["w"].item())
    return path


def spooled(folder, sites, weights=None, losses=None):
    updates = []
    for index, arrays in enumerate(sites):
        tensors = Tensors.pack({name: np.asarray(array) for name, array in arrays.items()})
        tensors.payload.tofile(folder / str(index))
        rest = weights[index] if weights else 1, losses[index] if losses else 0
        updates.append(Update(folder / str(index), tensors.layout, *rest))
    return updates


def test_fedavgm():
    # v = 2, then 0.5 × 2 − 4 = −3.
    assert after(strategy("fedavgm", momentum=0.5, learning_rate=0.1), [2, -4]) == pytest.approx([1.2, 0.9])


def test_fedadam():
    # v starts at τ² = 1. m = 2.5 and v = 0.75 + 6.25 = 7; then m = 1.25 − 0.5 and v = 5.25 + 0.25.
    first = 1 + 0.1 * 2.5 / (7**0.5 + 1)
    rule = strategy("fedadam", learning_rate=0.1, beta1=0.5, beta2=0.75, tau=1)
    assert after(rule, [5, -1]) == pytest.approx([first, first + 0.1 * 0.75 / (5.5**0.5 + 1)])


def test_fedyogi():
    # v rises by 0.25 × 25 to 7.25, since it is below Δ², and then falls by 0.25 × 1.
    first = 1 + 0.1 * 2.5 / (7.25**0.5 + 1)
    rule = strategy("fedyogi", learning_rate=0.1, beta1=0.5, beta2=0.75, tau=1)
    assert after(rule, [5, -1]) == pytest.approx([first, first + 0.1 * 0.75 / (7**0.5 + 1)])


def test_qfedavg_leans_to_the_higher_loss_and_averages_buffers(tmp_path):
    sites = [{"w": [0.0], "variance": [1.0]}, {"w": [3.0], "variance": [5.0]}]
    updates = spooled(tmp_path, sites, weights=[3, 1], losses=[1, 4])
    folded = strategy("qfedavg", q=2, lipschitz=0.5).fold({"w": np.array([1.0])}, updates).arrays()
    # Δ = 0.5 and −1. ΣF²Δ = 3 × 0.5 − 16. Σh = 3 × (2 × 0.25 + 0.5) + (2 × 4 × 1 + 8).
    assert folded["w"] == pytest.approx([1 + 14.5 / 19])
    assert folded["variance"] == [2]
    assert strategy("qfedavg", q=0).fold({"w": np.array([1.0])}, updates).arrays()["w"] == pytest.approx([0.75])


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("median", [9, -100, 2], 2),
        ("median", [9, -100, 2, 4], 3),
        ("trimmed-mean", [9, -100, 2, 4, 1000], 5),
        ("trimmed-mean", [9, -100, 2], 2),  # a fifth of three is none, which would protect nothing
        ("trimmed-mean", [-50, -40, 1, 2, 3, 4, 5, 9, 60, 70], 4),
    ],
)
def test_robust_folds_ignore_extremes_and_claimed_sizes(tmp_path, name, values, expected):
    sites = [{"w": np.float32([value, -value]), "counter": 2**60 + 1} for value in values]
    folded = strategy(name).fold({}, spooled(tmp_path, sites, weights=[10**6] + [1] * len(values))).arrays()
    assert folded["w"].tolist() == [expected, -expected]
    assert folded["counter"] == 2**60 + 1


def test_the_median_of_many_sites_takes_little_more_memory_than_one_model(tmp_path):
    values = np.random.default_rng(0).standard_normal((21, 1_000_003), np.float32)
    updates = spooled(tmp_path, [{"w": row} for row in values])
    tracemalloc.start()
    try:
        folded = strategy("median").fold({}, updates)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.array_equal(folded.arrays()["w"], np.median(values, 0))
    assert peak < 3 * values[0].nbytes


def descend(weight, correct, steps):
    """Plain SGD at the rate 0.1 on (w − 3)²."""
    for _ in range(steps):
        weight.grad = 2 * (weight.detach() - 3)
        correct()
        weight.data -= 0.1 * weight.grad


def test_fedprox():
    weight = torch.ones(1, requires_grad=True)
    descend(weight, Pull({"w": weight}, mu=2), steps=2)
    # 1 → 1.4, where the gradient is −3.2 + 2 × 0.4.
    assert weight.item() == pytest.approx(1.64)


def test_scaffold_is_the_papers_second_option_under_sgd():
    weight, shared, own = torch.ones(1, requires_grad=True), 0.5, -1.5
    controls = Controls({"w": weight}, *(Tensors.pack({"w": np.float32([value])}) for value in (shared, own)))
    descend(weight, controls, steps=2)
    # The gradients −4 and −3.6 are each raised by 2.
    assert weight.item() == pytest.approx(1.36)
    assert controls.own().arrays()["w"] == pytest.approx([own - shared + (1 - 1.36) / (2 * 0.1)])
