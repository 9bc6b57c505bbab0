"""Atlas maps, and federations whose sites have different atlases. The connectomes are synthetic."""

import csv
import json

import nibabel as nib
import numpy as np
import ot
import pytest
from sklearn.linear_model import Ridge

import neurofed
from neurofed.synthetic.connectomes import SyntheticPeople
from neurofed_common.plan import load_plan
from neurofed_node.connectomes import regression, transport
from neurofed_node.connectomes.atlas_map import AtlasMap
from neurofed_node.connectomes.features import edges
from neurofed_node.connectomes.tables import read_table
from support.federation import Federation, cli

ATLASES = {"coarse": 21, "medium": 30, "fine": 40}


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """A site for each atlas, a reference cohort with all three, and maps to `medium`."""
    folder, people = tmp_path_factory.mktemp("world"), SyntheticPeople()
    people.write(folder / "reference", range(60), ATLASES)
    for index, (name, regions) in enumerate(ATLASES.items(), start=1):
        people.write(folder / name, range(1000 * index, 1000 * index + 150), {name: regions})
    for source in ("coarse", "fine"):
        neurofed.atlas.fit(folder / "reference", source=source, target="medium", out=folder / f"{source}.map")
    return folder


def series_file(world, site, person, atlas):
    return world / site / person / "func" / f"{person}_task-rest_atlas-{atlas}_timeseries.tsv"


def test_the_mean_transport_plan_is_pots():
    rng = np.random.default_rng(0)
    cost, sources, targets = rng.random((9, 14)), rng.dirichlet(np.ones(9), 6), rng.dirichlet(np.ones(14), 6)
    plans = [
        ot.sinkhorn(a, b, cost, 0.02, numItermax=10**5, stopThr=1e-12) for a, b in zip(sources, targets, strict=True)
    ]
    np.testing.assert_allclose(transport.mean_plan(sources, targets, cost, 0.02), np.mean(plans, 0), atol=2e-4)


def test_regression_weights_are_scikit_learns_ridge():
    rng = np.random.default_rng(0)
    source = rng.normal(size=(300, 6))
    target = source @ rng.normal(size=(6, 4)) + rng.normal(size=(300, 4))
    arrays = regression.fit_regression(list(zip(np.split(source, 3), np.split(target, 3), strict=True)))
    expected = Ridge(0.03 * 300, fit_intercept=False).fit(source, target)
    np.testing.assert_allclose(arrays["weights"], expected.coef_.T, atol=1e-5)
    residuals = target - expected.predict(source)
    np.testing.assert_allclose(arrays["residual"], residuals.T @ residuals / 300, atol=1e-5)


def test_the_default_map_beats_transport_and_apply_gives_a_new_persons_connectome(world, tmp_path):
    published = neurofed.atlas.fit(
        world / "reference", source="fine", target="medium", method="transport", out=tmp_path / "t.map"
    )
    own = json.loads(cli("atlas", "show", world / "fine.map", "--json").stdout)
    assert own["quality"]["people"] == 12
    assert own["quality"]["individual_r"] > published.quality.individual_r > 0.4

    SyntheticPeople().write(tmp_path / "new", [9000], ATLASES)
    given, true = (series_file(tmp_path, "new", "sub-09000", atlas) for atlas in ("fine", "medium"))
    assert cli("atlas", "apply", world / "fine.map", given, "--out", tmp_path / "series.tsv").returncode == 0
    np.savetxt(tmp_path / "matrix.txt", np.corrcoef(read_table(given).values.T))
    neurofed.atlas.apply(world / "fine.map", tmp_path / "matrix.txt", out=tmp_path / "matrix.tsv")
    from_series, from_matrix = (
        read_table(tmp_path / f"{name}.tsv", square=True).values for name in ("series", "matrix")
    )
    np.testing.assert_allclose(from_series, from_matrix, atol=1e-5)
    assert np.corrcoef(edges(from_series), edges(np.corrcoef(read_table(true).values.T)))[0, 1] > 0.9


def test_apply_refuses_a_cut_matrix_another_atlas_and_the_users_own_file(world, tmp_path):
    series = series_file(world, "coarse", "sub-01000", "coarse")
    np.savetxt(tmp_path / "cut.csv", np.corrcoef(read_table(series).values.T)[:15])
    for name, given, out, message in (
        ("coarse", tmp_path / "cut.csv", tmp_path / "out.tsv", "not a square matrix"),
        ("fine", series, tmp_path / "out.tsv", "is in coarse, and the map is from fine"),
        ("coarse", series, world / "coarse/participants.tsv", "is not a connectome"),
    ):
        with pytest.raises(neurofed.NeuroFedError, match=message):
            neurofed.atlas.apply(world / f"{name}.map", given, out=out)


