"""Backups of a coordinator that is serving, and what a restore refuses."""

import gzip
import hashlib
import io
import shutil
import sqlite3
import stat
import subprocess
import tarfile
import time
from contextlib import closing

import pytest

import neurofed
from neurofed import NeuroFedError
from neurofed_common.audit import AuditLog
from neurofed_common.weights import load_weights
from neurofed_coordinator import backup
from neurofed_coordinator.run_store import RunStore
from support.datasets import plan
from support.federation import ENVIRONMENT, NEUROFED, cli, wait_for


def files(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_run_that_is_restored_elsewhere_ends_with_the_same_weights(federation, tmp_path):
    federation.start_scripted("a", scans=10, adds=1, seconds=0.1)
    federation.start_scripted("b", scans=30, adds=3, faulty=True)
    recipe = plan(rounds=12, sites=["a", "b"])
    neurofed.run(recipe, out=tmp_path / "calm", state=federation.state, progress=False)
    run = neurofed.submit(recipe | {"name": "stall"}, state=federation.state)
    wait_for(lambda: "train 2" in federation.tasks_done("b", "stall"))

    command = [*NEUROFED, "backup", "--state", federation.state, "--out", "-"]
    archive = subprocess.run(command, capture_output=True, check=True, env=ENVIRONMENT).stdout
    (federation.folder / "b" / "go").touch()
    wait_for(lambda: "train 5" in federation.tasks_done("b", "stall"))  # so the sites must go back
    federation.kill("coordinator")
    federation.state = tmp_path / "elsewhere"
    subprocess.run([*NEUROFED, "restore", "-", "--state", federation.state], input=archive, check=True, env=ENVIRONMENT)
    federation.start_coordinator()
    result = neurofed.watch(run, out=tmp_path / "restored", state=federation.state, progress=False)

    assert (result.status, result.best_round) == ("completed", 12)
    digests = [load_weights(tmp_path / out / "model.safetensors").tensors.digest for out in ("calm", "restored")]
    assert digests[0] == digests[1]
    assert list(AuditLog(federation.state).read())[-1]["run"] == run


def test_a_backup_holds_the_checkpoint_that_its_database_names_while_rounds_commit(scripted, tmp_path, monkeypatch):
    # A slow disk, on which rounds would come and go between one file and the next.
    hold = backup._hold
    monkeypatch.setattr(backup, "_hold", lambda *arguments: time.sleep(0.1) or hold(*arguments))
    run = neurofed.submit(plan(rounds=10_000, sites=["a"], training={"patience": 10_000}), state=scripted.state)
    wait_for(lambda: scripted.run_summary(run).rounds)
    rounds = set()
    while len(rounds) < 3:
        neurofed.backup(scripted.state, out=tmp_path / "backup")
        neurofed.restore(tmp_path / "backup", state=(state := tmp_path / "restored"))
        with closing(sqlite3.connect(state / "coordinator.sqlite")) as database:
            store = RunStore(database, state / "checkpoints")
            done = store.find(run).fits[0].finished_rounds
            assert len(store.rounds(run)) == done
            assert store.load_checkpoint(run, 0, done).arrays()["weight"][0, 0] == done
        assert scripted.run_summary(run).status == "running"
        rounds.add(done)
        shutil.rmtree(state)
    neurofed.cancel(run, state=scripted.state)


def test_a_backup_is_private_and_holds_all_but_the_lock_spools_and_drafts(federation, tmp_path):
    federation.kill("coordinator")
    for name in ("notes.txt", "checkpoints/kept", "checkpoints/.draft.half", "spool/upload"):
        (federation.state / name).write_text(name)

    assert cli("backup", "--state", federation.state, "--out", tmp_path / "backup").returncode == 0
    assert cli("restore", tmp_path / "backup", "--state", tmp_path / "restored").returncode == 0

    before, after = files(federation.state), files(tmp_path / "restored")
    assert before.keys() - after.keys() == {"lock", "checkpoints/.draft.half", "spool/upload"}
    assert all(before[name] == after[name] for name in after.keys() - {"coordinator.sqlite"})
    for path in (tmp_path / "backup", *(tmp_path / "restored" / name for name in after)):
        assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_backup_that_cannot_be_made_leaves_the_last_one(scripted, tmp_path):
    (out := tmp_path / "backup").write_text("the last one")
    for state, target, words in [
        (tmp_path / "nowhere", out, "is not a coordinator's state"),
        (scripted.folder / "a" / "state", out, "is not a coordinator's state"),
        (scripted.state, scripted.state / "backup", "inside the state folder"),
        (scripted.state, tmp_path, "cannot be the backup's file"),
    ]:
        with pytest.raises(NeuroFedError, match=words):
            neurofed.backup(state, out=target)
    assert files(tmp_path) == {"backup": b"the last one"}


@pytest.fixture(scope="module")
def archive(scripted):
    neurofed.backup(scripted.state, out=scripted.folder / "backup")
    return (scripted.folder / "backup").read_bytes()


def repacked(archive, changes, sums=True):
    """With these entries changed or added, and with digests that match unless `sums` is false. None is a link."""
    with tarfile.open(fileobj=io.BytesIO(archive)) as old:
        entries = {entry.name: old.extractfile(entry).read() for entry in old} | changes
    digests = entries.pop("SHA256SUMS")
    if sums:
        lines = (f"{hashlib.sha256(content or b'').hexdigest()}  {name}\n" for name, content in entries.items())
        digests = "".join(lines).encode()
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as new:
        for name, content in (entries | {"SHA256SUMS": digests}).items():
            entry = tarfile.TarInfo(name)
            if content is None:
                entry.type, entry.linkname = tarfile.SYMTYPE, ".."
            entry.size = len(content or b"")
            new.addfile(entry, io.BytesIO(content))
    return gzip.compress(packed.getvalue(), 0)


def test_a_restore_refuses_what_is_damaged_newer_or_astray_and_leaves_nothing(archive, tmp_path):
    (work := tmp_path / "work").mkdir()
    places = range(20, len(archive), len(archive) // 20)
    refusals = [
        *((archive[:length], "damaged") for length in (0, *places, len(archive) - 1)),
        *((archive[:at] + bytes([archive[at] ^ 1]) + archive[at + 1 :], "damaged") for at in places),
        (b"name: a plan\n", "is not from `neurofed backup`"),
        (repacked(archive, {"state/authority.pem": b"another"}, sums=False), "do not match their digests"),
        (repacked(archive, {"backup.json": b'{"format": 99}'}), "format version 99.*Upgrade"),
        (repacked(archive, {"state/format": b"neurofed coordinator 99\n"}), "format version 99.*Upgrade"),
        (repacked(archive, {"state/../../astray": b""}), "outside the state folder"),
        (repacked(archive, {str(work / "astray"): b""}), "outside the state folder"),
        (repacked(archive, {"state/link": None}), "not a plain file"),
    ]
    for content, words in refusals:
        (tmp_path / "backup").write_bytes(content)
        for state in (work, work / "new"):
            with pytest.raises(NeuroFedError, match=words):
                neurofed.restore(tmp_path / "backup", state=state)
            assert not list(work.iterdir())

    (tmp_path / "backup").write_bytes(repacked(archive, {}))
    neurofed.restore(tmp_path / "backup", state=work)
    with pytest.raises(NeuroFedError, match="new or empty folder"):
        neurofed.restore(tmp_path / "backup", state=work)
