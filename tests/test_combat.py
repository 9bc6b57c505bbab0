"""ComBat: its mathematics, whom its sums hide, and a real federation on synthetic connectomes."""

import csv
import shutil

import numpy as np
import pandas as pd
import pytest

import neurofed
from neurofed.site_cache import site_cache
from neurofed.synthetic.connectomes import SyntheticPeople
from neurofed_common import combat, extras
from neurofed_common.errors import NeuroFedError
from neurofed_common.weights import load_weights
from neurofed_node.connectomes.features import log_edges
from neurofed_node.datasets.splits import split
from neurofed_node.worker.harmoniser import hides_everyone


def federated(sites):
    """Each site is its features and its covariates."""

    def mean(contribution, *shared):
        parts, scans = [contribution(*site, *shared) for site in sites], [len(site[0]) for site in sites]
        return {name: np.average([part[name] for part in parts], 0, scans) for name in parts[0]}

    effects = combat.effects_from(mean(combat.covariate_moments))
    return combat.Reference(effects, **mean(combat.residual_moments, effects))


def pooled(sites):
    """The slopes and the residual variance of one regression, with a column for each site."""
    features, covariates = (np.concatenate(part) for part in zip(*sites, strict=True))
    design = np.hstack([covariates, np.repeat(np.eye(len(sites)), [len(site[0]) for site in sites], 0)])
    solution = np.linalg.lstsq(design, features)[0]
    return solution[: covariates.shape[1]], (features - design @ solution).var(0)


def scanner(seed, people, mean_age, spread=1):
    """Synthetic features, which move with age by the same slopes everywhere."""
    rng, slopes = np.random.default_rng(seed), np.random.default_rng(0).normal(0, 0.1, 400)
    ages = rng.normal(mean_age, 5, (people, 1))
    return ages * slopes + rng.normal(0, 1, 400) + rng.normal(0, spread, (people, 400)), ages


def test_the_sites_shifts_and_scales_go_and_their_difference_in_age_stays():
    young, old = scanner(1, 200, 20), scanner(2, 100, 60, spread=3)
    reference = federated([young, old])
    slopes, variance = pooled([young, old])
    assert reference.effects.slopes == pytest.approx(slopes)
    assert reference.variance == pytest.approx(variance)

    after = [combat.estimate(*site, reference).apply(*site, reference.effects) for site in (young, old)]
    rests = [features - site[1] @ slopes for features, site in zip(after, (young, old), strict=True)]
    assert np.abs(rests[0].mean(0) - rests[1].mean(0)).mean() < 0.2  # it was over 1
    assert rests[1].std(0).mean() / rests[0].std(0).mean() == pytest.approx(1, abs=0.02)


def test_a_new_site_without_labels_is_not_drawn_to_the_federations_mean_age():
    reference, (features, ages) = federated([scanner(1, 300, 20), scanner(2, 300, 40)]), scanner(3, 50, 70)
    unknown, slopes = ages * np.nan, reference.effects.slopes[0]
    adjusted = combat.estimate(features, unknown, reference).apply(features, unknown, reference.effects)
    apparent = reference.effects.centre + (adjusted.mean(0) - reference.mean) @ slopes / (slopes @ slopes)
    assert apparent == pytest.approx([70], abs=3)


def test_a_constant_feature_is_left_alone_and_a_constant_covariate_has_no_effect():
    sites = [
        (np.column_stack([np.full(30, 7.0), features]), np.column_stack([ages, np.full(30, tesla)]))
        for (features, ages), tesla in ((scanner(1, 30, 20), 1.7), (scanner(2, 30, 40), 2.9))
    ]
    reference = federated(sites)
    adjusted = combat.estimate(*sites[0], reference).apply(*sites[0], reference.effects)
    assert not reference.effects.slopes[1].any()
    assert adjusted[:, 0] == pytest.approx(7)
    assert np.isfinite(adjusted).all()


@pytest.mark.parametrize(
    ("values", "scans_each", "hidden"),
    [
        ([0] * 15 + [1] * 5, 1, True),
        ([0] * 20, 1, True),
        ([0] * 16 + [1] * 4, 1, False),
        ([0] * 16 + [1] * 4, 3, False),
        (range(20, 40), 1, True),
        ([*range(20, 40), 90], 1, False),
        ([1, 2, 3, 4] + [np.nan] * 16, 1, False),
    ],
)
def test_a_covariate_that_singles_people_out_is_withheld(values, scans_each, hidden):
    people, values = np.repeat(range(len(values)), scans_each), np.repeat(np.array(values, float), scans_each)
    assert hides_everyone(values, values[:, None], people, 5) == hidden


