"""What a site releases, and the federation's figures against scipy's and scikit-learn's on the pooled predictions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from sklearn import metrics

from neurofed.results import Figures
from neurofed_common import scores
from neurofed_common.plan import parse_plan
from neurofed_common.plan_parts import Label
from neurofed_common.preprocessing import Prepared
from neurofed_common.v1.task_pb2 import LabelScale
from neurofed_node import release
from neurofed_node.datasets.cohort import Cohort, Example
from support.datasets import plan

AGE = LabelScale(mean=50, sd=15, offset=50, factor=15)


def examples(labels, part="test", scans_each=1, sex=None):
    return [
        Example(person=f"{part}-{i // scans_each}", part=part, labels=[label], demographics=[sex[i] if sex else None])
        for i, label in enumerate(labels)
    ]


def described(*parts, **more):
    cohort = Cohort(synthetic=False, prepared=Prepared(fingerprint="0"), examples=[e for p in parts for e in p], **more)
    return release.describe(cohort, parse_plan(plan()), 5)


def score(labels, predicted, scale=AGE, scans_each=1, **how):
    released = release.scores(examples(labels, scans_each=scans_each), [predicted], [scale], 5, final=True, **how)
    return released and released.labels[0]


def test_figures_cover_enough_people_not_scans_and_are_rounded():
    labels = np.linspace(20.123456, 70.98765, 12)
    assert score(labels, np.zeros(12), scans_each=3) is None
    assert score(labels, np.zeros(12), scans_each=2).label_mean == 45.56


def test_a_small_part_class_or_exclusion_is_withheld_and_does_not_show_by_subtraction():
    lost = {"no_scan": 0, "filtered": 4, "no_label": 5}
    told = described(examples(range(12), "train", sex=[0] * 8 + [1] * 4), examples([500] * 4), lost=lost)

    assert (told.train.people, told.HasField("test")) == (12, False)
    assert told.columns[0] == told.labels[0], "the four test people are in no summary"
    assert (told.columns[1].count.people, told.columns[1].class_scans) == (12, [])
    assert [(field.name, value) for field, value in told.exclusions.ListFields()] == [("no_scan", 0), ("no_label", 5)]
    assert described(examples(range(12), "train", sex=[0] * 7 + [1] * 5)).columns[1].class_scans == [7, 5]


@given(st.lists(st.integers(5, 40), min_size=1, max_size=4), st.sampled_from([1e-3, 1, 1e5]), st.integers(0, 999))
def test_pooled_figures_for_a_number_equal_scipys(sizes, unit, seed):
    rng = np.random.default_rng(seed)
    labels = [unit * rng.normal(rng.uniform(30, 60), 10, size) for size in sizes]
    guesses = [0.7 * site + unit * rng.normal(12, 6, len(site)) for site in labels]
    (scale,) = scores.pooled_scales(parse_plan(plan()), [described(examples(site, "train")) for site in labels])
    pooled = scores.pooled(score(site, guess, scale) for site, guess in zip(labels, guesses, strict=True))
    found = Figures.of(Label("age"), pooled, pooled, None)

    truth, guess = np.concatenate(labels), np.concatenate(guesses)
    assert (scale.mean, scale.sd) == pytest.approx((truth.mean(), truth.std()), abs=0.01 * unit)
    assert found.mae == pytest.approx(metrics.mean_absolute_error(truth, guess), abs=0.01 * unit)
    expected = stats.pearsonr(truth, guess)
    assert found.pearson_r == pytest.approx(expected.statistic, abs=0.002)
    assert np.log(found.pearson_p) == pytest.approx(np.log(expected.pvalue), rel=0.02, abs=0.06)
    assert found.gap.r == pytest.approx(stats.pearsonr(truth, guess - truth).statistic, abs=0.005)
    residuals = guess - np.polyval(np.polyfit(truth, guess, 1), truth)
    assert (found.corrected_gap.mean, found.corrected_gap.sd) == pytest.approx((0, residuals.std()), abs=0.03 * unit)


def test_intervals_and_paired_tests_go_by_person():
    rng = np.random.default_rng(0)
    truth = rng.normal(50, 15, 20)
    own, rival = truth + rng.normal(0, 7, 20), truth + rng.normal(0, 4, 20)
    errors, rival_errors = np.abs(own - truth), np.abs(rival - truth)
    paired = stats.ttest_rel(errors, rival_errors)

    for copies in (1, 3):  # more scans of the same people are no more evidence
        scans = [values.repeat(copies) for values in (truth, own, rival)]
        released = score(*scans[:2], scans_each=copies, rivals=scans[2:])
        found = Figures.of(Label("age"), released, None, rival_errors.mean())
        assert found.mae_interval == pytest.approx(stats.ttest_1samp(errors, 0).confidence_interval(), abs=0.01)
        assert found.difference.interval == pytest.approx(paired.confidence_interval(), abs=0.01)
        assert found.difference.p == pytest.approx(paired.pvalue, rel=0.06)


@given(st.lists(st.integers(6, 60), min_size=1, max_size=4), st.sampled_from([2, 3]), st.integers(0, 999))
def test_pooled_figures_for_classes_equal_scikit_learns(sizes, classes, seed):
    rng = np.random.default_rng(seed)
    labels = [np.repeat(range(classes), rng.integers(5, size, classes)) for size in sizes]
    logits = [
        np.eye(classes)[site] + rng.normal(rng.normal(0, 0.5, classes), 1, (len(site), classes)) for site in labels
    ]
    guesses, scale = [special.log_softmax(site, 1) for site in logits], LabelScale(class_shares=[1 / classes] * classes)
    released = [score(site.tolist(), guess, scale) for site, guess in zip(labels, guesses, strict=True)]
    found = Figures.of(Label("group", tuple("abc"[:classes])), scores.pooled(released), None, None)

    truth, chances = np.concatenate(labels), np.exp(np.concatenate(guesses))
    auc = metrics.roc_auc_score(truth, chances[:, 1] if classes == 2 else chances, multi_class="ovr")
    assert found.auc == pytest.approx(auc, abs=0.001 if len(sizes) == 1 else 0.03 if len(truth) < 100 else 0.005)
    assert found.balanced_accuracy == pytest.approx(metrics.balanced_accuracy_score(truth, chances.argmax(1)), abs=1e-3)
    assert found.cross_entropy == pytest.approx(metrics.log_loss(truth, chances), abs=0.001)
    assert min(band.scans for site in released for one in site.classes for band in (*one.members, *one.others)) >= 5


def test_a_class_of_four_people_gets_no_figures_of_its_own():
    released = score([0] * 9 + [1] * 4, np.log(np.full((13, 2), 0.5)), LabelScale(class_shares=[0.5, 0.5]))
    assert (released.error, list(released.classes)) == (pytest.approx(np.log(2), abs=1e-3), [])
