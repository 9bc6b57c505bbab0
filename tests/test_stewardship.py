"""What a real node refuses to a coordinator that misbehaves, and what its steward can do."""

import json
import re
import shutil
import subprocess

import numpy as np
import pytest

import neurofed
from neurofed_common.grid import Grid
from neurofed_common.networks import MAX_RIDGE_ROUNDS
from neurofed_common.tensors import Layout, Spec, Tensors
from neurofed_node.datasets.bids import Scan
from neurofed_node.datasets.dataset import Dataset
from neurofed_node.preprocessing.derivative import Derivative
from neurofed_node.settings import SiteSettings
from neurofed_node.stewardship import withdrawals
from neurofed_node.stewardship.policy import Policy
from support import light_node
from support.brains import scanned
from support.datasets import write_scan, write_site
from support.federation import ENVIRONMENT, cli, wait_for
from support.rogue import Rogue

MASKED = {"privacy": {"secure_aggregation": True}, "sites": ["a", "b", "c"]}


def constant(bias):
    """A ridge model that gives everyone the same age."""
    return Tensors.pack({"weight": np.zeros((1, 16**3), np.float32), "bias": np.float32([bias])})


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stewardship")
    rogue = Rogue(folder)
    rogue.folder, rogue.state, rogue.ages = folder, folder / "state", write_site(folder / "data", 60)
    (folder / "lab_net.py").write_text("open(__file__ + '.ran', 'w')\n")
    (folder / "lab_net-1.dist-info").mkdir()
    (folder / "lab_net-1.dist-info/METADATA").write_text("Name: lab_net\nVersion: 1\n")
    (folder / "lab_net-1.dist-info/entry_points.txt").write_text("[neurofed.models]\nlab = lab_net:build\n")
    environment = ENVIRONMENT | {"PYTHONPATH": f"{ENVIRONMENT['PYTHONPATH']}:{folder}"}
    with subprocess.Popen(light_node.command(folder, folder / "data", "age"), env=environment) as node:
        assert rogue.begin() == "done"
        yield rogue
        node.kill()
    rogue.stop()


@pytest.fixture
def policy(site):
    yield (site.folder / "policy.yaml").write_text
    (site.folder / "policy.yaml").write_text("format: 1\n")


def test_a_label_that_was_not_named_and_a_cohort_too_small(site, policy):
    assert site.begin(label="sex") == "label_not_offered"
    assert site.begin(where={"age": {"max": sorted(site.ages.values())[3]}}) == "cohort_too_small"
    assert site.begin() == "done"
    policy("min_cohort: 61")
    assert site.ask(constant(0), train={"round": 1}) == "cohort_too_small"
    assert site.begin() == "cohort_too_small"


@pytest.mark.parametrize(
    ("text", "keys", "outcome"),
    [
        ("researchers: [grace, alan]", {}, "policy_researcher"),
        ("labels: sdmt", {}, "policy_task"),
        ("inputs: connectome", {}, "policy_task"),
        ("tasks: test", {}, "policy_task"),
        ("tasks: [train, test]", {"sites": ["a", "b"], "compare": "single"}, "policy_task"),
        ("until: 2020-01-01", {}, "policy_expired"),
        ("secure_aggregation: yes", {}, "masks_required"),
        ("peers: {}", {}, "masks_required"),
        ("max_rounds: 1", {}, "policy_task"),
        ("tasks: train, test", {"sites": ["a", "b"], "min_sites": 1}, "policy_task"),
        ("min_cohort: 1.000", {}, "policy_unreadable"),
        ("format: [1]", {}, "policy_unreadable"),
        ("researchers: grace, ada\ninputs: t1w\napprove: When needed", {}, "done"),
        ("epsilon: 3", {}, "noise_required"),
        ("researchers:\nuntil: 2999-01-01", {}, "policy_unreadable"),
        ("reserchers: grace", {}, "policy_unreadable"),
        ("researchers: Ada\nlabels: AGE\ntasks: [train, test]\nuntil: 2999-01-01", {"sites": ["a", "b"]}, "done"),
    ],
)
def test_the_policy(site, policy, text, keys, outcome):
    policy(text)
    assert site.begin(**keys) == outcome


