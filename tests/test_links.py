"""Runs over the links that hospitals have, with real processes."""

import socket
import sys

import pytest
from safetensors.numpy import load_file

import neurofed
from neurofed_common.address import Address
from neurofed_common.transfer import CHUNK_BYTES
from support.datasets import plan
from support.federation import Federation, free_port, wait_for
from support.heavy import MODEL_BYTES
from support.relays import Proxy, Relay


@pytest.fixture
def front():
    with Relay(None) as relay:
        yield relay


@pytest.fixture
def federation(front, tmp_path):
    """Its sites know only the relay in front of it."""
    with Federation(tmp_path, "--public-address", front.address) as federation:
        front.target = federation.address
        yield federation


def first_weight(out):
    """A scripted site adds one to it in each round."""
    return load_file(out / "model.safetensors")["weight"][0, 0]


def test_an_upload_that_is_cut_at_90_percent_sends_again_only_a_few_chunks(federation, front, tmp_path):
    (data := tmp_path / "heavy").mkdir()
    front.cut_after = 1.9 * MODEL_BYTES  # the first weights go up, and then the trained ones
    invitation = neurofed.invite("heavy", state=federation.state)
    federation.start("heavy", [sys.executable, "-m", "support.heavy", data, invitation])

    federation.train(tmp_path / "out", rounds=1, sites=["heavy"])

    assert (front.cuts, first_weight(tmp_path / "out")) == (1, 1)
    assert 0 < front.bytes_up - 2 * MODEL_BYTES < 4 * CHUNK_BYTES
    assert federation.tasks_done("heavy", "test").count("train 1") == 1


def test_a_site_joins_and_trains_through_a_proxy_that_wants_a_password(federation, front, tmp_path):
    with Proxy({front.address: federation.address}, login="ada:s3cret/word") as proxy:
        front.close()  # so there is no way round
        federation.start_scripted("a", scans=10, adds=1, route={"proxy": f"http://ada:s3cret%2Fword@{proxy.address}"})
        wait_for(lambda: "Connected" in (log := federation.log("a")) or "Error" in log)
        assert proxy.bytes_up, federation.log("a")
        federation.train(tmp_path / "out", rounds=3, sites=["a"])

    assert first_weight(tmp_path / "out") == 3
    assert not [path for path in (tmp_path / "a" / "state").glob("*.json*") if "s3cret" in path.read_text()]
    assert "s3cret" not in federation.log("a")


def test_a_nat_that_forgets_idle_flows_keeps_a_site_that_trains_for_longer(federation, front, tmp_path):
    front.idle_seconds = 4
    with socket.create_connection(Address.parse(front.address)):  # one that does fall idle
        federation.start_scripted("a", scans=10, adds=1, seconds=6)
        federation.train(tmp_path / "out", rounds=1, sites=["a"])

    assert first_weight(tmp_path / "out") == 1
    assert (front.forgotten, federation.log("a").count("Connected")) == (1, 1)


def test_a_run_outlasts_a_move_behind_its_load_balancer_and_then_a_new_address(federation, front, tmp_path):
    def move():
        federation.kill("coordinator")
        federation.address = f"127.0.0.1:{free_port()}"
        federation.start_coordinator()

    federation.start_scripted("a", scans=10, adds=1, faulty=True)
    run = neurofed.submit(plan(name="stall", rounds=3, sites=["a"]), state=federation.state)
    wait_for(lambda: "train 2" in federation.tasks_done("a", "stall"))

    move()
    front.target = federation.address
    federation.wait_online("a")

    front.close()
    move()
    for script in ({"route": {"address": federation.address}}, {}):  # the second start shows that it is remembered
        starts = federation.log("a").count(f"Connected to {federation.address}")
        federation.kill("a")
        federation.start_scripted("a", scans=10, adds=1, faulty=bool(script), **script)
        wait_for(lambda: federation.log("a").count(f"Connected to {federation.address}") > starts)  # noqa: B023
    neurofed.watch(run, out=tmp_path / "out", state=federation.state, progress=False)

    assert first_weight(tmp_path / "out") == 3
