"""Strategies in a plan, at a site, and in real federations on synthetic data."""

import json
import re
import sys
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

import neurofed
from neurofed.synthetic.connectomes import SyntheticPeople
from neurofed_common import extras
from neurofed_common.errors import NeuroFedError
from neurofed_common.plan import parse_plan
from neurofed_common.tensors import Tensors
from neurofed_common.v1.task_pb2 import LabelScale, Task
from neurofed_common.weights import load_weights
from neurofed_coordinator.aggregation import advanced
from neurofed_coordinator.run_store import Checkpoint
from neurofed_coordinator.schedule import Progress
from neurofed_coordinator.strategies import strategy_for
from neurofed_node.settings import SiteSettings, parse_labels
from neurofed_node.worker.job import Job
from neurofed_node.worker.site import Site
from support.datasets import plan
from support.federation import ENVIRONMENT, Federation, wait_for

MLP = {"model": "mlp", "input": {"modality": "connectome", "atlas": "x"}}
MASKED, NOISED = {"privacy": {"secure_aggregation": True}}, {"privacy": {"epsilon": 8}}
BOLD = {"learning_rate": 1, "schedule": "constant"}  # so that the scripted updates are plausible
EXAMPLE = Path(__file__).parents[1] / "examples/strategy-plugin"


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"strategy": "fedprx"}, 'Did you mean "fedprox"'),
        ({"strategy": {"name": "fedprox", "q": 1}}, 'strategy: unknown key "q"'),
        ({"strategy": {"name": "trimmed-mean", "trim": 0.5}}, "strategy.trim: this should be less than 0.5"),
        ({"strategy": ["fedprox", "fedbn"]}, "expected one name"),
        ({"strategy": "median", **MASKED}, "secure aggregation hides"),
        ({"strategy": "qfedavg", **MASKED}, "secure aggregation hides"),
        ({"strategy": "qfedavg", **MLP, **NOISED}, "training loss"),
        ({"strategy": "median", "sites": ["a", "b", "c"], "test_sites": "c"}, "3 or more sites"),
        ({"strategy": "trimmed-mean", "min_sites": 2}, "3 or more sites"),
        ({"strategy": "fedadam", "model": "ridge"}, "no gradient steps"),
        ({"strategy": "scaffold", "protocol": "flightcase"}, "one update from every site"),
        ({"strategy": "fedbn", "model": "morphometry"}, "no layers to act on"),
        ({"strategy": "fixbn", **MLP, **NOISED}, "no layers to act on"),
        ({"strategy": "fedbn", "training": {"batch_norm": "frozen"}}, "another `training.batch_norm`"),
        ({"training": {"centre_labels": "site"}}, "needs `training.batch_norm: local`"),
        ({"harmonise": "combat"}, "takes whole scans"),
        ({"harmonise": "combat", **MLP, **NOISED}, "cannot go with `privacy`"),
        ({"harmonise": "combat", **MLP, **MASKED}, "cannot go with `privacy`"),
        ({"harmonise": {"keep": ["sex", "Sex"]}, **MLP}, "a column twice"),
        ({"harmonise": {"classes": {"group": ["a", "b"]}}, **MLP}, "is for the columns in `harmonise.keep`"),
    ],
)
def test_a_combination_that_cannot_work_is_refused_when_the_plan_is_read(keys, words):
    with pytest.raises(NeuroFedError, match=re.escape(words)):
        parse_plan(plan(**keys))


@pytest.mark.parametrize("strategy", ["q-FedAvg", "FedBN", "trimmed_mean", {"name": "plugin:x", "limit": "2"}])
def test_a_plan_travels_unchanged(strategy):
    read = parse_plan(plan(strategy=strategy, harmonise="ComBat", **MLP))
    assert parse_plan(read.model_dump_json()) == parse_plan(read.model_dump()) == read


@pytest.mark.parametrize("name", ["fedavgm", "fedadam", "fedyogi"])
def test_a_server_optimiser_never_touches_a_buffer(name):
    def model(weight, variance, batches):
        return Tensors.pack(
            {"batches": np.array(batches), "running_var": np.float32([variance]), "w": np.float32([weight])}
        )

    rule, now = strategy_for(parse_plan(plan(strategy=name)).strategy), Checkpoint(model(0, 9, 0), {})
    for mean in (model(1, 1, 5), model(2, 0.25, 10)):
        now = advanced(rule, now, mean, parameters=[2])
    arrays = now.model.arrays()
    assert (arrays["running_var"], arrays["batches"]) == (0.25, 10)
    assert arrays["w"] != 2


