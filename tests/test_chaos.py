"""A short version of `make chaos`."""

import pytest

from support.chaos import shake


@pytest.mark.parametrize("masked", [False, True])
def test_a_shaken_run_ends_with_the_weights_of_a_calm_one(tmp_path, masked):
    assert shake(tmp_path, faults=10, seed=int(masked), masked=masked).total() == 10
