"""`kill -9`, with real processes."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest
from safetensors.numpy import load_file

import neurofed
from neurofed_common import link
from neurofed_common.enrolment import join
from neurofed_common.identity import Role
from neurofed_common.plan import parse_plan
from neurofed_common.tensors import Tensors
from neurofed_common.transfer import CHUNK_BYTES, chunks
from neurofed_common.v1 import node_pb2 as pb
from neurofed_common.v1.node_pb2_grpc import NodeServiceStub
from neurofed_common.weights import load_weights
from support import scripted
from support.datasets import plan, write_site
from support.federation import cli, wait_for
from support.scripted import first_weights


def test_real_training_ends_with_the_same_weights_after_the_coordinator_and_a_node_are_killed(federation, tmp_path):
    # Too few validation people to release a score, so that the model kept is the last, from after every kill.
    options = "--min-subjects=20", "--split-seed=0"
    for seed, name in enumerate("ab"):
        write_site(tmp_path / f"data-{name}", people=50, seed=seed)
        federation.start_node(name, tmp_path / f"data-{name}", *options)
    recipe = plan(rounds=12, sites=["a", "b"], training={"epochs": 2})
    calm = neurofed.run(recipe, out=tmp_path / "calm", state=federation.state, progress=False)

    run = neurofed.submit(recipe, state=federation.state)
    for after_round, victim in ((1, "coordinator"), (4, "a"), (7, "coordinator")):
        wait_for(lambda: federation.run_summary(run).rounds >= after_round)  # noqa: B023
        assert federation.run_summary(run).status == "running"
        federation.kill(victim)
        if victim == "coordinator":
            federation.start_coordinator()
        else:
            federation.start_node("a", tmp_path / "data-a", *options)
    shaken = neurofed.watch(run, out=tmp_path / "shaken", state=federation.state, progress=False)

    assert calm.best_round == shaken.best_round == 12
    digests = [load_weights(tmp_path / out / "model.safetensors")[0].digest for out in ("calm", "shaken")]
    assert digests[0] == digests[1]


def test_finished_work_is_replayed_and_never_done_again(federation, tmp_path):
    federation.start_scripted("quick", scans=10, adds=1)
    federation.start_scripted("slow", scans=10, adds=3, faulty=True)
    run = neurofed.submit(plan(name="stall", rounds=3, sites=["quick", "slow"]), state=federation.state)
    queued = neurofed.submit(plan(name="next", rounds=1, sites=["quick"]), state=federation.state)
    wait_for(lambda: "train 2" in federation.tasks_done("slow", "stall"))
    wait_for(lambda: len(list(federation.state.glob("spool/*"))) == 1)
    authority = federation.owner.authority

    federation.kill("coordinator")
    federation.kill("quick")
    (federation.folder / "quick" / "invitation").unlink()  # it was used, so a restart does without it
    (federation.folder / "slow" / "go").touch()
    federation.start_scripted("quick", scans=10, adds=1)
    federation.start_coordinator()
    neurofed.watch(run, out=tmp_path / "out", state=federation.state, progress=False)

    assert federation.owner.authority == authority
    assert load_file(tmp_path / "out" / "model.safetensors")["weight"][0, 0] == 6
    for site in ("quick", "slow"):
        assert [task for task in federation.tasks_done(site, "stall") if "train" in task] == [
            "train 1",
            "train 2",
            "train 3",
        ]
    assert neurofed.watch(queued, state=federation.state, progress=False).status == "completed"


def test_transfers_resume_from_their_offset_across_a_restart(federation, tmp_path):
    site = join(tmp_path / "site.json", neurofed.invite("site", state=federation.state), Role.SITE)
    neurofed.submit(plan(), state=federation.state)
    call, model = {"metadata": link.METADATA, "timeout": 60}, Tensors.pack(first_weights())

    def assigned(kind):
        def look():
            orders = stub.Attend(iter([pb.AttendRequest()]), **call)
            return next((order.assignment for order in orders if order.assignment.task.HasField(kind)), None)

        return wait_for(look).step_id

    def upload(step, pieces):
        requests = (pb.UploadRequest(step_id=step, offset=offset, chunk=chunk) for offset, chunk in pieces)
        return stub.Upload(requests, **call).receipt

    stub = NodeServiceStub(link.channel(site))
    cohort = {"cohort": scripted.cohort(parse_plan(plan()), {"people": 9, "scans": 9})}
    stub.Deliver(pb.DeliverRequest(step_id=assigned("prepare"), result=cohort), **call)
    offer = pb.DeliverRequest(step_id=assigned("initialise"), tensors=model.manifest)
    assert stub.Deliver(offer, **call).receipt.offset == 0
    upload(offer.step_id, list(chunks(model.payload))[:2])

    federation.kill("coordinator")
    federation.start_coordinator()
    stub = NodeServiceStub(link.channel(site))
    assert assigned("initialise") == offer.step_id
    assert stub.Deliver(offer, **call).receipt.offset == 2 * CHUNK_BYTES
    assert upload(offer.step_id, chunks(model.payload)).offset == 2 * CHUNK_BYTES, "a wrong offset is corrected"
    assert upload(offer.step_id, chunks(model.payload, 2 * CHUNK_BYTES)).verdict == pb.VERDICT_ACCEPTED

    assigned("train")
    tail = b"".join(part.chunk for part in stub.Download(pb.DownloadRequest(digest=model.digest, offset=12345), **call))
    np.testing.assert_array_equal(np.frombuffer(tail, np.uint8), model.payload[12345:])


def start_again(federation):
    return cli("coordinator", "--state", federation.state, "--listen", "127.0.0.1:0", "--metrics", "off")


def test_a_lost_ca_is_never_replaced(federation):
    federation.kill("coordinator")
    (federation.state / "authority.pem").unlink()

    assert "Restore it from a backup" in start_again(federation).stderr
    assert not (federation.state / "authority.pem").exists()


def test_a_state_folder_and_a_port_have_one_coordinator(federation, tmp_path):
    assert "Another process is using" in start_again(federation).stderr
    second = cli("coordinator", "--state", tmp_path / "other", "--listen", federation.address, "--metrics", "off")
    assert "Cannot listen" in second.stderr


@pytest.mark.parametrize("what", ["folder", "database"])
def test_state_from_a_newer_release_is_refused(federation, what):
    federation.processes["coordinator"].terminate()
    assert federation.processes["coordinator"].wait(60) == 0
    if what == "folder":
        (federation.state / "format").write_text("neurofed coordinator 99\n")
    else:
        with closing(sqlite3.connect(federation.state / "coordinator.sqlite")) as database:
            database.execute("PRAGMA user_version=99")

    assert "format version 99" in start_again(federation).stderr
