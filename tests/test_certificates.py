"""Renewal, expiry, rekeying and revocation, over real processes."""

import shutil
import time
from datetime import UTC, datetime

import grpc
import pytest

import neurofed
from neurofed_common import link
from neurofed_common.enrolment import join
from neurofed_common.identity import Credential, Role, fingerprint
from neurofed_common.v1 import control_pb2, node_pb2
from neurofed_common.v1.control_pb2_grpc import ControlServiceStub
from neurofed_common.v1.node_pb2_grpc import NodeServiceStub
from neurofed_coordinator.services.gate import MAX_CALLS
from support.datasets import plan
from support.federation import Federation, cli, wait_for

CALL = {"metadata": link.METADATA, "timeout": 60}


def credential_of(federation, site):
    return Credential.load(federation.folder / site / "state" / "credential.json")


def test_a_run_outlives_every_certificate_and_a_site_that_was_off_is_told_how_to_come_back(tmp_path):
    with Federation(tmp_path, "--certificate-lifetime", "12 s") as federation:
        for site in ("a", "off"):
            federation.start_scripted(site, scans=10, adds=1, seconds=1)
        federation.wait_online("a", "off")
        federation.kill("off")
        login = tmp_path / "login.json"
        neurofed.login(neurofed.invite("ada", role="researcher", state=federation.state), login=login)
        firsts = credential_of(federation, "a"), Credential.load(login), federation.owner

        result = neurofed.run(plan(rounds=13, sites=["a"]), out=tmp_path / "out", login=login, progress=False)

        assert result.rounds == 13
        assert max(first.parsed.not_valid_after_utc for first in firsts) < datetime.now(UTC)
        assert fingerprint(credential_of(federation, "a").parsed) == fingerprint(firsts[0].parsed)
        assert federation.tasks_done("a", "test").count("train 7") == 1

        federation.start_scripted("off", scans=10, adds=1)
        assert federation.processes["off"].wait(60) == 1
        assert "`neurofed invite --renew off`" in federation.log("off")
        (tmp_path / "off" / "invitation").write_text(
            cli("invite", "--renew", "off", "--state", federation.state).stdout
        )
        federation.start_scripted("off", scans=10, adds=1)
        federation.wait_online("off")


def test_rekeying_keeps_the_old_key_until_the_invitation_is_used_and_then_ends_its_streams(federation, tmp_path):
    old = join(tmp_path / "site.json", neurofed.invite("site", state=federation.state), Role.SITE)
    invitation = neurofed.invite("site", renew=True, state=federation.state)
    beats = (node_pb2.AttendRequest() for _ in iter(lambda: time.sleep(0.2), 0))
    orders = NodeServiceStub(link.channel(old)).Attend(beats, **CALL)
    next(orders)

    new = join(tmp_path / "site.json", invitation, Role.SITE)

    assert fingerprint(new.parsed) != fingerprint(old.parsed)
    with pytest.raises(grpc.RpcError, match="given a new key"):
        next(orders)
    with pytest.raises(neurofed.NeuroFedError, match="has been used"):
        join(tmp_path / "thief.json", invitation, Role.SITE)
    with pytest.raises(neurofed.NeuroFedError, match='no member "stranger"'):
        neurofed.invite("stranger", renew=True, state=federation.state)


def test_revoking_ends_a_stream_that_has_nothing_to_say_and_calls_are_limited_over_all_connections(
    federation, tmp_path
):
    join(tmp_path / "site.json", neurofed.invite("absent", state=federation.state), Role.SITE)
    ada = join(
        tmp_path / "ada.json", neurofed.invite("ada", role="researcher", state=federation.state), Role.RESEARCHER
    )
    request = control_pb2.WatchRunRequest(run=neurofed.submit(plan(), login=tmp_path / "ada.json"))
    watches = [ControlServiceStub(link.channel(ada)).WatchRun(request, **CALL) for _ in range(MAX_CALLS)]
    for watch in watches:
        next(watch)
    with pytest.raises(neurofed.NeuroFedError, match=f"{MAX_CALLS} calls open"):
        neurofed.runs(login=tmp_path / "ada.json")

    neurofed.revoke("ada", state=federation.state)

    for watch in watches:
        with pytest.raises(grpc.RpcError, match="was revoked"):
            list(watch)


def test_of_two_nodes_with_one_identity_one_stops(federation):
    federation.start_scripted("a", scans=10, adds=1)
    federation.wait_online("a")
    shutil.copytree(federation.folder / "a", federation.folder / "copy")
    federation.start_scripted("copy", scans=10, adds=1)

    stopped = wait_for(lambda: [name for name in ("a", "copy") if federation.processes[name].poll()])
    assert "Another node has connected" in federation.log(stopped[0])
