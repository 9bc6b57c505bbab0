"""Meta-matching: its methods against scikit-learn, what a fit may see, and the commands. The people are synthetic."""

import json
import shutil

import numpy as np
import pytest
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import ElasticNet, Ridge
from sklearn.svm import SVR

import neurofed
from neurofed.synthetic.connectomes import SyntheticPeople
from neurofed_node.matching import methods
from neurofed_node.matching.choice import fit_methods, folds_of
from neurofed_node.matching.methods import METHODS, PENALTIES, Labelled
from neurofed_node.matching.study import Study, Tail, through
from neurofed_node.matching.sweep import one_draw
from support.datasets import plan, write_site
from support.federation import cli

KNOWN, QUERY = np.arange(30), np.arange(30, 150)


def study_and_label(seed=0):
    """Three factors show in a source network's outputs, and faintly in the own features. The label follows two."""
    rng = np.random.default_rng(seed)
    factors = rng.normal(size=(150, 3))
    hidden = factors @ rng.normal(size=(3, 10)) + rng.normal(size=(150, 10))
    layers = [(rng.normal(0, 0.3, (10, 8)), np.ones(8)), (rng.normal(0, 0.3, (8, 40)), np.zeros(40))]
    own = (0.2 * factors @ rng.normal(size=(3, 120)) + rng.normal(2, 1, (150, 120))).astype(np.float32)
    study = Study(through(layers, hidden), own, [range(40)], [Tail(hidden, layers, range(40))])
    return study, 50 + 10 * (factors[:, 0] - factors[:, 1] + rng.normal(0, 0.5, 150))


@pytest.fixture
def given():
    study, label = study_and_label()
    return Labelled(study, KNOWN, (label[KNOWN] - label[KNOWN].mean()) / label[KNOWN].std(), 30)


def test_stacking_is_scikit_learns_kernel_ridge_on_the_correlation_of_the_best_outputs(given):
    best = np.argsort(-np.abs(np.corrcoef(given.outputs.T, given.label)[-1, :-1]))[:30]
    for method, features in ((methods.stacking, given.study.outputs[:, best]), (methods.kernel_ridge, given.study.own)):
        kernel, found = np.corrcoef(features), method(given).predict(given.study, QUERY)
        for index, penalty in enumerate(PENALTIES):
            expected = KernelRidge(penalty, kernel="precomputed").fit(kernel[:30, :30], given.label)
            np.testing.assert_allclose(found[:, index], expected.predict(kernel[30:, :30]), atol=1e-4)


def test_the_classical_methods_are_scikit_learns(given):
    own = given.study.own.astype(float)
    own -= own[KNOWN].mean(0)
    scaled, strongest = own / np.sqrt(own[KNOWN].var(0).sum()), 2 * np.abs(given.label @ own[KNOWN]).max() / 30
    spread = own[KNOWN].std()
    for method, index, expected, features in (
        (methods.ridge, 6, Ridge(PENALTIES[6]), scaled),
        (methods.svr, 1, SVR(kernel="linear"), scaled),
        (methods.elastic_net, 2, ElasticNet(strongest / spread * 10**-0.7), own / spread),
    ):
        found = method(given).predict(given.study, QUERY)[:, index]
        np.testing.assert_allclose(
            found, expected.fit(features[KNOWN], given.label).predict(features[QUERY]), atol=0.05
        )


def test_basic_matching_takes_the_sign_too_and_fine_tuning_moves_on_from_it(given):
    mirrored = Labelled(given.study, KNOWN, -given.outputs[:, 7], 30)
    np.testing.assert_allclose(
        methods.basic(mirrored).predict(given.study, QUERY)[:, 0], -given.study.outputs[QUERY, 7]
    )
    assert methods.fine_tuning(mirrored).tail is None, "nothing can improve on it, so it stands"

    study, label = study_and_label()
    many = Labelled(study, np.arange(100), (label[:100] - 50) / 15, 100)
    errors = [
        np.square(m(many).predict(study, np.arange(100, 150))[:, 0] - (label[100:] - 50) / 15).mean()
        for m in (methods.fine_tuning, methods.basic)
    ]
    assert errors[0] < errors[1]


def test_no_query_persons_label_or_scan_reaches_a_fit():
    study, label = study_and_label()
    other, _ = study_and_label(seed=1)

    def swapped(own, foreign):
        return np.concatenate([own[:31], 5 * foreign[31:] + 3])

    tail = study.tails[0]._replace(inputs=swapped(study.tails[0].inputs, other.tails[0].inputs))
    changed = Study(swapped(study.outputs, other.outputs), swapped(study.own, other.own), study.sources, [tail])
    before, after = (fit_methods(one, KNOWN, label[KNOWN], KNOWN) for one in (study, changed))
    for name in METHODS:
        np.testing.assert_allclose(
            before[name].rule.predict(study, QUERY[:1]), after[name].rule.predict(changed, QUERY[:1])
        )
        np.testing.assert_allclose(
            after[name].rule.detached(changed).predict(changed, QUERY),
            after[name].rule.predict(changed, QUERY),
            rtol=1e-3,
        )

    # In a sweep, turning the query's labels over turns each r over, and does nothing else.
    everyone, flipped = np.arange(150), label.copy()
    flipped[np.random.default_rng([20, 0]).permutation(150)[20:]] *= -1
    rs = [[trial.r for trial in one_draw(study, everyone, values, 20, 0)] for values in (label, flipped)]
    np.testing.assert_allclose(rs[0], np.negative(rs[1]), atol=1e-9)


