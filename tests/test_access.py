"""Who gets in, and what each role may call, against a real coordinator."""

import time
from contextlib import suppress
from datetime import timedelta

import grpc
import pytest

import neurofed
from neurofed_common import link
from neurofed_common.enrolment import join
from neurofed_common.identity import SERVER_NAME, Credential, Identity, Role, certificate_request, new_key
from neurofed_common.invitation import read_invitation
from neurofed_common.v1 import control_pb2, enrolment_pb2, node_pb2
from neurofed_common.v1.control_pb2_grpc import ControlServiceStub
from neurofed_common.v1.enrolment_pb2_grpc import EnrolmentServiceStub
from neurofed_coordinator.authority import Authority
from support.datasets import plan
from support.federation import Federation, wait_for

CALL = {"metadata": link.METADATA, "timeout": 20}
METHODS = [
    method
    for module in (control_pb2, enrolment_pb2, node_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
]
READING = {"ListSites", "SubmitRun", "ListRuns", "WatchRun", "CancelRun", "FetchRun", "Greet"}
ALLOWED = {
    "invitee": {"Enrol", "Greet"},
    "site": {"Attend", "Download", "Deliver", "Upload", "Renew", "Greet"},
    "researcher": READING | {"Renew"},
    "owner": READING | {"Invite", "Revoke"},
}


@pytest.fixture(scope="module")
def federation(tmp_path_factory):
    with Federation(tmp_path_factory.mktemp("access")) as federation:
        yield federation


def member(federation, name, role):
    invitation = neurofed.invite(name, role=role, state=federation.state)
    return join(federation.folder / f"{name}.json", invitation, Role(role))


def list_runs(channel, **call):
    """The status that the call ends with."""
    try:
        ControlServiceStub(channel).ListRuns(control_pb2.ListRunsRequest(), **(CALL | call))
    except grpc.RpcError as error:
        return error.code()
    return grpc.StatusCode.OK


@pytest.mark.parametrize("role", ALLOWED)
def test_each_role_reaches_its_own_methods_and_no_others(federation, role):
    if role == "invitee":
        credential = read_invitation(neurofed.invite("newcomer", state=federation.state), Role.SITE)
    else:
        credential = federation.owner if role == "owner" else member(federation, f"some {role}", role)
    admitted = set()
    with link.channel(credential) as channel:
        for method in METHODS:
            call = channel.stream_stream(f"/{method.containing_service.full_name}/{method.name}")(iter([b""]), **CALL)
            with suppress(grpc.RpcError):
                list(call)
            assert call.code().name in ("OK", "PERMISSION_DENIED", "FAILED_PRECONDITION")
            if call.code() != grpc.StatusCode.PERMISSION_DENIED:
                admitted.add(method.name)
    assert admitted == ALLOWED[role]


def test_a_client_with_no_certificate_or_no_tls_is_refused(federation):
    options = [("grpc.ssl_target_name_override", SERVER_NAME), ("grpc.enable_http_proxy", 0)]
    anonymous = grpc.ssl_channel_credentials(federation.owner.authority.encode())
    assert list_runs(grpc.secure_channel(federation.address, anonymous, options)) == grpc.StatusCode.UNAVAILABLE
    assert list_runs(grpc.insecure_channel(federation.address, options[1:])) == grpc.StatusCode.UNAVAILABLE
    assert list_runs(link.channel(federation.owner)) == grpc.StatusCode.OK


def test_a_foreign_certificate_is_refused_at_both_ends(federation, tmp_path):
    foreign = Authority.create(tmp_path / "ca.pem").credential(
        Identity("owner", Role.OWNER), federation.address, timedelta(days=1)
    )
    trusting = foreign.model_copy(update={"authority": federation.owner.authority})
    assert list_runs(link.channel(trusting)) == grpc.StatusCode.UNAVAILABLE

    federation.owner.model_copy(update={"authority": foreign.authority}).save(tmp_path / "login.json")
    with pytest.raises(neurofed.NeuroFedError, match="not this federation's coordinator"):
        neurofed.runs(login=tmp_path / "login.json")


def test_an_invitation_certifies_one_key_however_often_it_is_asked(federation):
    invitee = read_invitation(neurofed.invite("once", state=federation.state), Role.SITE)
    stub, key = EnrolmentServiceStub(link.channel(invitee)), new_key()

    def enrol(key):
        return stub.Enrol(enrolment_pb2.EnrolRequest(certificate_request=certificate_request(key)), **CALL).certificate

    assert enrol(key) == enrol(key)
    with pytest.raises(grpc.RpcError, match="has been used") as refusal:
        enrol(new_key())
    assert refusal.value.code() == grpc.StatusCode.PERMISSION_DENIED


def test_a_new_invitation_voids_an_unused_one_but_never_a_member(federation, tmp_path):
    old, new = (neurofed.invite("ada", role="researcher", state=federation.state) for _ in range(2))
    with pytest.raises(neurofed.NeuroFedError, match="revoked or replaced"):
        neurofed.login(old, login=tmp_path / "login.json")
    assert neurofed.login(new, login=tmp_path / "login.json") == "ada"
    assert (tmp_path / "login.json").stat().st_mode & 0o077 == 0
    with pytest.raises(neurofed.NeuroFedError, match="member already"):
        neurofed.invite("ADA", state=federation.state)


def test_a_site_invitation_cannot_be_passed_off_as_a_researchers(federation, tmp_path):
    invitation = neurofed.invite("sly", state=federation.state)
    with pytest.raises(neurofed.NeuroFedError, match="is for a site"):
        neurofed.login(invitation, login=tmp_path / "login.json")

    with pytest.raises(neurofed.NeuroFedError, match="has the role site"):
        neurofed.login(invitation.replace("-site-", "-researcher-", 1), login=tmp_path / "login.json")
    assert Credential.load(tmp_path / "login.json").identity == ("sly", Role.SITE)


def test_researchers_keep_to_their_own_runs(federation, tmp_path):
    member(federation, "absent", "site")
    member(federation, "grace", "researcher")
    member(federation, "alan", "researcher")
    grace, alan = federation.folder / "grace.json", federation.folder / "alan.json"
    run = neurofed.submit(plan(sites=["absent"]), login=grace)

    with pytest.raises(neurofed.NeuroFedError, match='belongs to "grace"'):
        neurofed.cancel(run, login=alan)
    with pytest.raises(neurofed.NeuroFedError, match='belongs to "grace"'):
        neurofed.fetch(run, out=tmp_path, login=alan)
    for reference, refusal in (("test", "no run"), ("", "Name the run")):
        with pytest.raises(neurofed.NeuroFedError, match=refusal):
            neurofed.cancel(reference, state=federation.state)
    assert neurofed.cancel(run, login=grace).status == "cancelled"


def test_a_certificate_that_expires_stops_working_on_its_open_connection(federation):
    authority = Authority.load(federation.state / "authority.pem")
    channel = link.channel(
        authority.credential(Identity("owner", Role.OWNER), federation.address, timedelta(seconds=4))
    )
    assert list_runs(channel) == grpc.StatusCode.OK
    time.sleep(4)
    assert list_runs(channel) == grpc.StatusCode.UNAUTHENTICATED


def test_revoking_a_site_ends_its_stream_and_its_run_and_it_can_be_invited_back(federation):
    federation.start_scripted("leaver", scans=10, adds=1, faulty=True)
    run = neurofed.submit(plan(name="stall", sites=["leaver"]), state=federation.state)
    wait_for(lambda: "train 2" in federation.tasks_done("leaver", "stall"))

    neurofed.revoke("leaver", state=federation.state)

    assert federation.processes["leaver"].wait(60) == 1
    assert "was revoked" in federation.log("leaver")
    assert federation.run_summary(run).status == "failed"
    (federation.folder / "leaver" / "invitation").write_text(neurofed.invite("leaver", state=federation.state))
    federation.start_scripted("leaver", scans=10, adds=1)
    federation.wait_online("leaver")


def test_another_protocol_version_is_refused(federation):
    channel = link.channel(federation.owner)
    assert list_runs(channel, metadata=[(link.PROTOCOL_KEY, "1")]) == grpc.StatusCode.FAILED_PRECONDITION


@pytest.mark.parametrize("name", ["", "../up", "=cmd()", "two\nlines", "x" * 65, "Owner"])
def test_names_that_would_not_stay_text_are_refused(federation, name):
    with pytest.raises(neurofed.NeuroFedError, match=r"cannot be a name|reserved"):
        neurofed.invite(name, state=federation.state)


def test_a_hospitals_real_name_is_a_name(federation):
    assert member(federation, "Hôpital St. Mary's", "site").identity.name == "Hôpital St. Mary's"
