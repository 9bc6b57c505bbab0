"""The split, the frozen cohort, and what a site will release."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from neurofed_common import scores
from neurofed_common.errors import SiteError
from neurofed_common.plan import parse_plan
from neurofed_common.v1 import task_pb2
from neurofed_common.v1.node_pb2 import Assignment
from neurofed_common.v1.task_pb2 import LabelScale
from neurofed_node import policy, release
from neurofed_node.datasets.cohort import Cohort, Example, frozen_cohort
from neurofed_node.datasets.splits import split
from neurofed_node.settings import SiteSettings, parse_labels
from support.datasets import plan, write_scan, write_site


def people(count):
    return [f"sub-{index}" for index in range(count)]


@given(st.integers(1, 80), st.integers(0, 99))
def test_nobody_changes_part_when_people_come_and_go(tmp_path_factory, count, seed):
    path = tmp_path_factory.mktemp("split") / "splits.json"
    before = split(people(count), path, 5, seed)
    split(people(count)[::2], path, 5, seed + 1)
    assert before.items() <= split(people(count + 40), path, 5).items()


def test_the_split_has_its_shares_and_each_site_its_own_secret(tmp_path):
    parts = list(split(people(5000), tmp_path / "seeded", 5, seed=0).values())
    assert [parts.count(part) / 5000 for part in ("test", "validation")] == pytest.approx([0.20, 0.15], abs=0.02)
    assert split(people(200), tmp_path / "one", 5) != split(people(200), tmp_path / "other", 5)


def test_chance_does_not_leave_a_site_of_forty_without_validation(tmp_path):
    for seed in range(20):
        assert list(split(people(40), tmp_path / str(seed), 5, seed).values()).count("validation") >= 5


@pytest.fixture
def cohort_of(tmp_path):
    site = SiteSettings(
        data=tmp_path, state=tmp_path / "state", labels=parse_labels("age"), min_subjects=5, split_seed=0
    )
    return lambda run, **keys: frozen_cohort(site.state / run, site, parse_plan(plan(**keys)), 1, lambda _: None)


def test_sessions_stay_with_their_person_and_a_run_keeps_its_cohort(tmp_path, cohort_of):
    for person in write_site(tmp_path, 20):
        write_scan(tmp_path, person, session="ses-2")
    first = cohort_of("first")
    write_scan(tmp_path, "sub-000", session="ses-3")

    assert cohort_of("first") == first
    second = cohort_of("second", seed=7)
    assert (len(first.examples), len(second.examples)) == (40, 41)
    assert len({(example.person, example.part) for example in first.examples + second.examples}) == 20


def test_a_site_refuses_a_label_it_did_not_name_and_a_cohort_too_small(tmp_path, cohort_of):
    write_site(tmp_path, 4)
    for label, code in (("sex", task_pb2.FAILURE_LABEL_NOT_OFFERED), ("AGE", task_pb2.FAILURE_COHORT_TOO_SMALL)):
        with pytest.raises(SiteError) as refusal:
            cohort_of("run", label=label)
        assert refusal.value.code == code


def examples(labels, part="test", scans_each=1):
    return [
        Example(person=f"sub-{i // scans_each}", part=part, label=label, volume=Path())
        for i, label in enumerate(labels)
    ]


def test_figures_cover_enough_people_not_scans_and_are_rounded():
    scale, labels = LabelScale(mean=50, sd=15), np.linspace(20.123456, 70.98765, 12)
    assert release.score(examples(labels, scans_each=3), np.zeros(12), scale, 5) is None
    assert release.score(examples(labels, scans_each=2), np.zeros(12), scale, 5).label_mean == 45.56

    told = release.describe(Cohort(synthetic=False, examples=examples(labels, "train") + examples(labels[:4])), 5)
    assert [field.name for field, _ in told.ListFields()] == ["train", "label"]


@given(st.lists(st.integers(5, 40), min_size=1, max_size=4), st.sampled_from([1e-3, 1, 1e5]), st.integers(0, 999))
def test_pooled_figures_equal_those_of_the_pooled_predictions(sizes, unit, seed):
    rng = np.random.default_rng(seed)
    labels = [unit * rng.normal(rng.uniform(30, 60), 10, size) for size in sizes]
    guesses = [site + unit * rng.normal(2, 6, len(site)) for site in labels]
    scale = scores.pooled_scale(
        [release.describe(Cohort(synthetic=False, examples=examples(s, "train")), 5) for s in labels]
    )
    released = [
        release.score(examples(s), (g - scale.mean) / scale.sd, scale, 5) for s, g in zip(labels, guesses, strict=True)
    ]

    truth, guess, pooled = np.concatenate(labels), np.concatenate(guesses), scores.pooled(released)
    assert (scale.mean, scale.sd) == pytest.approx((truth.mean(), truth.std()), abs=0.01 * unit)
    assert pooled.mae == pytest.approx(np.abs(truth - guess).mean(), abs=0.01 * unit)
    assert scores.pearson_r(pooled) == pytest.approx(stats.pearsonr(truth, guess).statistic, abs=0.002)


def test_a_site_answers_one_validation_a_round_and_one_test(tmp_path):
    def admitted(step_id, **task):
        try:
            policy.admit(Assignment(step_id=step_id, task=task), tmp_path / "queries.json")
        except SiteError:
            return False
        return True

    assert not admitted("untrained", validate={"round": 1})
    assert not admitted("untrained", test={})
    assert admitted("train", train={"round": 1})
    assert [admitted(step, validate={"round": 1}) for step in ("first", "first", "another")] == [True, True, False]
    assert not admitted("ahead", validate={"round": 2})
    assert [admitted(step, test={}) for step in ("first", "first", "another")] == [True, True, False]