def test_true_labels_are_matched_and_shuffled_ones_give_chance():
    study, label = study_and_label()

    def mean_rs(shuffle):
        draws = [one_draw(study, np.arange(150), shuffle(np.random.default_rng(n)), 20, n) for n in range(20)]
        return {trials[0].method: np.mean([trial.r for trial in trials]) for trials in zip(*draws, strict=True)}

    true = mean_rs(lambda _: label)
    assert min(true["default"], true["multilayer"]) > max(true[name] for name in methods.CLASSICAL) > 0.2
    assert max(map(abs, mean_rs(lambda rng: rng.permutation(label)).values())) < 0.07


def test_one_persons_scans_share_a_fold():
    folds = folds_of(np.arange(40) // 2)
    assert (folds[::2] == folds[1::2]).all()
    assert np.bincount(folds).tolist() == [8] * 5


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """A source in a coarse atlas that knows 24 phenotypes, with gaps. The study is in a finer one, and has ages."""
    folder, people = tmp_path_factory.mktemp("matching"), SyntheticPeople()
    people.write(folder / "reference", range(30), {"coarse": 21, "fine": 30})
    people.write(folder / "source", range(1000, 1700), {"coarse": 21})
    for name, numbers in (("study", range(100, 160)), ("new", range(200, 300))):
        people.write(folder / name, numbers, {"fine": 30})
    neurofed.atlas.fit(folder / "reference", source="fine", target="coarse", out=folder / "back.map")
    labels, how = [f"p{n:02}" for n in range(1, 25)], {"sites": {"a": folder / "source"}, "progress": False}
    for model in ("ridge", "mlp"):
        recipe = plan(
            name=model, input={"modality": "connectome", "atlas": "coarse"}, label=labels, model=model, rounds=1
        )
        neurofed.local(recipe | {"training": {"steps": 300}}, out=folder / model, **how)
    return folder


def ages(root):
    return np.loadtxt(root / "participants.tsv", skiprows=1, usecols=1)


@pytest.mark.parametrize("method", ["auto", "fine-tuning", "kernel-ridge"])
def test_a_matched_model_stands_alone_and_predicts_new_people(world, tmp_path, method):
    sources = [shutil.copytree(world / name, tmp_path / name) for name in ("mlp", "ridge")[: 1 + (method == "auto")]]
    result = neurofed.match(
        sources, world / "study", label="age", maps=[world / "back.map"], method=method, out=tmp_path / "out"
    )
    for source in sources:
        shutil.rmtree(source)

    predicted = [row.prediction for row in neurofed.predict(tmp_path / "out", world / "new")]
    assert np.corrcoef(predicted, ages(world / "new"))[0, 1] > (0.55 if method == "auto" else 0.2)
    assert np.mean(predicted) == pytest.approx(50, abs=5)
    assert result.own_share + sum(one.share for one in result.leans_on) == pytest.approx(1, abs=0.03)
    assert (result.own_share == 1) == (method == "kernel-ridge")


def test_the_command_says_what_it_leans_on_and_how_far_to_trust_it(world, tmp_path):
    study = shutil.copytree(world / "study", tmp_path / "study")
    noise = np.random.default_rng(0).normal(size=60)
    rows = [f"sub-{100 + i:05}\t{age}\t{noise[i]}\t7\t{i if i < 9 else 'n/a'}\n" for i, age in enumerate(ages(study))]
    (study / "participants.tsv").write_text("participant_id\tage\tnoise\tsame\tfew\n" + "".join(rows))
    done = cli("match", world / "ridge", study, "--map", world / "back.map", "--label=age", "--out", tmp_path / "age")
    assert "It beats guessing the mean" in done.stdout, done.stderr
    assert "It leans on: p" in done.stdout

    how = {"maps": [world / "back.map"], "out": tmp_path / "out"}
    for label, message in (("same", "Everyone has the same"), ("few", "Only 9 people")):
        with pytest.raises(neurofed.NeuroFedError, match=message):
            neurofed.match(world / "ridge", study, label=label, **how)
    with pytest.raises(neurofed.NeuroFedError, match="no map from fine to coarse"):
        neurofed.match(world / "ridge", study, label="age", out=tmp_path / "out")
    assert "Do not" in neurofed.match(world / "ridge", study, label="noise", **how).trust.verdict


def test_a_sweep_has_each_k_that_the_study_allows(world, tmp_path):
    neurofed.match_sweep(
        world / "ridge", world / "new", label="age", maps=[world / "back.map"], draws=8, out=tmp_path, progress=False
    )

    cells = json.loads((tmp_path / "result.json").read_text())["cells"]
    assert [cell["k"] for cell in cells] == [10, 20, 50]
    assert cells[1]["r"]["stacking"] > cells[1]["r"][cells[1]["best_classical"]]
    assert "synthetic data" in (tmp_path / "sweep.svg").read_text()


def test_a_t1w_model_is_a_source_too(tmp_path):
    write_site(tmp_path / "source", 40)
    scores = {person: 100 - age for person, age in write_site(tmp_path / "study", 12, seed=1).items()}
    (tmp_path / "study/participants.tsv").write_text(
        "participant_id\tscore\n" + "".join(f"{p}\t{s}\n" for p, s in scores.items())
    )
    neurofed.local(plan(rounds=8), {"a": tmp_path / "source"}, out=tmp_path / "age", progress=False)
    result = neurofed.match(tmp_path / "age", tmp_path / "study", label="score", method="basic", out=tmp_path / "out")

    assert (result.leans_on[0].output, result.leans_on[0].r < -0.8) == ("age", True)
    predicted = [row.prediction for row in neurofed.predict(tmp_path / "out", tmp_path / "study")]
    assert np.corrcoef(predicted, list(scores.values()))[0, 1] > 0.8