def test_fixbn_does_not_stop_early_before_it_has_frozen():
    progress = Progress(parse_plan(plan(strategy="fixbn", rounds=100, training={"patience": 5}))).after(1)
    while not progress.finished:
        progress = progress.after(2)
    assert progress.rounds == 55


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Two synthetic sites. The people at b are 30 years older."""
    folder = tmp_path_factory.mktemp("connectomes")
    for index, name in enumerate("ab"):
        table = (
            SyntheticPeople().write(folder / name, range(100 * index, 100 * index + 50), {"x": 12}) / "participants.tsv"
        )
        people = pd.read_csv(table, sep="\t")[["participant_id", "age"]]
        people.assign(age=people.age + 30 * index).to_csv(table, sep="\t", index=False)
    return {name: folder / name for name in "ab"}


class AtSite:
    """One real site, asked directly. With `forgets`, a new worker does each task, and does it twice."""

    def __init__(self, data, state, forgets=False, **keys):
        state.mkdir()
        self.settings = SiteSettings(
            data=data["a"], state=state, labels=parse_labels("age"), min_subjects=5, split_seed=0, in_series=True
        )
        self.plan, self.forgets = parse_plan(plan(sites=["a"], rounds=4, **MLP | keys)), forgets
        self.site = Site(self.settings)
        self.ask(prepare={})
        self.first = self.ask(initialise={})[1]

    def ask(self, model=None, **task):
        task = Task(scales=[LabelScale(mean=50, sd=9, offset=50, factor=9)], **task)
        for _ in range(1 + self.forgets):
            self.site = Site(self.settings) if self.forgets else self.site
            answer = self.site.perform(Job(self.plan, task, model, self.settings.state, lambda _: None, "run"))
        return answer

    def train(self, model, number, best=0, rate=0.01):
        return self.ask(model, train={"round": number, "learning_rate": rate, "best_round": best})


@pytest.mark.parametrize("strategy", ["fedprox", "scaffold", "qfedavg", "fedbn", "fixbn"])
def test_a_site_that_is_killed_around_every_round_and_misses_one_sends_the_same(data, tmp_path, strategy):
    digests = []
    for forgets in (False, True):
        model = (site := AtSite(data, tmp_path / str(forgets), forgets, strategy=strategy)).first
        for number in (1, 2, 4):
            model = site.train(model, number)[1]
        digests.append(model.digest)
    assert digests[0] == digests[1]


def test_a_round_that_would_reach_two_people_is_refused(data, tmp_path):
    site = AtSite(data, tmp_path / "state", strategy="scaffold", training={"steps": 1, "batch_size": 2})
    with pytest.raises(NeuroFedError, match="only 2 people"):
        site.train(site.first, 1)


def test_fedprox_keeps_a_site_nearer_to_the_shared_model(data, tmp_path):
    def travel(mu):
        site = AtSite(data, tmp_path / str(mu), strategy={"name": "fedprox", "mu": mu})
        return np.linalg.norm(site.train(site.first, 1)[1].arrays()["0.weight"] - site.first.arrays()["0.weight"])

    assert travel(100) < travel(0) / 2


def test_scaffold_steers_by_the_shared_control_and_sends_the_sites_own(data, tmp_path):
    site = AtSite(data, tmp_path / "state", strategy="scaffold")
    arrays = site.train(site.first, 1)[1].arrays()
    arrays[extras.CONTROLS + "8.bias"] += 1000
    sent = site.train(Tensors.pack(arrays), 2)[1].arrays()
    assert sent["8.bias"] - arrays["8.bias"] < -0.02
    assert 0 < abs(sent[extras.CONTROLS + "8.bias"]) <= 1  # the gradient of an absolute error


def test_qfedavg_reports_the_loss_of_the_model_that_was_sent(data, tmp_path):
    site = AtSite(data, tmp_path / "state", strategy="qfedavg")
    arrays, ages = site.first.arrays(), site.ask(prepare={})[0].cohort.labels[0]
    arrays["8.weight"][:], arrays["8.bias"][:] = 0, 10  # 140 years for everyone
    assert site.train(Tensors.pack(arrays), 1)[0].training.starting_loss == pytest.approx(
        (140 - ages.mean) / 9, abs=1e-3
    )


def test_fixbn_stops_changing_the_statistics_half_way(data, tmp_path):
    models = [(site := AtSite(data, tmp_path / "state", strategy="fixbn")).first]
    for number in (1, 2, 3):
        models.append(site.train(models[-1], number)[1])
    for name, frozen in (("1.running_mean", True), ("5.running_var", True), ("1.weight", False)):
        first, second, third = (model.arrays()[name] for model in models[1:])
        assert not np.array_equal(first, second)
        assert np.array_equal(second, third) == frozen


def test_fedbn_ignores_the_shared_layers_and_tests_with_its_own_from_the_best_round(data, tmp_path):
    site = AtSite(data, tmp_path / "state", strategy="fedbn")
    best = model = site.train(site.first, 1)[1]
    expected = site.ask(best, test={"round": 1})[0].scores
    for number in (2, 3, 4):
        model = site.train(model, number, best=1)[1]
    others = best.overlaid(Tensors.pack({name: array + 5 for name, array in best.arrays().items() if name[0] in "15"}))
    assert site.ask(others, test={"round": 1})[0].scores == expected
    assert site.ask(others, test={"round": 4})[0].scores != expected


def test_every_kind_of_state_at_a_site_survives_kills_and_the_site_keeps_its_model(federation, data, tmp_path):
    # Too few validation people to release a score, so that the model kept is the last, from after every kill.
    options = "--min-subjects=15", "--split-seed=0"
    for name, root in data.items():
        federation.start_node(name, root, *options)
    recipe = plan(sites=["a", "b"], rounds=25, strategy="scaffold", harmonise={"keep": []}, **MLP)
    recipe["training"] = {"batch_norm": "local", "centre_labels": "site", "steps": 20}
    calm = neurofed.run(recipe, out=tmp_path / "calm", state=federation.state, progress=False)
    run = neurofed.submit(recipe, state=federation.state)
    wait_for(lambda: federation.run_summary(run).rounds >= 2)
    for victim in ("a", "coordinator"):
        federation.kill(victim)
    federation.start_coordinator()
    assert federation.run_summary(run).status == "running"
    federation.start_node("a", data["a"], *options)
    shaken = neurofed.watch(run, out=tmp_path / "shaken", state=federation.state, progress=False)

    assert calm.best_round == shaken.best_round == 25
    reports = federation.folder / "a/state/reports"
    for folders in (
        (tmp_path / "calm", tmp_path / "shaken"),
        (reports / one.run / "own-model" for one in (calm, shaken)),
    ):
        first, second = (load_weights(folder / "model.safetensors").tensors for folder in folders)
        assert first.digest == second.digest
        assert not extras.group(first, extras.CONTROLS)
    kept = pd.read_csv(reports / run / "predictions.tsv", sep="\t", index_col=0).prediction
    made = {row.participant_id: row.prediction for row in neurofed.predict(reports / run / "own-model", data["a"])}
    assert [made[person] for person in kept.index] == pytest.approx(list(kept), abs=0.01)


@pytest.fixture(scope="module")
def with_plugin(tmp_path_factory):
    """The example is installed. The sites' weighted mean adds 4.6 a round, and site c waits in round 3 for a word."""
    folder = tmp_path_factory.mktemp("plugin")
    ((group, points),) = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]["entry-points"].items()
    (folder / "lab-1.dist-info").mkdir()
    (folder / "lab-1.dist-info/METADATA").write_text("Name: lab\nVersion: 1\n")
    (folder / "lab-1.dist-info/entry_points.txt").write_text(f"[{group}]\nclipped = {points['clipped']}\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(ENVIRONMENT, "PYTHONPATH", f"{ENVIRONMENT['PYTHONPATH']}:{folder}:{EXAMPLE}")
        with Federation(folder) as federation:
            for name, scans, adds in (("a", 10, 1), ("b", 30, 3), ("c", 60, 6)):
                (folder / name).mkdir()
                (folder / name / "invitation").write_text(neurofed.invite(name, state=federation.state))
                script = {"scans": scans, "adds": adds, "holds": "train 3" * (name == "c")}
                (folder / name / "script.json").write_text(json.dumps(script))
                federation.start(name, [sys.executable, "-m", "support.drifting", folder / name])
            federation.wait_online(*"abc")
            yield federation


def test_a_plugins_state_survives_the_coordinators_death_and_no_round_is_done_again(with_plugin, tmp_path):
    strategy = {"name": "plugin:clipped", "limit": str(2 * 6**0.5)}  # so that each of the six weights moves by 2
    run = neurofed.submit(plan(rounds=4, strategy=strategy, training=BOLD), state=with_plugin.state)
    wait_for(lambda: "train 3" in with_plugin.tasks_done("c", "test"))
    with_plugin.kill("coordinator")
    (with_plugin.folder / "c/go").touch()
    with_plugin.start_coordinator()
    neurofed.watch(run, out=tmp_path, state=with_plugin.state, progress=False)

    model = load_file(tmp_path / "model.safetensors")
    assert model.keys() == {"weight", "wide", "batches", "constant"}
    assert model["weight"][0, 0] == pytest.approx(2 + 3 + 3.5 + 3.75)
    assert model["wide"][0] == pytest.approx(-1 + 4 * 4.6)
    assert sum("train" in task for task in with_plugin.tasks_done("c", "test")) == 4


def test_a_run_by_the_median_follows_the_middle_site(with_plugin, tmp_path):
    with_plugin.train(tmp_path, name="median", strategy="median", training=BOLD)
    assert load_file(tmp_path / "model.safetensors")["weight"][0, 0] == 2 * 3
    assert "coordinate-wise median" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("strategy", "words"),
    [
        ("plugin:absent", "there are: clipped"),
        ({"name": "plugin:clipped", "limt": 1}, 'no setting "limt". It has: limit, momentum'),
        ({"name": "plugin:clipped", "limit": "wide"}, "`strategy.limit`: Input should be a valid number"),
        ({"name": "plugin:clipped", "limit": 0}, "limit must be above 0"),
        ({"name": "plugin:clipped", "momentum": 1e300}, 'unusable model: tensor "weight" has a non-finite value'),
    ],
)
def test_a_plugin_that_cannot_work_ends_the_run_with_the_reason(with_plugin, tmp_path, strategy, words):
    with pytest.raises(NeuroFedError, match=re.escape(words)):
        with_plugin.train(tmp_path, name="faulty", strategy=strategy, training=BOLD)
