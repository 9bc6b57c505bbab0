"""The coordinator's rounds, over real processes and mutual TLS, with scripted sites."""

import csv
import itertools
import json
import signal
import subprocess
import urllib.error

import numpy as np
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families
from safetensors.numpy import load_file

import neurofed
from support.datasets import plan
from support.federation import ENVIRONMENT, NEUROFED, cli, wait_for
from support.scripted import HUGE_COUNTER, first_weights


def test_the_aggregate_is_the_weighted_mean_with_integers_intact(scripted, tmp_path):
    result = scripted.train(tmp_path, rounds=1)

    model = load_file(tmp_path / "model.safetensors")
    np.testing.assert_array_equal(model["weight"], np.float32([[4.6, 5.6, 6.6], [7.6, 8.6, 9.6]]))
    np.testing.assert_allclose(model["wide"], first_weights()["wide"] + 4.6, rtol=2e-7)
    assert (model["batches"].dtype, model["batches"].shape, model["batches"]) == (np.int64, (), 5)
    assert model["constant"].tolist() == [HUGE_COUNTER]
    size = sum(array.nbytes for array in model.values())
    # Up: the first weights and three updates. Down: two models to each site, the second of them only once.
    assert (result.traffic.bytes_up, result.traffic.bytes_down) == (4 * size, 6 * size)


def test_training_stops_early_and_the_best_model_is_the_one_tested(scripted, tmp_path):
    result = scripted.train(tmp_path, name="dip", rounds=20, training={"patience": 3})

    assert (result.status, result.rounds, result.best_round) == ("completed", 5, 2)
    assert load_file(tmp_path / "model.safetensors")["weight"][0, 0] == pytest.approx(9.2)
    assert (result.test.n, result.test.mae) == (100, pytest.approx(0.8))
    with (tmp_path / "history.csv").open() as file:
        assert [float(row["validation_mae"]) for row in csv.DictReader(file)] == [5.4, 0.8, 3.8, 8.4, 13]
    assert {path.stem for path in scripted.state.glob(f"checkpoints/{result.run}*")} == {f"{result.run}.0.2"}
    assert not list(scripted.state.glob("spool/*"))
    wait_for(lambda: not list(scripted.folder.glob("a/state/runs/*")))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("nan", 'tensor "wide" has a non-finite value'),
        ("infinity", 'tensor "weight" has a non-finite value'),
        ("shape", 'tensor "weight" has shape (1,), not (2, 3)'),
        ("dtype", 'tensor "batches" has dtype float32, not int64'),
        ("extra", 'tensor "intruder" is not in the model'),
        ("missing", 'tensor "wide" is missing'),
        ("digest", "the tensors do not match their digest"),
        ("absurd", 'tensor "wide" moved by 1e+30'),
        ("leap", 'tensor "weight" moved by 6, where a round allows 0.'),
        ("figure", 'its "error" is nan'),
    ],
)
def test_a_bad_update_is_refused_by_name_and_never_touches_the_model(scripted, tmp_path, fault, cause):
    with pytest.raises(neurofed.NeuroFedError) as refusal:
        scripted.train(tmp_path, name=fault, rounds=3)

    assert f'site "c" was refused: {cause}' in str(refusal.value)
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["status"], result["rounds"], result["test"]) == ("failed", 1, None)
    assert load_file(tmp_path / "model.safetensors")["wide"][0] == np.float32(3.6)


def test_an_error_at_a_site_travels_as_a_code_and_its_detail_stays_there(scripted, tmp_path):
    with pytest.raises(neurofed.NeuroFedError, match='Site "c" met an unexpected error') as failure:
        scripted.train(tmp_path, name="exception")

    assert "sub-SECRET" in scripted.log("c")
    assert "SECRET" not in str(failure.value) + scripted.log("coordinator")


def test_a_crashed_worker_is_replaced_without_dropping_the_link(scripted, tmp_path):
    assert scripted.train(tmp_path / "once", name="crash-once").rounds == 2
    with pytest.raises(neurofed.NeuroFedError, match='Site "c" lost its training process'):
        scripted.train(tmp_path / "always", name="crash-at-once")

    assert scripted.log("coordinator").count('Site "c" is online') == 1


def test_runs_queue_in_order_and_can_be_cancelled(scripted, tmp_path):
    state = scripted.state
    stalled, dropped, last = (neurofed.submit(plan(name=name), state=state) for name in ("stall", "dropped", "last"))
    wait_for(lambda: "train 2" in scripted.tasks_done("c", "stall"))
    assert [run.status for run in neurofed.runs(state=state)[-3:]] == ["running", "queued", "queued"]

    neurofed.cancel(dropped, state=state)
    neurofed.cancel("stall", state=state)

    assert neurofed.watch(state=state, progress=False).run == last
    assert [run.status for run in neurofed.runs(state=state)[-3:]] == ["cancelled", "cancelled", "completed"]
    assert scripted.tasks_done("a", "dropped") == []
    assert neurofed.fetch(stalled, out=tmp_path, state=state).rounds == 1
    with pytest.raises(neurofed.NeuroFedError, match="no finished round"):
        neurofed.fetch(dropped, out=tmp_path / "none", state=state)
    with pytest.raises(neurofed.NeuroFedError, match="ended already"):
        neurofed.cancel(last, state=state)