def test_a_mistake_in_the_policy_is_named(tmp_path):
    (tmp_path / "policy.yaml").write_text("until: 01/02/2028\ntasks: [trian]\n")
    with pytest.raises(neurofed.NeuroFedError, match=r"(?s)tasks: .*'trian'.*until: .*01/02/2028"):
        Policy.load(tmp_path / "policy.yaml")


def test_a_sweep_of_validations_and_tests_and_too_many_ridge_rounds(site):
    assert site.begin(rounds=MAX_RIDGE_ROUNDS + 1) == "plan_not_understood"
    assert site.begin(rounds=MAX_RIDGE_ROUNDS) == "done"
    assert site.ask(constant(0), validate={"round": 1}) == "query_refused"
    assert site.ask(constant(0), train={"round": 1}) == "done"
    assert [site.ask(constant(bias), validate={"round": 1}) for bias in (1, 1, 2)] == ["done", "done", "query_refused"]
    first = site.ask(constant(1), validate={"round": 1}) and site.answer.step_id
    assert site.ask(constant(3), given_id=first, validate={"round": 1}) == "query_refused"
    assert site.ask(constant(0), train={"round": MAX_RIDGE_ROUNDS + 1}) == "query_refused"
    again = [site.ask(constant(bias), train={"round": 1}) for bias in range(1, MAX_RIDGE_ROUNDS + 2)]
    assert again == ["done"] * (MAX_RIDGE_ROUNDS - 1) + ["query_refused"] * 2
    assert [site.ask(constant(bias), test={}) for bias in (1, 1, 2)] == ["done", "done", "query_refused"]
    assert site.ask(constant(1), test={}, arm=1) == "query_refused"
    site.terms["submitter"] = "eve"
    assert site.ask(constant(1), test={}) == "query_refused"


def test_the_labels_scales_cannot_change_within_a_run(site):
    assert (site.begin(), site.ask(constant(0), train={"round": 1})) == ("done", "done")
    chosen = [{"mean": 51, "sd": 15, "offset": 50, "factor": 15}]
    assert site.ask(constant(0), validate={"round": 1}, scales=chosen) == "query_refused"


def test_combats_sums_are_refused_to_a_plan_without_it(site):
    assert site.begin() == "done"
    assert site.ask(None, harmonise={"stage": "STAGE_COVARIATES"}) == "query_refused"


def test_a_model_too_large_is_refused_before_a_byte_of_it_comes(site, policy):
    site.begin()
    before, huge = site.downloads, Layout((Spec("weight", "float32", (600_000_000,)),)).manifest("0" * 64)
    assert site.ask(manifest=huge, train={"round": 1}) == "model_too_large"
    policy("max_model_mb: 0.01")
    assert site.ask(constant(0), train={"round": 1}) == "model_too_large"
    assert site.downloads == before


def test_masks_cannot_be_switched_off_or_opened_with_keys_of_the_coordinators_own(site, policy):
    policy("secure_aggregation: true")
    assert site.begin(**MASKED) == "done"
    assert not site.answer.result.cohort.labels[0].mean
    assert site.ask(constant(0), train={"round": 1}) == "done"
    assert [field.name for field, _ in site.answer.result.ListFields()] == ["seconds", "key"]
    assert not site.answer.HasField("tensors")

    own = site.answer.result.key
    assert site.ask(constant(0), train={"round": 1}, masking={"keys": [own]}) == "query_refused"
    assert site.ask(constant(0), train={"round": 1}, masking={"keys": [own] * 3}) == "peer_unknown"
    assert site.ask(constant(0), train={"round": 1}, masking={"keys": [own] * 3, "worth": 2}) == "query_refused"
    tried = [site.ask(constant(0), train={"round": 1}, masking={"keys": [own] * 3, "peaks": [n, n]}) for n in range(5)]
    assert tried == ["peer_unknown"] * 4 + ["query_refused"]
    site.terms["plan"] = json.dumps(json.loads(site.terms["plan"]) | {"privacy": {}})
    assert site.ask(constant(0), train={"round": 2}) == "masks_required"
    assert site.begin(**MASKED | {"sites": ["a", "b"]}) == "plan_not_understood"


