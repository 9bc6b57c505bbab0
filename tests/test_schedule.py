"""The learning rate, the best round and early stopping, on hand-computed cases."""

import functools

import pytest

from neurofed_common.plan import parse_plan
from neurofed_coordinator.schedule import Progress
from support.datasets import plan


def replay(errors, **keys):
    return functools.reduce(Progress.after, errors, Progress(parse_plan(plan(**keys))))


def rates(errors, rounds, schedule):
    recipe = {"rounds": rounds, "training": {"schedule": schedule, "learning_rate": 1}}
    return [replay(errors[:done], **recipe).learning_rate for done in range(len(errors) + 1)]


def test_cosine_warms_up_and_then_decays_without_reaching_zero():
    found = rates([1] * 41, 42, "cosine")
    assert found[:3] == pytest.approx([1 / 3, 2 / 3, 1])
    assert found[22] == pytest.approx(0.5)
    assert 0 < found[-1] < 0.002


def test_plateau_halves_after_every_three_rounds_with_no_better_error():
    assert rates([5, 6, 6, 4, 6, 6, 6, 6, 6, 6], 20, "plateau") == [1] * 7 + [0.5] * 3 + [0.25]


def test_the_first_of_equal_rounds_is_best_and_patience_counts_from_it():
    recipe = {"rounds": 20, "training": {"patience": 2}}
    assert not replay([5, 3, 3], **recipe).finished
    assert replay([5, 3, 3, 4], **recipe).finished
    assert replay([5, 3, 3, 4]).best_round == 2


def test_with_no_validation_the_last_model_is_kept_and_nothing_stops_early():
    progress = replay([None] * 9, rounds=10, training={"patience": 2})
    assert progress.best_round == 9
    assert not progress.finished
