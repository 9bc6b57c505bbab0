"""Transfer, comparisons, classes, plugins and the way over from FLightcase, through real federations."""

import csv
import json
from functools import partial

import numpy as np
import pytest
import torch
import yaml
from safetensors.numpy import load_file
from sklearn import metrics

import neurofed
from neurofed.foreign_weights import read_foreign_weights
from neurofed_common.plan import load_plan
from neurofed_common.weights import load_weights
from neurofed_node.models.sfcn import sfcn
from support.datasets import plan, write_site
from support.federation import ENVIRONMENT, Federation, cli, wait_for

PLUGIN = """
from torch import nn

def build(channels, outputs, shape):
    return nn.Sequential(nn.AvgPool3d(2), nn.Flatten(), nn.Linear(channels * (shape[0] // 2) ** 3, outputs))
"""


def read_table(path, delimiter="\t"):
    with path.open() as file:
        return list(csv.DictReader(file, delimiter=delimiter))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Two sites, with a score that falls with age and has gaps, and a group that each spells its own way."""
    folder = tmp_path_factory.mktemp("data")
    for seed, (name, spellings) in enumerate({"a": ("young", "old"), "b": ("Y", "O")}.items()):
        rows = [
            f"{person}\t{age}\t{'FM'[index % 2]}\t{100 - age if index % 5 else 'n/a'}\t{spellings[int(age > 50)]}\n"
            for index, (person, age) in enumerate(write_site(folder / name, 90, seed).items())
        ]
        (folder / name / "participants.tsv").write_text("participant_id\tage\tsex\tscore\tgroup\n" + "".join(rows))
    return {name: folder / name for name in "ab"}


@pytest.fixture(scope="module")
def live(tmp_path_factory, data):
    """Real nodes, with a lab's plugin installed, after a run that learnt age."""
    folder = tmp_path_factory.mktemp("live")
    (folder / "lab_net.py").write_text(PLUGIN)
    (folder / "lab_net-1.dist-info").mkdir()
    (folder / "lab_net-1.dist-info/METADATA").write_text("Name: lab_net\nVersion: 1\n")
    (folder / "lab_net-1.dist-info/entry_points.txt").write_text("[neurofed.models]\nlab = lab_net:build\n")
    with pytest.MonkeyPatch.context() as patch, Federation(folder) as federation:
        patch.setitem(ENVIRONMENT, "PYTHONPATH", f"{ENVIRONMENT['PYTHONPATH']}:{folder}")
        for name, root in data.items():
            federation.start_node(name, root, "--labels=age,sex,score,group", "--split-seed=0")
        federation.wait_online("a", "b")
        federation.aged = federation.train(folder / "age", name="age", rounds=10)
        yield federation


def site_report(live, site, result):
    return live.folder / site / "state/reports" / result.run


def kept_at(live, sites, result):
    return [row for site in sites for row in read_table(site_report(live, site, result) / "predictions.tsv")]


def test_each_site_keeps_its_own_predictions_and_they_give_the_released_figures(live):
    rows = kept_at(live, "ab", live.aged)
    truth, guess = (np.array([float(row[column]) for row in rows]) for column in ("age", "prediction"))

    assert (live.aged.test.n, live.aged.test.mae) == (len(rows), pytest.approx(np.abs(truth - guess).mean(), abs=0.01))
    page = (site_report(live, "a", live.aged) / "report.html").read_text()
    assert rows[0]["participant_id"] in page
    assert "Predicted age" in page


def test_shallow_transfer_sends_only_a_new_head_and_leaves_the_backbone_bit_for_bit(live, data, tmp_path):
    recipe = {"label": "score", "init": "age", "transfer": "shallow", "training": {"learning_rate": 0.03}}
    result = live.train(tmp_path, rounds=20, **recipe)

    before, after = (load_file(folder / "model.safetensors") for folder in (live.folder / "age", tmp_path))
    assert {name for name in before if before[name].tobytes() != after[name].tobytes()} == {"21.bias", "21.weight"}
    assert result.traffic.bytes_up == 65 * 4 * (1 + 2 * result.rounds)
    assert result.test.mae < result.test.baseline_mae / 2
    own = {row["participant_id"]: float(row["prediction"]) for row in kept_at(live, "a", result)}
    assert own.keys() < {row["participant_id"] for row in kept_at(live, "a", live.aged)}, "test people stay so"
    again = {row.participant_id: row.prediction for row in neurofed.predict(tmp_path, data["a"])}
    assert {person: again[person] for person in own} == pytest.approx(own, abs=1e-3)
    assert load_file(load_plan(tmp_path / "plan.yaml").init).keys() == before.keys()


def test_the_same_label_keeps_its_head_and_a_site_can_fine_tune_and_keep_the_model(live, data, tmp_path):
    recipe = {"init": str(live.folder / "age"), "transfer": "shallow", "training": {"learning_rate": 1e-9}}
    result = live.train(tmp_path, rounds=1, compare="fine-tuned", **recipe)

    assert result.test.mae == pytest.approx(live.aged.test.mae, abs=0.01)
    assert result.comparisons["fine-tuned at a"].test.n == result.sites["a"].test.n
    assert len(neurofed.predict(site_report(live, "a", result) / "fine-tuned", data["a"])) == 90
    with pytest.raises(neurofed.NeuroFedError, match='trained at "b"'):
        live.train(tmp_path / "leak", init="age", test_sites=["b"])