def test_code_runs_only_by_an_approved_digest_which_covers_the_plan_its_weights_and_the_code(site):
    keys = {"model": "plugin:lab", "init": "init.safetensors", "attachments": [constant(0).digest]}
    assert site.begin(**keys) == "awaiting_approval"
    shown = cli("approve", "--state", site.state).stdout
    (waiting,) = neurofed.approve(state=site.state)
    assert all(text in shown for text in (waiting.digest, "ada", "lab_net:build", "age, from T1w", "first weights"))
    assert site.ask(constant(0), initialise={}) == "awaiting_approval"

    assert cli("approve", waiting.digest[:12], "--state", site.state).returncode == 0
    assert site.ask(prepare={}) == "done"
    assert site.ask(constant(1), initialise={}) == "query_refused", "other weights than those approved"
    for other in ({"rounds": 3}, {"attachments": [constant(1).digest]}, {"submitter": "eve"}):
        assert site.begin(**keys | other) == "awaiting_approval"
    assert site.begin(**keys) == "done"
    neurofed.approve(waiting.digest, state=site.state, decline=True)
    assert site.ask(prepare={}) == "declined"
    neurofed.approve(waiting.digest, state=site.state)
    (site.folder / "lab_net.py").write_text("open(__file__ + '.ran', 'w')  # changed\n")
    assert site.ask(constant(0), initialise={}) == "awaiting_approval"
    assert not (site.folder / "lab_net.py.ran").exists()


def test_a_cohort_that_is_one_person_different_waits_for_approval(site):
    all_but_one = {"where": {"age": {"max": sorted(site.ages.values())[-2]}}}
    assert site.begin(**all_but_one) == "awaiting_approval"
    (waiting,) = neurofed.approve(state=site.state)
    assert "differs from an earlier run's by 1 person" in waiting.summary["Why it waits"]
    assert site.ask(constant(0), train={"round": 1}) == "awaiting_approval"
    neurofed.approve(waiting.digest, state=site.state, decline=True)
    assert site.ask(prepare={}) == "declined"

    neurofed.approve(waiting.digest, state=site.state)
    assert site.ask(prepare={}) == "done"
    assert site.begin(name="the same people again", **all_but_one) == "done"


def test_which_conditions_wait_says_nothing_of_the_oldest_age(site):
    ages = sorted(site.ages.values())
    assert site.begin(where={"age": {"max": ages[-1] + 1}}) == "awaiting_approval"
    assert site.begin(where={"age": {"max": ages[20]}}) == "awaiting_approval"
    first, second = neurofed.approve(state=site.state)
    assert "nearly the same people" in first.summary["Why it waits"]
    assert "is undecided" in second.summary["Why it waits"]
    assert site.begin() == "done"
    assert neurofed.approve(state=site.state) == [first, second]
    for case in (first, second):
        neurofed.approve(case.digest, state=site.state, decline=True)


def test_a_node_that_had_a_policy_does_not_start_without_it(site, tmp_path):
    shutil.copytree(site.state, tmp_path / "state", ignore=shutil.ignore_patterns("runs", "volumes"))
    started = cli("node", "--state", tmp_path / "state", "--data", site.folder / "data", "--labels=age")
    assert (started.returncode, "Give --policy again" in started.stderr) == (1, True)


