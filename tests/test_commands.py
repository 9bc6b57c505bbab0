"""The commands as a user meets them."""

import csv
import json
import signal
import subprocess

import numpy as np
import psutil
import pytest
import yaml

import neurofed
from neurofed.synthetic.sites import write_sites
from neurofed_common.plan import load_plan
from neurofed_node.anatomy.volume import read_volume
from neurofed_node.datasets.dataset import Dataset
from support.datasets import plan, write_scan, write_site
from support.federation import ENVIRONMENT, NEUROFED, cli, wait_for


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A run of `local` over a large site with one broken scan, and a small synthetic one."""
    folder = tmp_path_factory.mktemp("study")
    ages = write_site(folder / "large", 60, prefix="sub-MARKED")
    write_site(folder / "small", 12, seed=1)
    (folder / "small" / "dataset_description.json").write_text('{"Keywords": ["synthetic"]}')
    (folder / "large/sub-MARKED007/anat/sub-MARKED007_T1w.nii.gz").write_text("broken")
    (folder / "plan.yaml").write_text(yaml.safe_dump(plan(rounds=12, training={"epochs": 2})))
    done = cli("local", "plan.yaml", "--site", "large=large", "--site", "small=small", "--out", "run", cwd=folder)
    assert done.returncode == 0, done.stderr
    return folder, ages, done


def test_local_learns_and_writes_the_whole_run_folder(study):
    folder, _, done = study
    result = json.loads((folder / "run" / "result.json").read_text())

    assert {path.name for path in (folder / "run").iterdir()} == {
        "model.safetensors",
        "plan.yaml",
        "history.csv",
        "report.html",
        "result.json",
        "figures",
        "tables",
    }
    assert (result["status"], result["rounds"]) == ("completed", 12)
    assert result["test"]["mae"] < result["test"]["baseline_mae"] / 2
    assert sum(part["people"] for part in result["sites"]["large"]["cohort"].values()) == 59
    assert load_plan(folder / "run" / "plan.yaml").sites == ("large", "small")
    assert "Skipped sub-MARKED007" in done.stderr


def test_a_small_site_releases_no_score_and_synthetic_data_is_called_so(study):
    folder, _, done = study
    result, report = json.loads((folder / "run/result.json").read_text()), (folder / "run/report.html").read_text()

    assert result["sites"]["small"]["test"] is None
    assert "Not released: too few test people" in report
    assert (result["synthetic"], result["sites"]["large"]["synthetic"]) == (True, False)
    assert all("data is synthetic" in text for text in (report, done.stdout))
    assert not any(b"MARKED" in path.read_bytes() for path in (folder / "run").rglob("*.*"))


def test_predict_gives_years_for_every_usable_scan(study, tmp_path):
    folder, ages, _ = study
    done = cli("predict", folder / "run", folder / "large", "--out", tmp_path / "ages.tsv")
    assert "59 of 60" in done.stdout, done.stderr

    with (tmp_path / "ages.tsv").open() as file:
        rows = {row.pop("participant_id"): row for row in csv.DictReader(file, delimiter="\t")}
    assert rows.pop("sub-MARKED007") == {"prediction": "n/a"}
    assert np.mean([abs(float(row["prediction"]) - ages[person]) for person, row in rows.items()]) < 7


def test_predict_names_sessions_and_will_not_replace_other_tables(study, tmp_path):
    write_scan(tmp_path, "sub-1", session="ses-a")
    (row,) = neurofed.predict(study[0] / "run", tmp_path, out=tmp_path / "out.tsv")
    assert (
        tmp_path / "out.tsv"
    ).read_text() == f"participant_id\tsession_id\tprediction\nsub-1\tses-a\t{row.prediction:.6g}\n"
    with pytest.raises(neurofed.NeuroFedError, match="not a table of predictions"):
        neurofed.predict(study[0] / "run", tmp_path, out=study[0] / "large" / "participants.tsv")


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGHUP, signal.SIGKILL])
def test_stopping_local_leaves_no_process_and_keeps_the_model_if_it_can(study, tmp_path, how):
    (tmp_path / "plan.yaml").write_text(yaml.safe_dump(plan(rounds=9999, training={"patience": 9999})))
    command = [*NEUROFED, "local", "plan.yaml", f"--site=a={study[0] / 'small'}", "--out=run"]
    environment = ENVIRONMENT | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment, cwd=tmp_path) as process:
        next(line for line in process.stderr if line.startswith("Round "))
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(how)
        process.communicate()

    def is_gone(child):
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert len(family) == 3, "a coordinator, an agent and a worker"
    wait_for(lambda: all(map(is_gone, family)))
    if how != signal.SIGKILL:
        assert json.loads((tmp_path / "run" / "result.json").read_text())["status"] == "cancelled"
        assert not list(tmp_path.glob("neurofed-*"))


def assert_plain_error(done, *phrases):
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    assert len(done.stderr.splitlines()) <= 4, done.stderr
    for phrase in phrases:
        assert phrase in done.stderr


def test_mistakes_give_the_cause_and_the_cure(study, tmp_path):
    data = study[0] / "small"
    (tmp_path / "empty").mkdir()
    (tmp_path / "bad.yaml").write_text(yaml.safe_dump(plan(round=3)))
    (tmp_path / "iq.yaml").write_text(yaml.safe_dump(plan(label="iq")))

    def run(*arguments):
        return cli(*arguments, cwd=tmp_path, env={"XDG_CONFIG_HOME": str(tmp_path)})

    assert_plain_error(run("local", "bad.yaml", f"--site=a={data}", "--out=o"), 'Did you mean "rounds"')
    assert_plain_error(
        run("local", "iq.yaml", f"--site=a={data}", "--out=o"), 'no column "iq" (it has: age, sex)', "--labels"
    )
    assert_plain_error(run("local", "iq.yaml", "--site=a=empty", "--out=o"), "has no T1w scans", "sub-01/anat")
    assert_plain_error(run("node", f"--data={data}", "--labels=age", "--state=s"), "not joined", "--invite")
    assert_plain_error(run("coordinator", f"--state={data}", "--listen=127.0.0.1:0"), "holds other files")
    assert_plain_error(run("local", "iq.yaml", f"--site=a={data}", f"--site=b={data}/.", "--out=o"), "same folder")
    assert_plain_error(run("node", f"--data={data}", "--labels=age", f"--state={data}/s"), "inside the dataset")
    assert_plain_error(run("runs"), "not logged in", "neurofed login")
    assert_plain_error(run("predict", "empty", data, "--out=p.tsv"), "no model.safetensors")


def test_a_researcher_logs_in_and_hears_of_a_label_not_offered_and_of_a_lost_coordinator(federation, study, tmp_path):
    home = {"XDG_CONFIG_HOME": str(tmp_path)}
    invitation = cli("invite", "ada", "--role", "researcher", "--state", federation.state).stdout
    assert len(invitation.splitlines()) == 1
    assert cli("login", invitation, env=home).returncode == 0
    (tmp_path / "plan.yaml").write_text(yaml.safe_dump(plan(label="sex")))
    submit = "run", tmp_path / "plan.yaml", "--out", tmp_path / "out"
    assert_plain_error(cli(*submit, env=home), "No site has joined", "neurofed invite")

    federation.start_node("a", study[0] / "small")
    federation.wait_online("a")
    assert_plain_error(cli(*submit, env=home), 'Site "a" does not offer', "--labels")
    assert [(run["submitter"], run["status"]) for run in json.loads(cli("runs", "--json", env=home).stdout)] == [
        ("ada", "failed")
    ]

    late = neurofed.invite("late", state=federation.state)
    federation.kill("coordinator")
    cause = f"Cannot reach the coordinator at {federation.address}: nothing is listening"
    assert_plain_error(cli(*submit, env=home), cause, "Check that")
    assert_plain_error(
        cli("node", "--invite", late, "--data", study[0] / "small", "--labels=age", "--state", tmp_path / "s"), cause
    )


def test_options_come_from_the_command_line_then_variables_then_a_file(federation, tmp_path):
    config = tmp_path / "options.yaml"
    config.write_text(f"state: {federation.state}\njson: true\n")
    assert cli("sites", "--config", config).stdout == "[]\n"
    assert "elsewhere" in cli("sites", env={"NEUROFED_CONFIG": str(config), "NEUROFED_STATE": "elsewhere"}).stderr
    assert cli("sites", "--state", federation.state, env={"NEUROFED_STATE": "elsewhere"}).returncode == 0
    config.write_text("stat: x\n")
    assert_plain_error(cli("sites", "--config", config), 'Did you mean "state"')


def test_a_running_coordinator_has_not_loaded_torch(federation):
    libraries = " ".join(
        region.path for region in psutil.Process(federation.processes["coordinator"].pid).memory_maps()
    )
    assert "cygrpc" in libraries
    assert "torch" not in libraries


def test_every_verb_is_in_python_too():
    for verb in set(neurofed.__all__) - {"Plan", "RunResult", "NeuroFedError", "atlas"}:
        assert getattr(neurofed, verb).__name__ == verb


def test_the_demo_cohort_is_bids_says_that_it_is_synthetic_and_differs_by_scanner(tmp_path):
    sites = write_sites(tmp_path, people=2)

    assert all(Dataset(root).is_synthetic and len(Dataset(root).anatomy("T1w").values) == 2 for root in sites.values())
    peaks = sorted(read_volume(min(root.glob("sub-*/anat/*"))).data.max() for root in sites.values())
    assert peaks[0] * 2 < peaks[1] < peaks[2] / 2
