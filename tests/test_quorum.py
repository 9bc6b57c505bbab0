"""Runs that go on without some sites, or wait for a fault to pass. The sites are scripted."""

import json
import re
import shutil
import subprocess

import psutil
import pytest
from safetensors.numpy import load_file

import neurofed
from neurofed.client import follow
from neurofed_common.arms import arms_of
from neurofed_common.errors import cause
from neurofed_common.plan import parse_plan
from neurofed_common.v1.run_pb2 import Round
from neurofed_common.v1.task_pb2 import LabelScale
from neurofed_coordinator.schedule import Schedule
from support.datasets import plan
from support.federation import ENVIRONMENT, NEUROFED, wait_for


def first_weight(out):
    return float(load_file(out / "model.safetensors")["weight"][0, 0])


def until_news(federation, run, condition):
    return next(news for news in follow(run, federation.state, None, lambda: None) if condition(news))


def until_trouble(federation, run, site):
    news = until_news(federation, run, lambda news: any(s.trouble for s in news.waiting_for if s.name == site))
    return cause(next(s.trouble for s in news.waiting_for if s.name == site))


def finish(federation, run, out):
    return neurofed.watch(run, out=out, state=federation.state, progress=False)


def test_a_late_site_is_left_out_of_its_round_and_taken_back(scripted, tmp_path):
    result = scripted.train(tmp_path, name="stall", rounds=3, min_sites=2, round_deadline="3 s")

    assert first_weight(tmp_path) == pytest.approx(4.6 + 2.5 + 4.6)
    assert [absence.model_dump() for absence in result.absences] == [
        {"site": "c", "reason": "missed the deadline", "rounds": [2], "test": False}
    ]
    assert re.search(r"<td>c</td><td>It missed the deadline</td><td>2</td>", (tmp_path / "report.html").read_text())
    assert (tmp_path / "history.csv").read_text().splitlines()[2].endswith(",c")
    assert "validate 2" not in scripted.tasks_done("c", "stall")


@pytest.mark.parametrize(("fault", "reason"), [("absurd", "update that was refused"), ("exception", "unexpected")])
def test_a_faulty_site_costs_only_its_own_part_in_a_round(scripted, tmp_path, fault, reason):
    result = scripted.train(tmp_path, name=fault, rounds=3, min_sites=2)

    assert first_weight(tmp_path) == pytest.approx(4.6 + 2.5 + 4.6)
    assert reason in result.absences[0].reason


def test_a_fault_that_breaks_the_quorum_ends_the_run(scripted, tmp_path):
    with pytest.raises(neurofed.NeuroFedError, match='site "c" was refused'):
        scripted.train(tmp_path, name="nan", sites=["b", "c"], min_sites=2)


def test_a_site_that_misses_the_start_catches_up_and_below_the_quorum_the_run_says_for_whom_it_waits(
    scripted, tmp_path
):
    for site in "ab":
        neurofed.pause(state=scripted.folder / site / "state")
    run = neurofed.submit(plan(name="stall", rounds=6, min_sites=2), state=scripted.state)
    with subprocess.Popen(
        [*NEUROFED, "watch", run, "--state", scripted.state], stderr=subprocess.PIPE, text=True, env=ENVIRONMENT
    ) as watching:
        next(line for line in watching.stderr if line == 'Waiting: Site "b" is paused by its steward.\n')
        neurofed.resume(state=scripted.folder / "b" / "state")
        assert "without a, which is paused" in next(line for line in watching.stderr if line.startswith("Round 1"))
        watching.kill()
    neurofed.resume(state=scripted.folder / "a" / "state")
    wait_for(lambda: "prepare 0" in scripted.tasks_done("a", "stall")[-1:])
    (scripted.folder / "c" / "go").touch()
    result = finish(scripted, run, tmp_path)
    (scripted.folder / "c" / "go").unlink()

    missed = result.absences[0].rounds
    assert missed[:2] == [1, 2]
    assert first_weight(tmp_path) == pytest.approx(5 * len(missed) + 4.6 * (6 - len(missed)))
    assert len(missed) < 6
    assert result.test.n == 100


def test_losing_the_hardest_site_does_not_pass_for_progress():
    def scored(**errors):
        count = {"people": 10, "scans": 10}
        return Round(validation={s: {"labels": [{"count": count, "error": e}]} for s, e in errors.items()})

    schedule = Schedule(arms_of(parse_plan(plan(sites=["easy", "hard"], rounds=9)))[0], [LabelScale(sd=1)])
    best = []
    for finished in (scored(easy=2), scored(easy=2, hard=10), scored(easy=3), scored(easy=2, hard=9)):
        schedule.record(finished)
        best.append(schedule.progress.best_round)
    assert best == [1, 2, 2, 4]


