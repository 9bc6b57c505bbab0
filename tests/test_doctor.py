"""Each of the doctor's findings, against a real coordinator or a mock on loopback."""

import json
import os
import shutil
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta

import grpc
import pytest
import torch
from cryptography import x509
from cryptography.hazmat.primitives import hashes

import neurofed
from neurofed.diagnosis import handshake, machine, membership
from neurofed_common import link
from neurofed_common.address import Address
from neurofed_common.identity import Credential, Identity, Role, certificate_pem, key_pem, new_key
from neurofed_common.invitation import write_invitation
from neurofed_coordinator.authority import Authority
from support.federation import Federation, cli, free_port, wait_for
from support.relays import Listener, Proxy

NAME = "coordinator.invalid"  # which only the tests' proxies know
ELSEWHERE = f"{NAME}:7443"
PASSWORD = "s3cret/word"


@pytest.fixture(autouse=True)
def no_outside(monkeypatch):
    """No proxy of this machine's, and a resolver that knows loopback alone."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    resolve = socket.getaddrinfo

    def loopback_only(host, *arguments, **keywords):
        if host not in ("127.0.0.1", "localhost"):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return resolve(host, *arguments, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Federation(tmp_path_factory.mktemp("doctor")) as federation:
        yield federation


@pytest.fixture(scope="module")
def login(served):
    neurofed.login(neurofed.invite("ada", role="researcher", state=served.state), login=served.folder / "ada.json")
    return served.folder / "ada.json"


def fault(**options):
    """The code and the message of the one fault."""
    diagnosis = neurofed.doctor(**options)
    (found,) = [finding for finding in diagnosis.findings if finding.status == "fault"]
    assert not diagnosis.healthy
    return found.code, found.message


def test_an_invitation_is_not_used_up_and_a_running_node_is_not_disturbed(served):
    (folder := served.folder / "site").mkdir()
    (folder / "invitation").write_text(neurofed.invite("site", state=served.state))
    options = {"state": folder / "state", "invite": folder / "invitation"}
    before = neurofed.doctor(**options)
    assert not (folder / "state").exists()

    served.start_scripted("site", scans=10, adds=1)
    served.wait_online("site")
    after = neurofed.doctor(**options)

    for diagnosis, words in ((before, 'The invitation for "site"'), (after, 'The certificate of "site"')):
        found = {finding.check: finding for finding in diagnosis.findings}
        assert list(found) == ["port", "tls", "certificate", "version", "clock", "gpu", "disk"]
        assert diagnosis.healthy
        assert words in found["certificate"].message
    assert fault(invite=folder / "invitation")[0] == "invitation-used"
    assert "WARNING" not in served.log("site")
    assert wait_for(lambda: served.log("site").count("Connected")) == 1


def test_the_command_prints_json_and_its_status_tells_of_a_fault(served, login):
    well = cli("doctor", "--login", login, "--coordinator", served.address.replace("127.0.0.1", "localhost"), "--json")
    assert (well.returncode, json.loads(well.stdout)["healthy"]) == (0, True)
    assert [one["check"] for one in json.loads(well.stdout)["findings"]][:3] == ["dns", "port", "tls"]

    closed = cli("doctor", "--login", login, "--coordinator", f"127.0.0.1:{free_port()}")
    assert closed.returncode == 1
    assert closed.stdout.split()[:2] == ["FAULT", "port"]
    assert Credential.load(login).address == served.address


def test_an_unknown_name(login):
    code, message = fault(login=login, coordinator=ELSEWHERE)
    assert code == "dns-unknown"
    assert NAME in message


def test_a_closed_port_and_a_filtered_one(login):
    assert fault(login=login, coordinator=f"127.0.0.1:{free_port()}")[0] == "port-closed"
    # With its queue full, the kernel drops each new connection's packets, as a firewall does.
    with socket.create_server(("127.0.0.1", 0), backlog=0) as full, socket.create_connection(full.getsockname()):
        assert fault(login=login, coordinator=str(Address(*full.getsockname())), timeout=0.3)[0] == "port-filtered"


def test_a_proxy_that_works_and_one_that_is_needed(served, login, monkeypatch):
    with Proxy({ELSEWHERE: served.address}) as proxy:
        monkeypatch.setenv("ALL_PROXY", proxy.url)
        code, message = fault(login=login, coordinator=ELSEWHERE)
        assert code == "proxy-needed"
        assert '--proxy "$ALL_PROXY"' in message

        assert neurofed.doctor(login=login, coordinator=ELSEWHERE, proxy=proxy.url).healthy
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
        assert neurofed.doctor(login=login, coordinator=ELSEWHERE).healthy


def test_each_way_that_a_proxy_fails_is_told_apart_and_no_password_is_shown(served, login, monkeypatch):
    def ntlm(client):
        client.recv(4096)
        client.sendall(b"HTTP/1.1 407 No\r\nProxy-Authenticate: NTLM\r\n\r\n")

    routes, right = {ELSEWHERE: served.address, f"{NAME}:1": f"127.0.0.1:{free_port()}"}, "ada:s3cret%2Fword@"
    with Proxy(routes, f"ada:{PASSWORD}") as proxy, Listener(ntlm) as windows, Listener(lambda _: None) as mute:
        for url, address, code, words in [
            (f"{right}127.0.0.1:{free_port()}", ELSEWHERE, "proxy-unreachable", "refused"),
            (f"{right}proxy.invalid:3128", ELSEWHERE, "proxy-unreachable", "not known"),
            (f"{right}{mute.address}", ELSEWHERE, "proxy-silent", "HTTP CONNECT"),
            (proxy.address, ELSEWHERE, "proxy-password", "wants a user name"),
            (f"ada:s3cret@{proxy.address}", ELSEWHERE, "proxy-password", "refused the user name or password"),
            (f"{right}{windows.address}", ELSEWHERE, "proxy-password", "NTLM"),
            (f"{right}{proxy.address}", f"{NAME}:2", "proxy-refused", "HTTP 403"),
            (f"{right}{proxy.address}", f"{NAME}:1", "proxy-cannot-reach", "HTTP 503"),
            (f"ada:{PASSWORD}@{proxy.address}", ELSEWHERE, "proxy-malformed", "%2F"),
        ]:
            monkeypatch.setenv("https_proxy", f"http://{url}")
            found, message = fault(login=login, coordinator=address)
            assert (found, words in message, "s3cret" in message) == (code, True, False), message
        well = neurofed.doctor(login=login, coordinator=ELSEWHERE, proxy=f"http://{right}{proxy.address}")
    assert well.healthy
    assert "s3cret" not in well.model_dump_json()


def impostor(folder, issuer):
    key, name, now = new_key(), x509.Name.from_rfc4514_string(issuer), datetime.now(UTC)
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, now, now).sign(key, hashes.SHA256())
    (folder / "impostor.pem").write_text(key_pem(key) + certificate_pem(certificate))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "impostor.pem")
    return Listener(lambda client: context.wrap_socket(client, server_side=True).close())


@pytest.mark.parametrize(
    ("issuer", "code"),
    [("CN=Hospital Firewall CA,O=St Elsewhere", "tls-intercepted"), ("CN=NeuroFed 0badf00d", "tls-other-federation")],
)
def test_a_strangers_certificate_has_its_issuer_named(login, tmp_path, issuer, code):
    with impostor(tmp_path, issuer) as server:
        found, message = fault(login=login, coordinator=server.address)
    assert found == code
    assert issuer in message


@pytest.mark.parametrize(("reply", "code"), [(b"", "tls-cut"), (b"HTTP/1.1 400 Bad\r\n\r\n", "tls-other-service")])
def test_a_port_that_speaks_no_tls(login, reply, code):
    with Listener(lambda client: client.recv(2**16) and client.sendall(reply)) as server:
        assert fault(login=login, coordinator=server.address)[0] == code


def shift_clock(monkeypatch, shift):
    class Shifted(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(zone) + shift

    for module in (handshake, membership, link):
        monkeypatch.setattr(module, "datetime", Shifted)


@pytest.mark.parametrize(
    ("shift", "code", "words"),
    [
        (timedelta(minutes=-10, seconds=-30), "clock-drifting", "behind"),
        (timedelta(days=8), "clock-wrong", "ahead of"),  # by which the invitation seems to have expired
        (timedelta(hours=-3), "clock-wrong", "too early"),
        (timedelta(days=9000), "clock-wrong", "too late"),
    ],
)
def test_a_wrong_clock_is_not_taken_for_an_expired_certificate(served, monkeypatch, shift, code, words):
    invitation = neurofed.invite("grace", role="researcher", state=served.state)
    shift_clock(monkeypatch, shift)
    diagnosis = neurofed.doctor(invite=invitation)
    (found,) = [finding for finding in diagnosis.findings if finding.status != "ok"]
    assert (found.code, words in found.message, diagnosis.healthy) == (code, True, code == "clock-drifting")


def test_an_expired_certificate_and_an_expired_invitation(served, tmp_path):
    authority, past = Authority.load(served.state / "authority.pem"), timedelta(minutes=-5)
    authority.credential(Identity("ada", Role.RESEARCHER), served.address, past).save(tmp_path / "login.json")
    invitee = authority.credential(Identity("late", Role.INVITEE), served.address, past)

    code, message = fault(login=tmp_path / "login.json")
    assert (code, "invite --renew ada" in message) == ("certificate-expired", True)
    code, message = fault(invite=write_invitation(invitee, Role.RESEARCHER))
    assert (code, "new invitation" in message) == ("certificate-expired", True)


def test_a_revoked_certificate(served, tmp_path):
    neurofed.login(neurofed.invite("gone", role="researcher", state=served.state), login=tmp_path / "login.json")
    neurofed.revoke("gone", state=served.state)
    assert fault(login=tmp_path / "login.json")[0] == "certificate-revoked"


@contextmanager
def coordinator_without_greeting(state):
    authority = Authority.load(state / "authority.pem")
    key, certificate = authority.server_pair(timedelta(days=1))
    with ThreadPoolExecutor(1) as threads, ExitStack() as stack:
        server = grpc.server(threads)
        tls = grpc.ssl_server_credentials([(key.encode(), certificate_pem(certificate).encode())])
        port = server.add_secure_port("127.0.0.1:0", tls)
        server.start()
        stack.callback(lambda: server.stop(None).wait())
        yield f"127.0.0.1:{port}"


def test_another_version(served, login, monkeypatch):
    with coordinator_without_greeting(served.state) as address:
        assert fault(login=login, coordinator=address)[0] == "version-mismatch"
    monkeypatch.setattr(link, "METADATA", ((link.PROTOCOL_KEY, "99"),))
    code, message = fault(login=login)
    assert (code, "'99'" in message) == ("version-mismatch", True)


@pytest.mark.parametrize(
    ("cuda", "driver", "visible", "code"),
    [
        (None, "550.1", None, "gpu-cpu-build"),
        ("12.8", None, None, "gpu-no-driver"),
        ("12.8", "550.1", "", "gpu-hidden"),
        ("12.8", "470.1", None, "gpu-unusable"),
    ],
)
def test_a_missing_gpu_is_a_warning_with_its_reason(served, monkeypatch, cuda, driver, visible, code):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(machine, "_driver_version", lambda: driver)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    diagnosis = neurofed.doctor(invite=neurofed.invite("new", state=served.state))
    assert (diagnosis.healthy, diagnosis.findings[-1].code) == (True, code)


@pytest.mark.parametrize(("free", "code"), [(2e8, "disk-full"), (5e9, "disk-low"), (5e10, "ok")])
def test_too_little_disk(served, monkeypatch, free, code):
    usage = shutil.disk_usage(served.state)._replace(free=free)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    diagnosis = neurofed.doctor(served.state)
    assert (diagnosis.healthy, diagnosis.findings[-1].code) == (code != "disk-full", code)