def test_flightcases_weights_and_protocol_run_through_the_same_loop(live, tmp_path):
    torch.save({f"module.{name}": value for name, value in sfcn(1, 1).state_dict().items()}, tmp_path / "theirs.pt")
    recipe = {"protocol": "flightcase", "init": str(tmp_path / "theirs.pt"), "training": {"resamples": 2}}
    result = live.train(tmp_path / "run", **recipe)

    assert result.test.mae > 2 * result.test.baseline_mae, "with raw labels, two rounds do not even reach the mean"
    assert load_weights(tmp_path / "run/model.safetensors").notes["label_sd"] == 1
    assert "over its 2 resamples" in (tmp_path / "run/report.html").read_text()
    torch.save(sfcn(2, 1).state_dict(), tmp_path / "theirs.pt")
    with pytest.raises(neurofed.NeuroFedError, match="cannot fit the weights"):
        live.train(tmp_path / "other", **recipe)


def test_a_pickle_that_would_run_code_is_refused(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save({"weight": Trap()}, tmp_path / "trap.pt")
    with pytest.raises(neurofed.NeuroFedError, match="not a plain state dict"):
        read_foreign_weights(tmp_path / "trap.pt")
    assert not (tmp_path / "ran").exists()


def test_a_plugin_learns_classes_and_a_number_with_gaps_together(live, tmp_path):
    keys = {"label": ["group", "score"], "classes": {"group": ["young|y", "old|o"]}, "rounds": 30}
    keys |= {"model": "plugin:lab", "training": {"learning_rate": 0.01, "augment": False}}
    run = neurofed.submit(plan(**keys), state=live.state)
    for state in (live.folder / site / "state" for site in "ab"):
        neurofed.approve(wait_for(partial(neurofed.approve, state=state))[0].digest, state=state)
    result = neurofed.watch(run, out=tmp_path, state=live.state, progress=False)

    rows = kept_at(live, "ab", result)
    truth, chances = [row["group"] == "old" for row in rows], [float(row["probability:group:old"]) for row in rows]
    assert result.test.auc == pytest.approx(metrics.roc_auc_score(truth, chances), abs=0.03)
    assert min(result.test.auc, result.labels["score"].pearson_r) > 0.9
    assert result.labels["score"].n == sum(row["score"] != "n/a" for row in rows) < result.test.n
    with pytest.raises(neurofed.NeuroFedError, match="install its plugin"):
        live.train(tmp_path / "other", model="plugin:absent")


def test_local_compares_on_identical_splits_and_writes_the_tables(data, tmp_path):
    (tmp_path / "plan.yaml").write_text(yaml.safe_dump(plan(model="ridge", label="score", compare="demographics")))
    sites = [f"--site={name}={root}" for name, root in data.items()]
    done = cli("local", "plan.yaml", *sites, "--out=run", "--compare=pooled,single", "--split-seed=3", cwd=tmp_path)
    assert done.returncode == 0, done.stderr

    rows = [row for row in read_table(tmp_path / "run/tables/test-results.csv", ",") if row["site"] == "All sites"]
    assert [row["model"] for row in rows] == ["federated", "demographics", "pooled", "a alone", "b alone"]
    assert len({(row["n"], row["baseline_mae"]) for row in rows}) == 1
    assert all(float(row["mae"]) < float(row["baseline_mae"]) / 4 for row in rows)
    assert float(rows[1]["mae"]) < 0.1, "the score is 100 less the age"
    figures = {path.stem for path in tmp_path.glob("run/figures/*.svg")}
    assert figures == {"participant-flow", "learning-curves", "test-results", "bias", "comparisons", "site-differences"}
    assert read_table(tmp_path / "run/tables/participant-flow.csv", ",")[-1]["no_label"] == "36"


def test_local_transfer_cannot_redraw_the_split(data, tmp_path):
    how = {"sites": {"a": data["a"]}, "progress": False}
    first = neurofed.local(plan(model="morphometry"), out=tmp_path / "first", split_seed=5, **how)
    again = plan(model="morphometry", init=str(tmp_path / "first"))
    with pytest.raises(neurofed.NeuroFedError, match="trained with --split-seed 5"):
        neurofed.local(again, out=tmp_path / "again", split_seed=0, **how)
    assert neurofed.local(again, out=tmp_path / "again", **how).test.baseline_mae == first.test.baseline_mae


def test_flightcases_settings_become_a_plan_and_node_options_without_their_passwords(data, tmp_path):
    settings = {
        "plan": {"n_rounds": 50, "lr": 0.002, "pat_lr_red": 4, "pat_stop": 10, "lr_reduce_factor": 0.1, "n_splits": 3}
        | {"n_clients_set": 1, "modalities_to_include": {"anat": ["T1w.nii.gz", "FLAIR.nii.gz"]}},
        "client": {"client_name": "ghent", "bids_root_path": str(data["a"]), "workspace_path_client": str(tmp_path)}
        | {"colnames_dict": {"id": "participant_id", "label": "score"}, "batch_size": 8, "password_dl_ul": "hunter2"},
        "server": {"expected_clients": ["ghent", "prague"], "initial_state_dict_path": None},
    }
    for name, content in settings.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    options = "--client=client.json", "--server=server.json", "--label=sdmt", "--out=new"
    assert cli("from-flightcase", "plan.json", *options, cwd=tmp_path).returncode == 0

    made = load_plan(tmp_path / "new/plan.yaml")
    assert (made.rounds, made.label, made.input.modality) == (50, ("sdmt",), ("T1w", "FLAIR"))
    recipe = {"learning_rate": 0.002, "plateau_rounds": 4, "resamples": 3, "averaged_share": 0.5, "batch_size": 8}
    assert recipe.items() <= made.training.model_dump().items()
    assert "hunter2" not in "".join(path.read_text() for path in tmp_path.glob("new/*"))
    started = cli("node", "--config", tmp_path / "new/node-ghent.yaml").stderr
    assert '72 of 90 scans have "sdmt"' in started
    assert "--invite" in started
