"""A federation of containers, whose sites join with the very line that `invite` prints."""

import json
import os
import tempfile
from pathlib import Path

import pytest

import neurofed
from containers import COORDINATOR_IMAGE, GATEWAY, HARDENED, NODE_IMAGE, VERSION, ask, attempt, inspect, logs, run
from support.datasets import plan, write_site
from support.federation import wait_for

STEWARD = 4321  # a user whom the image does not know


def start_coordinator(volume):
    options = "--detach", "--name=coordinator", "--publish=7443:7443", f"--volume={volume}:/state", *HARDENED
    run("podman", "run", *options, COORDINATOR_IMAGE, f"--public-address={GATEWAY}:7443")
    wait_for(lambda: "Listening" in logs("coordinator"))


def invite(*arguments):
    return attempt("podman", "exec", "coordinator", "neurofed", "invite", *arguments)


def wait_online(count):
    wait_for(lambda: [site["state"] for site in ask("coordinator", "sites")].count("online") == count)


@pytest.fixture(scope="module")
def login():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "id").write_text(f"#!/bin/sh\necho {STEWARD}\n")
        (folder / "id").chmod(0o755)
        start_coordinator("federation")
        for seed, site in enumerate(["a", "St. Mary's"]):
            write_site(data := folder / f"my scans {seed}", people=50, seed=seed)
            run("chown", "-R", f"{STEWARD}:{STEWARD}", data)
            run("chmod", "-R", "go=", data)
            (line,) = (line for line in invite(site).stderr.splitlines() if "docker run" in line)
            run("sh", "-c", line, cwd=data, env={"PATH": f"{folder}:{os.environ['PATH']}"})
        neurofed.login(invite("ada", "--role=researcher").stdout.strip(), login=folder / "login.json")
        wait_online(2)
        yield folder / "login.json"


def test_the_coordinators_image_is_small_and_has_no_torch(capsys):
    base, coordinator, node = (inspect(image)["Size"] / 1e6 for image in ("test-base", COORDINATOR_IMAGE, NODE_IMAGE))
    with capsys.disabled():
        print(f"\nMB: base {base:.0f}, coordinator +{coordinator - base:.0f}, node +{node - base:.0f}")
    assert coordinator - base < 200
    assert (
        "No module named 'torch'"
        in attempt("podman", "run", "--rm", "--entrypoint=python", COORDINATOR_IMAGE, "-c", "import torch").stderr
    )


@pytest.mark.parametrize("image", [COORDINATOR_IMAGE, NODE_IMAGE])
def test_images_are_labelled_and_not_root(image):
    config = inspect(image)["Config"]
    assert config["User"] == "10001:10001"
    assert config["Labels"]["org.opencontainers.image.version"] == VERSION


def test_containers_finish_a_run(login, tmp_path):
    result = neurofed.run(plan(rounds=12, training={"epochs": 2}), out=tmp_path, login=login, progress=False)

    assert set(result.sites) == {"a", "St. Mary's"}
    assert result.test.mae < result.test.baseline_mae / 2
    node = inspect("neurofed-a")
    assert (node["Config"]["User"], node["HostConfig"]["ReadonlyRootfs"]) == (f"{STEWARD}:{STEWARD}", True)
    assert node["HostConfig"]["ShmSize"] <= 64 * 2**20


def test_densenet_trains_in_a_container_too(login, tmp_path):
    coarse = plan(
        model="densenet121",
        input={"modality": "T1w", "preprocess": "none", "shape": [32, 32, 32]},
        rounds=1,
        sites=["a"],
    )
    assert neurofed.run(coarse, out=tmp_path, login=login, progress=False).traffic.bytes_up > 90e6


@pytest.mark.parametrize("container", ["coordinator", "neurofed-a"])
def test_a_container_is_healthy_stops_cleanly_and_comes_back(login, container):
    run("podman", "healthcheck", "run", container)
    closed_port = "--env=NEUROFED_METRICS=127.0.0.1:1"
    assert attempt("podman", "exec", closed_port, container, "python", "/opt/healthcheck.py").returncode == 1

    run("podman", "stop", "--time=60", container)
    assert inspect(container)["State"]["ExitCode"] == 0
    run("podman", "start", container)
    wait_online(2)


def test_a_backup_restores_into_a_new_volume_as_the_manual_says(login, tmp_path):
    finished = neurofed.run(plan(rounds=1), out=tmp_path / "before", login=login, progress=False)
    run("sh", "-c", "docker exec coordinator neurofed backup --out - > backup.tar.gz", cwd=tmp_path)
    run("podman", "stop", "coordinator")
    run("podman", "rm", "coordinator")
    run("podman", "volume", "rm", "federation")

    container = f"docker run --rm --interactive --entrypoint neurofed --volume restored:/state {COORDINATOR_IMAGE}"
    run("sh", "-c", f"{container} restore - < backup.tar.gz", cwd=tmp_path)
    start_coordinator("restored")

    wait_online(2)
    assert neurofed.fetch(finished.run, out=tmp_path / "after", login=login) == finished


def test_logs_are_json_on_request():
    run("podman", "run", "--detach", "--name=json", "--env=NEUROFED_LOG_FORMAT=json", *HARDENED, COORDINATOR_IMAGE)
    wait_for(lambda: "Listening" in logs("json"))
    assert {json.loads(line)["level"] for line in logs("json").splitlines()} == {"INFO"}