def test_overlap_shares_out_each_target_region_and_maps_structural_connectomes(tmp_path):
    for name, labels, size in (("a", [1, 1, 2, 2, 3, 3, 0, 0], 6.0), ("b", [0, 0, 0, 0, *[10] * 9, *[20] * 3], 3.0)):
        affine = nib.affines.from_matvec(np.diag([size, 8, 8]), (size / 2, 0, 0))
        volume = np.pad(
            np.array(labels if name == "a" else labels[4:] + labels[:4], np.int16)[:, None, None],
            ((0, 0), (2, 3), (2, 3)),
        )
        nib.save(nib.Nifti1Image(volume, affine), tmp_path / f"{name}.nii")
    neurofed.atlas.fit(
        source="a",
        target="b",
        method="overlap",
        volumes=(tmp_path / "a.nii", tmp_path / "b.nii"),
        out=tmp_path / "m.map",
    )

    made = AtlasMap.load(tmp_path / "m.map")
    assert made.notes.target_regions == ("10", "20")
    np.testing.assert_allclose(made.arrays["weights"], [[4 / 9, 0], [4 / 9, 0], [1 / 9, 1]], atol=1e-6)
    np.savetxt(tmp_path / "counts.txt", [[0, 5, 90], [5, 0, 45], [90, 45, 0]])
    neurofed.atlas.apply(tmp_path / "m.map", tmp_path / "counts.txt", out=tmp_path / "out.tsv", structural=True)
    np.testing.assert_allclose(read_table(tmp_path / "out.tsv", square=True).values, [[0, 60], [60, 0]], atol=1e-4)


def test_published_maps_import(tmp_path):
    plan = np.random.default_rng(0).random((5, 3))
    np.savez(tmp_path / "flecha.npz", Trans=plan)
    (tmp_path / "carot.csv").write_text(
        ",0,1,2\n" + "".join(f"{i},{','.join(map(str, row))}\n" for i, row in enumerate(plan))
    )
    for name in ("flecha.npz", "carot.csv"):
        neurofed.atlas.import_map(tmp_path / name, source="a", target="b", out=tmp_path / "m.map")
        np.testing.assert_allclose(AtlasMap.load(tmp_path / "m.map").arrays["weights"], plan / plan.sum(0), atol=1e-6)
    with pytest.raises(neurofed.NeuroFedError, match="is not an atlas map"):
        neurofed.atlas.import_map(tmp_path / "flecha.npz", source="a", target="b", out=tmp_path / "carot.csv")


@pytest.fixture(scope="module")
def live(world):
    (world / "live").mkdir()
    with Federation(world / "live") as federation:
        for name in ATLASES:
            federation.start_node(name, world / name, "--split-seed=0")
        federation.wait_online(*ATLASES)
        yield federation


def connectomes(world, *sources):
    return {"modality": "connectome", "atlas": "medium", "maps": [str(world / f"{name}.map") for name in sources]}


@pytest.mark.parametrize(("model", "rounds"), [("ridge", 5), ("mlp", 25)])
def test_sites_in_three_atlases_learn_together_and_predict_takes_any_of_them(world, live, tmp_path, model, rounds):
    recipe = {
        "input": connectomes(world, "coarse", "fine"),
        "test_sites": "medium",
        "training": {"learning_rate": 0.003},
    }
    result = live.train(tmp_path, model=model, rounds=rounds, **recipe)

    assert result.sites["medium"].test.pearson_r > 0.5
    assert "Predictive edges" in (tmp_path / "report.html").read_text()
    assert [neurofed.atlas.show(path).source for path in load_plan(tmp_path / "plan.yaml").maps] == ["coarse", "fine"]
    with (live.folder / "coarse/state/reports" / result.run / "predictions.tsv").open() as file:
        own = {row["participant_id"]: float(row["prediction"]) for row in csv.DictReader(file, delimiter="\t")}
    again = {row.participant_id: row.prediction for row in neurofed.predict(tmp_path, world / "coarse")}
    assert {person: again[person] for person in own} == pytest.approx(own, abs=1e-3)


def test_a_missing_or_wrong_map_stops_the_run_and_says_which_is_needed(world, live, tmp_path):
    SyntheticPeople().write(tmp_path / "other", range(12), {"fine": 41, "medium": 30})
    neurofed.atlas.fit(tmp_path / "other", source="fine", target="medium", out=world / "wrong.map")
    neurofed.atlas.fit(world / "reference", source="medium", target="fine", out=world / "backwards.map")
    for maps, message in (
        (["coarse"], 'Site "fine" has connectomes in fine, .* no map from fine to medium'),
        (["coarse", "wrong"], 'at site "fine" is not .* 40 regions where 41 are expected'),
        (["coarse", "backwards"], "--source fine --target medium"),
    ):
        with pytest.raises(neurofed.NeuroFedError, match=message):
            live.train(tmp_path / "run", input=connectomes(world, *maps), model="ridge")
    assert not (tmp_path / "run").exists()


def test_the_experiment_runs_over_a_real_federation_and_leaves_the_reference_out(world, tmp_path):
    SyntheticPeople().write(tmp_path / "everyone", range(300), ATLASES)
    options = "--label=age", "--deals=6", "--targets=medium", "--ceiling", "--reference", world / "reference"
    done = cli("atlas", "experiment", tmp_path / "everyone", *options, "--out", tmp_path / "out")
    assert done.returncode == 0, done.stderr

    outcome = json.loads((tmp_path / "out/result.json").read_text())
    medians = {name: model["medians"]["pearson_r"] for name, model in outcome["targets"]["medium"].items()}
    assert (outcome["people"], outcome["synthetic"]) == (240, True)
    assert medians["federated"] > max(medians["coarse alone"], medians["fine alone"])
    assert medians["federated"] == pytest.approx(medians["ceiling"], abs=0.08)
    with (tmp_path / "out/deals.csv").open() as file:
        assert len({row["mae"] for row in csv.DictReader(file) if row["model"] == "federated"}) == 6
