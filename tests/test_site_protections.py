"""The split, and the frozen cohort."""

import re
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from neurofed_common.errors import SiteError
from neurofed_common.plan import parse_plan
from neurofed_common.v1 import task_pb2
from neurofed_node.datasets.splits import split
from neurofed_node.recruitment import frozen_cohort
from neurofed_node.settings import SiteSettings, parse_labels
from neurofed_node.worker.job import Job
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
        data=tmp_path, state=tmp_path / "state", labels=parse_labels("age,score,group"), min_subjects=5, split_seed=0
    )
    return lambda run, **keys: frozen_cohort(
        site, Job(parse_plan(plan(**keys)), task_pb2.Task(), None, site.state / run, lambda _: None), 1
    )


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
    for keys, code in (
        ({"label": "sex"}, task_pb2.FAILURE_LABEL_NOT_OFFERED),
        ({"where": {"sex": "F"}}, task_pb2.FAILURE_LABEL_NOT_OFFERED),
        ({"label": "AGE"}, task_pb2.FAILURE_COHORT_TOO_SMALL),
    ):
        with pytest.raises(SiteError) as refusal:
            cohort_of("run", **keys)
        assert refusal.value.code == code


def write_scores(root, people):
    """Everyone but each third person has a score, and sub-001 alone has no age."""
    rows = [
        f"{person}\t{'n/a' if index == 1 else age}\t{index if index % 3 else 'n/a'}\t{['ill', 'Well'][index % 2]}\n"
        for index, (person, age) in enumerate(write_site(root, people).items())
    ]
    (root / "participants.tsv").write_text("participant_id\tage\tscore\tgroup\n" + "".join(rows))


def test_no_person_crosses_splits_between_labels_conditions_or_fresh_states(tmp_path, cohort_of):
    write_scores(tmp_path, 45)
    cohorts = []
    for keys in ({}, {"label": "score"}, {"label": ["score", "age"]}, {"where": {"group": "well"}}):
        shutil.rmtree(tmp_path / "state", ignore_errors=True)  # as in `local`, which records no split
        cohorts.append(cohort_of("run", **keys))

    assert [len(cohort.examples) for cohort in cohorts] == [44, 30, 45, 21]
    assert len({(example.person, example.part) for cohort in cohorts for example in cohort.examples}) == 45
    assert cohorts[3].lost == {"no_scan": 0, "filtered": 23, "no_label": 1, "unusable_scan": 0}


def test_a_range_includes_its_ends_and_a_label_of_few_people_is_not_trained_on(tmp_path, cohort_of):
    write_scores(tmp_path, 45)
    within = cohort_of("a", label="score", where={"score": {"min": 10, "max": 40}})
    scores = [example.labels[0] for example in within.examples]
    assert (min(scores), max(scores)) == (10, 40)

    table = tmp_path / "participants.tsv"
    table.write_text(re.sub(r"\t([7-9]|\d\d)\t(?=ill|Well)", "\tn/a\t", table.read_text()))
    assert {example.labels[1] for example in cohort_of("b", label=["age", "score"]).part("train")} == {None}