def test_ctrl_c_only_detaches(scripted, tmp_path):
    (tmp_path / "plan.yaml").write_text(yaml.safe_dump(plan(name="stall")))
    command = [*NEUROFED, "run", tmp_path / "plan.yaml", "--out", tmp_path / "out", "--state", scripted.state]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=ENVIRONMENT) as process:
        progress = next(line for line in process.stderr if line.startswith("Round 1/2"))
        process.send_signal(signal.SIGINT)
        assert "goes on" in process.stderr.read()
    assert process.returncode == 130
    assert "left" in progress

    (scripted.folder / "c" / "go").touch()
    watched = cli("watch", "--out", tmp_path / "out", "--state", scripted.state)
    (scripted.folder / "c" / "go").unlink()
    assert watched.returncode == 0, watched.stderr
    assert json.loads((tmp_path / "out" / "result.json").read_text())["status"] == "completed"


def test_a_plan_can_name_its_sites(scripted, tmp_path):
    assert list(scripted.train(tmp_path, sites=["b", "a"], rounds=1).sites) == ["a", "b"]
    assert load_file(tmp_path / "model.safetensors")["weight"][0, 0] == 2.5
    with pytest.raises(neurofed.NeuroFedError, match=r'"bb", which is not a member\. Did you mean "b"'):
        neurofed.submit(plan(sites=["bb"]), state=scripted.state)


def test_flightcases_protocol_averages_two_of_three_sites_and_each_keeps_its_own_rate(scripted, tmp_path):
    result = scripted.train(tmp_path, name="theirs", protocol="flightcase", rounds=5)

    # Each round adds the weighted mean of two sites. Site a's error never falls, and the others' always does.
    pairs = (10 * 1 + 30 * 3) / 40, (10 * 1 + 60 * 6) / 70, (30 * 3 + 60 * 6) / 90
    sums = [sum(drawn) for drawn in itertools.product(pairs, repeat=result.best_round)]
    assert np.isclose(load_file(tmp_path / "model.safetensors")["weight"][0, 0], sums).any()
    assert [float((scripted.folder / site / "rate").read_text()) for site in "abc"] == [0.0005, 0.001, 0.001]
    assert not any("validate" in task for task in scripted.tasks_done("a", "theirs"))


def test_each_site_alone_is_trained_there_and_tested_everywhere_and_a_test_site_never_trains(scripted, tmp_path):
    result = scripted.train(tmp_path, name="alone", compare="single", test_sites=["c"])

    assert {name: model.test.mae for name, model in result.comparisons.items()} == {
        "a alone": pytest.approx(100 / 3, abs=1e-3),
        "b alone": pytest.approx(100 / 7, abs=1e-3),
    }
    assert (result.test.mae, result.comparisons["a alone"].test.n) == (pytest.approx(100 / 6, abs=1e-3), 100)
    assert scripted.tasks_done("c", "alone") == ["prepare 0", "test 2", "test 2", "test 2"]
    with pytest.raises(neurofed.NeuroFedError, match="only for `neurofed local`"):
        neurofed.submit(plan(compare="pooled"), state=scripted.state)


def test_results_never_replace_another_runs_unasked(scripted, tmp_path):
    first = scripted.train(tmp_path, rounds=1)
    with pytest.raises(neurofed.NeuroFedError, match="--overwrite"):
        scripted.train(tmp_path, rounds=1)

    assert neurofed.runs(state=scripted.state)[-1].id == first.run
    assert neurofed.fetch(first.run, out=tmp_path, state=scripted.state) == first


def test_names_stay_text_in_the_report(scripted, tmp_path):
    scripted.train(tmp_path, name="<script>alert(1)</script>", label="$x^$<b>", rounds=1)

    report = (tmp_path / "report.html").read_text()
    assert "<script>" not in report
    assert "<b>" not in report
    assert "&lt;script&gt;" in report
    assert "Mean absolute error in $x^$&lt;b&gt;" in report


def test_metrics_and_health(scripted, tmp_path):
    result = scripted.train(tmp_path, rounds=3)

    families = text_string_to_metric_families(scripted.http("/metrics"))
    samples = {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}
    assert samples["neurofed_run_rounds_finished", result.run] == 3
    assert samples["neurofed_run_validation_mae", result.run] == pytest.approx(100 / 14.8)
    assert [samples["neurofed_site_state", "a", state] for state in ("online", "offline", "invited")] == [1, 0, 0]
    assert samples["neurofed_site_gpu_memory_used_bytes", "a"] == 2**30
    assert samples["neurofed_site_phase_seconds_total", "idle", "a"] > 0
    assert {key[1] for key in samples if key[0] == "neurofed_run_active"} == {result.run}, "one run at a time"
    assert scripted.http("/healthz") == scripted.http("/readyz") == "ok\n"
    with pytest.raises(urllib.error.HTTPError, match="404"):
        scripted.http("/owner.json")