def test_two_covariates_that_differ_in_one_person_are_withheld_together():
    first, people = np.array([0.0] * 10 + [1] * 10), np.arange(20)
    second = np.append(first[:-1], 0)
    assert hides_everyone(second, second[:, None], people, 5)
    assert not hides_everyone(second, np.column_stack([first, second]), people, 5)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Each synthetic site's scanner mixes the regions in its own way. Site b has one woman, and c is held out."""
    folder, sites = tmp_path_factory.mktemp("combat"), {}
    for index, name in enumerate("abc"):
        root = sites[name] = SyntheticPeople().write(folder / name, range(100 * index, 100 * index + 70), {"x": 14})
        mixing = np.eye(14) + np.random.default_rng(index).normal(0, 0.25, (14, 14))
        for path in root.rglob("*timeseries.tsv"):
            np.savetxt(path, np.loadtxt(path) @ mixing, "%.3f", "\t")
        people = pd.read_csv(root / "participants.tsv", sep="\t")[["participant_id", "age"]]
        people["sex"] = ["M", "F"] + ["M"] * 68 if name == "b" else ["F", "M"] * 35
        people["group"] = ["patient", "patient", "control", "control"] * 17 + ["control"] * 2
        people.to_csv(root / "participants.tsv", sep="\t", index=False)
    plan = {"name": "combat", "input": {"modality": "connectome", "atlas": "x"}, "label": "age", "model": "ridge"}
    plan["harmonise"] = {"keep": ["age", "sex", "group"], "classes": {"group": ["control", "patient"]}}
    plan |= {"test_sites": "c", "compare": ["single", "pooled", "demographics", "fine-tuned"]}
    return sites, folder / "out", neurofed.local(plan, sites, out=folder / "out", progress=False)


def test_a_run_fits_it_on_training_people_alone_and_never_on_a_lone_woman(study, tmp_path):
    (sites, out, _), tables = study, []
    for name in "ab":
        people = pd.read_csv(sites[name] / "participants.tsv", sep="\t", index_col=0)
        parts = split(list(people.index), tmp_path / "none", 5, 0, record_it=False)
        people = people[[parts[person] == "train" for person in people.index]]
        series = [np.loadtxt(next((sites[name] / person).rglob("*.tsv"))) for person in people.index]
        assert (people.sex == "F").any()
        covariates = np.column_stack([people.age, (people.sex == "M") & (name == "a"), people.group == "patient"])
        tables.append((np.stack([log_edges(np.corrcoef(one.T)) for one in series]), covariates.astype(float)))

    fitted, (slopes, variance) = extras.group(load_weights(out / "model.safetensors")[0], extras.COMBAT), pooled(tables)
    assert fitted["slopes"] == pytest.approx(slopes, abs=2e-4)  # a site stores features in half precision
    assert fitted["variance"] == pytest.approx(variance, rel=2e-3)
    assert {name for name in fitted if "/" in name} == {"a/scale", "a/offset", "b/scale", "b/offset"}


def error_against_the_site(study, name, model, data=None, **how):
    (sites, _, result) = study
    kept = pd.read_csv(site_cache(sites[name]) / "reports" / result.run / "predictions.tsv", sep="\t", index_col=0)
    made = {row.participant_id: row.prediction for row in neurofed.predict(model, data or sites[name], **how)}
    return np.abs(kept.prediction - [made[person] for person in kept.index]).max()


def test_predict_gives_what_a_known_or_a_new_site_scored_and_reads_no_label(study, tmp_path):
    sites, out, result = study
    for name, how in (("a", {"site": "a"}), ("b", {"site": "b"}), ("c", {})):
        people = pd.read_csv(shutil.copytree(sites[name], tmp_path / name) / "participants.tsv", sep="\t")
        people.assign(age=people.age[::-1].to_numpy()).to_csv(
            tmp_path / name / "participants.tsv", sep="\t", index=False
        )
        assert error_against_the_site(study, name, out, tmp_path / name, **how) < 0.01
    assert error_against_the_site(study, "a", out, site="b") > 1
    assert len(neurofed.predict(site_cache(sites["a"]) / "reports" / result.run / "fine-tuned", sites["a"])) == 70
    with pytest.raises(NeuroFedError, match='no adjustment for a site "c"'):
        neurofed.predict(out, sites["c"], site="c")
    for person in sorted((tmp_path / "c").glob("sub-*"))[4:]:
        shutil.rmtree(person)
    with pytest.raises(NeuroFedError, match="5 or more people to adjust a new site"):
        neurofed.predict(out, tmp_path / "c")


def test_the_report_says_how_the_sites_differ(study):
    sites, out, result = study
    with (out / "tables/site-differences.csv").open() as file:
        rows = {row["site"]: row for row in csv.DictReader(file)}
    ages = {name: pd.read_csv(root / "participants.tsv", sep="\t").age.to_numpy() for name, root in sites.items()}
    others, errors = (
        np.concatenate([ages["b"], ages["c"]]),
        {name: site.test.mae for name, site in result.sites.items()},
    )
    shift = (ages["a"].mean() - others.mean()) / np.sqrt((ages["a"].var() + others.var()) / 2)
    gain, worst = result.comparisons["a alone"].sites["a"].test.mae - errors["a"], max(errors, key=errors.get)

    assert float(rows["a"]["shift"]) == pytest.approx(shift, abs=1e-3)
    assert float(rows["a"]["gain"]) == pytest.approx(gain, abs=1e-3)
    assert float(rows["a"]["share_of_worst"]) == pytest.approx(errors["a"] / errors[worst], abs=1e-3)
    assert not rows["c"]["gain"]
    assert f"The error is highest at {worst}" in (out / "report.html").read_text()
