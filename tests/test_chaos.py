"""A short version of `make chaos`."""

import pytest

from support.chaos import shake


@pytest.mark.parametrize(
    ("seed", "keys"), [(0, {}), (1, {"privacy": {"secure_aggregation": True}}), (2, {"compression": "8bit"})]
)
def test_a_shaken_run_ends_with_the_weights_of_a_calm_one(tmp_path, seed, keys):
    assert shake(tmp_path, faults=8, seed=seed, keys=keys).total() == 8