def test_a_wide_cut_that_moves_one_test_person_waits_too(site):
    parts = json.loads((site.state / "splits.json").read_text())["people"]
    by_part = {part: [p for p in site.ages if parts[p] == part] for part in ("train", "test")}
    gone = {*by_part["train"][:10], by_part["test"][0]}
    table, whole = site.folder / "data/participants.tsv", (site.folder / "data/participants.tsv").read_text()
    table.write_text("".join(row for row in whole.splitlines(keepends=True) if row.split()[0] not in gone))
    outcome = site.begin()
    table.write_text(whole)
    assert outcome == "awaiting_approval"


def test_a_paused_node_sends_not_even_a_finished_answer(site):
    site.begin()
    assert site.ask(constant(0), train={"round": 1}) == "done"
    assert cli("pause", "--state", site.state).returncode == 0
    assert site.ask(constant(0), train={"round": 1}) == "paused"
    assert cli("resume", "--state", site.state).returncode == 0
    assert site.ask(constant(0), train={"round": 1}) == "done"


def test_the_audit_log_has_every_answer_as_it_left(site):
    site.begin()
    site.ask(constant(0), train={"round": 1})
    entry = neurofed.audit(state=site.state, expect=site.answer.audit_head)[-1]

    assert (entry["task"], entry["researcher"], entry["digest"]) == ("train", "ada", site.answer.audit_head)
    assert entry["said"]["training"]["error"] == site.answer.result.training.error
    assert entry["tensors"] == {"bytes": 4 * 16**3 + 4, "digest": site.answer.tensors.digest, "masked": False}
    assert "train 1, for ada: training, 16,388 bytes of weights" in cli("audit", "--state", site.state).stdout


def test_withdrawing_ends_the_sites_part_in_the_run_and_leaves_no_copy(site):
    site.begin()
    site.ask(constant(0), test={})
    report = site.state / "reports" / f"run-{site.runs}"
    person, volumes = (
        (report / "predictions.tsv").read_text().splitlines()[1].split()[0],
        len(list(site.state.glob("volumes/*"))),
    )
    with pytest.raises(neurofed.NeuroFedError, match="knows no participant 'sub-999'"):
        neurofed.withdraw([person, "sub-999"], state=site.state)

    assert cli("withdraw", int(person.removeprefix("sub-")), "--state", site.state).returncode == 0

    assert site.ask(constant(0), test={}) == "withdrawal"
    files = [path for path in site.state.rglob("*") if path.is_file()]
    assert [path.name for path in files if person.encode() in path.read_bytes()] == ["withdrawn.json"]
    assert len(list(site.state.glob("volumes/*"))) == volumes - 1
    assert len((report / "predictions.tsv").read_text().splitlines()) > 5
    write_scan(site.folder / "data", person, session="ses-2")
    assert site.begin() == "awaiting_approval"
    neurofed.approve(wait_for(lambda: neurofed.approve(state=site.state))[0].digest, state=site.state)
    assert site.ask(prepare={}) == "done"
    cohort = site.answer.result.cohort
    assert cohort.train.people + cohort.validation.people + cohort.test.people == 59
    assert neurofed.check(site.folder / "data", label="age", state=site.state).subjects == 59


def test_withdrawing_reaches_the_preprocessed_scans_and_their_contact_sheet(tmp_path):
    site = SiteSettings(data=tmp_path / "data", state=tmp_path / "state", labels=(), min_subjects=5)
    scans = {Scan(person): write_scan(site.data, person, scanned(seed=1)) for person in ("sub-1", "sub-12")}
    folder = site.store / "8mm-test"
    Derivative(folder, Dataset(site.data), Grid.of(8, None)).update(scans, ["T1w"], 1, lambda *_: None)

    def files_naming(person):
        files = (path for path in folder.rglob("*") if path.is_file())
        return [
            path for path in files if re.search(rf"{person}(?!\d)".encode(), bytes(path) + b" " + path.read_bytes())
        ]

    assert len(others := files_naming("sub-12")) == len(files_naming("sub-1")) > 3
    withdrawals.erase(site, ["sub-1"])
    assert (files_naming("sub-1"), sorted(files_naming("sub-12"))) == ([], sorted(others))
