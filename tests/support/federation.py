"""A coordinator and nodes as real processes on loopback."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import neurofed
from neurofed_common.identity import OWNER_FILE, Credential
from support.datasets import plan

NEUROFED = [sys.executable, "-m", "neurofed"]
ENVIRONMENT = {key: value for key, value in os.environ.items() if not key.startswith("NEUROFED_")}
ENVIRONMENT["PYTHONPATH"] = str(Path(__file__).parents[1])


def cli(*arguments, env=None, cwd=None):
    command = [*NEUROFED, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT | (env or {}), cwd=cwd, timeout=280)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return outcome


class Federation:
    program = NEUROFED  # that runs the coordinator

    def __init__(self, folder, *options):
        """`options` are the coordinator's."""
        self.options = options
        self.folder = folder
        self.state = folder / "coordinator"
        self.address, self.metrics = (f"127.0.0.1:{free_port()}" for _ in range(2))
        self.processes = {}

    def __enter__(self):
        self.start_coordinator()
        return self

    def __exit__(self, *_):
        for name in list(self.processes):
            self.kill(name)

    def start(self, name, command):
        with (self.folder / f"{name}.log").open("a") as log:
            self.processes[name] = subprocess.Popen(list(map(str, command)), stderr=log, env=ENVIRONMENT)

    def kill(self, name):
        with self.processes.pop(name) as process:
            process.kill()

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def start_coordinator(self):
        options = "--state", self.state, "--listen", self.address, "--metrics", self.metrics
        (self.state / OWNER_FILE).unlink(missing_ok=True)
        self.start("coordinator", [*self.program, "coordinator", *options, *self.options])
        wait_for(lambda: (self.state / OWNER_FILE).exists() or self.processes["coordinator"].poll() is not None)
        assert self.processes["coordinator"].poll() is None, self.log("coordinator")

    @property
    def owner(self):
        return Credential.load(self.state / OWNER_FILE)

    def _invited(self, name):
        folder = self.folder / name
        if not folder.exists():
            folder.mkdir()
            (folder / "invitation").write_text(neurofed.invite(name, state=self.state))
        return folder

    def start_scripted(self, name, **script):
        folder = self._invited(name)
        (folder / "script.json").write_text(json.dumps(script))
        self.start(name, [sys.executable, "-m", "support.scripted", folder])

    def start_node(self, name, data, *options):
        folder = self._invited(name)
        own = "--invite", folder / "invitation", "--state", folder / "state", "--data", data
        self.start(name, [*NEUROFED, "node", *own, "--labels", "age", "--threads", 1, *options])

    def wait_online(self, *names):
        wait_for(
            lambda: set(names) <= {site.name for site in neurofed.sites(state=self.state) if site.state == "online"}
        )

    def train(self, out, **keys):
        return neurofed.run(plan(**keys), out=out, state=self.state, progress=False)

    def run_summary(self, run_id):
        return next(run for run in neurofed.runs(state=self.state) if run.id == run_id)

    def tasks_done(self, site, plan_name):
        path = self.folder / site / "done.txt"
        lines = path.read_text().splitlines() if path.exists() else []
        return [line.partition(" ")[2] for line in lines if line.startswith(f"{plan_name} ")]

    def http(self, path, address=None):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{address or self.metrics}{path}") as response:
            return response.read().decode()
