"""The hash chain, and the coordinator's log."""

import json

import pytest

import neurofed
from neurofed_common.audit import AuditLog, TamperedError
from support.federation import cli


@pytest.fixture
def log(tmp_path):
    log = AuditLog(tmp_path)
    for number in range(5):
        log.add("sent", number=number, padding="x" * 3000 * number)
    return log


def rewrite(log, change):
    log.path.write_bytes(b"".join(change(log.path.read_bytes().splitlines(keepends=True))))


TAMPERINGS = {
    "changed": lambda lines: [lines[0], lines[1].replace(b'"number": 1', b'"number": 7'), *lines[2:]],
    "last changed": lambda lines: [*lines[:4], lines[4].replace(b'"number": 4', b'"number": 7')],
    "first removed": lambda lines: lines[1:],
    "one removed": lambda lines: lines[:2] + lines[3:],
    "swapped": lambda lines: [lines[0], lines[2], lines[1], *lines[3:]],
    "cut off": lambda lines: lines[:3],
    "emptied": lambda lines: [],
    "garbled": lambda lines: [*lines[:2], b"[]\n", *lines[2:]],
}


@pytest.mark.parametrize("how", TAMPERINGS)
def test_tampering_shows_and_later_entries_do_not_hide_it(log, tmp_path, how):
    rewrite(log, TAMPERINGS[how])
    for _ in range(2):
        with pytest.raises(TamperedError):
            neurofed.audit(state=tmp_path)
        log.add("later")


def test_a_crash_in_the_middle_of_an_entry_is_not_tampering(log, tmp_path):
    head = (tmp_path / "audit.head").read_text()
    log.add("sent", number=5)
    (tmp_path / "audit.head").write_text(head)
    rewrite(log, lambda lines: [*lines, b'{"format": 1, "ti'])
    assert len(neurofed.audit(state=tmp_path)) == 6
    log.add("sent", number=6)
    assert [entry["number"] for entry in neurofed.audit(state=tmp_path)] == list(range(7))


def test_a_log_that_is_written_anew_lacks_the_digest_that_the_runs_result_has(scripted, tmp_path):
    result, state = scripted.train(tmp_path), scripted.folder / "a" / "state"
    head = json.loads((tmp_path / "result.json").read_text())["audit_heads"]["a"]
    tasks = [entry["task"] for entry in neurofed.audit(state=state, run=result.run, expect=head)]
    assert tasks == ["prepare", "initialise", "train", "validate", "train", "validate", "test"]

    for file in state.glob("audit.*"):
        file.unlink()
    AuditLog(state).add("paused")
    assert cli("audit", "--state", state).returncode == 0
    assert "written anew" in cli("audit", "--state", state, "--expect", head).stderr


def test_the_coordinator_logs_who_did_what(scripted, tmp_path):
    login = tmp_path / "login.json"
    neurofed.login(neurofed.invite("ada", role="researcher", state=scripted.state), login=login)
    plan = {"name": "x", "input": {"modality": "T1w"}, "label": "age", "model": "sfcn", "rounds": 1}
    neurofed.run(plan, out=tmp_path / "out", login=login, progress=False)
    neurofed.revoke("ada", state=scripted.state)

    entries = neurofed.audit(state=scripted.state)[-6:]
    assert [(entry["event"], entry.get("by")) for entry in entries] == [
        ("invited", "owner"),
        ("enrolled", "ada"),
        ("submitted", "ada"),
        ("completed", None),
        ("fetched", "ada"),
        ("revoked", "owner"),
    ]
    assert entries[3]["site_logs"].keys() == {"a", "b", "c"}