def test_a_worker_that_keeps_crashing_is_waited_for_and_no_round_is_lost(scripted, tmp_path):
    run = neurofed.submit(plan(name="crash", rounds=3), state=scripted.state)
    assert until_trouble(scripted, run, "c") == "lost its training process again and again"
    (scripted.folder / "c" / "mended").touch()

    assert finish(scripted, run, tmp_path).rounds == 3
    assert first_weight(tmp_path) == pytest.approx(13.8)


def test_a_worker_that_runs_out_of_memory_tries_smaller_micro_batches(scripted, tmp_path):
    assert scripted.train(tmp_path / "fits", name="hungry").rounds == 2
    assert "Each batch now goes through in 4 parts" in scripted.log("c")

    run = neurofed.submit(plan(name="hungry", training={"batch_size": 4}), state=scripted.state)
    assert "out of memory" in until_trouble(scripted, run, "c")
    neurofed.cancel(run, state=scripted.state)


@pytest.fixture
def stalled(federation):
    """A run of three rounds, held in its second."""
    federation.start_scripted("a", scans=10, adds=1)
    federation.start_scripted("b", scans=10, adds=3, faulty=True)
    run = neurofed.submit(plan(name="stall", rounds=3, sites=["a", "b"]), state=federation.state)
    wait_for(lambda: "train 2" in federation.tasks_done("b", "stall"))
    return run


def test_a_damaged_checkpoint_is_mended_from_its_twin_and_two_are_waited_for(federation, stalled, tmp_path):
    federation.kill("coordinator")
    checkpoint, twin = sorted(federation.state.glob("checkpoints/*"))
    shutil.copy(twin, tmp_path / "backup")
    twin.write_bytes(b"")
    checkpoint.write_bytes(checkpoint.read_bytes()[:-4] + b"\xff\x00\x00\x3f")
    federation.start_coordinator()
    assert "Both copies" in until_news(federation, stalled, lambda news: news.trouble).trouble

    shutil.copy(tmp_path / "backup", twin)
    (federation.folder / "b" / "go").touch()
    finish(federation, stalled, tmp_path / "out")

    assert first_weight(tmp_path / "out") == 6
    assert "mended from its second copy" in federation.log("coordinator")
    assert [task for task in federation.tasks_done("a", "stall") if "train" in task] == [
        "train 1",
        "train 2",
        "train 3",
    ]


def test_a_full_disk_at_the_coordinator_or_a_site_holds_the_run_and_loses_nothing(federation, stalled, tmp_path):
    """No file may grow past 1 MB, so writing a model fails as it does on a full disk."""

    def limit(process, most):
        for one in (parent := psutil.Process(process.pid), *parent.children()):
            one.rlimit(psutil.RLIMIT_FSIZE, (most, psutil.RLIM_INFINITY))

    limit(federation.processes["b"], 10**6)
    (federation.folder / "b" / "go").touch()
    assert "cannot read or write its state folder" in until_trouble(federation, stalled, "b")
    limit(federation.processes["coordinator"], 10**6)
    limit(federation.processes["b"], psutil.RLIM_INFINITY)
    assert "check the disk" in until_news(federation, stalled, lambda news: news.trouble).trouble
    limit(federation.processes["coordinator"], psutil.RLIM_INFINITY)

    assert finish(federation, stalled, tmp_path / "out").rounds == 3
    assert first_weight(tmp_path / "out") == 6


def test_a_revoked_site_is_dropped_from_a_run_with_a_quorum_and_a_new_one_joins_the_next(federation, tmp_path):
    federation.start_scripted("a", scans=10, adds=1)
    federation.start_scripted("b", scans=10, adds=3, faulty=True)
    federation.wait_online("a", "b")
    run = neurofed.submit(plan(name="stall", rounds=3, min_sites=1), state=federation.state)
    wait_for(lambda: "train 2" in federation.tasks_done("b", "stall"))
    neurofed.revoke("b", state=federation.state)
    federation.start_scripted("new", scans=10, adds=5)

    finish(federation, run, tmp_path / "first")
    assert first_weight(tmp_path / "first") == 2 + 1 + 1
    assert json.loads((tmp_path / "first" / "result.json").read_text())["absences"][-1]["test"]
    federation.wait_online("new")
    assert list(federation.train(tmp_path / "next").sites) == ["a", "new"]


def test_a_restart_between_averaging_and_validation_keeps_the_round_as_it_was_averaged(federation, tmp_path):
    federation.start_scripted("a", scans=10, adds=1, holds="validate 2")
    federation.start_scripted("b", scans=10, adds=3, faulty=True)
    federation.wait_online("a", "b")
    run = neurofed.submit(plan(name="nan", rounds=3, min_sites=1), state=federation.state)
    wait_for(lambda: "validate 2" in federation.tasks_done("a", "nan"))
    federation.kill("coordinator")
    federation.start_coordinator()
    (federation.folder / "a" / "go").touch()

    finish(federation, run, tmp_path)
    assert first_weight(tmp_path) == 2 + 1 + 2
    assert federation.log("coordinator").count("was refused") == 1
