"""A provisioned NVIDIA FLARE federation, given a folder, weights, a number of sites and of rounds.

The job holds a copy of this file, for its controller and its executor, which changes one number.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
from nvflare.apis.dxo import from_shareable
from nvflare.apis.executor import Executor
from nvflare.app_common.abstract.fl_model import FLModel
from nvflare.app_common.workflows.fedavg import FedAvg
from nvflare.fuel.flare_api.flare_api import new_secure_session

ADMIN = "admin@example.org"
POLL = 0.05  # seconds. Its defaults are 2 for a site's requests and 0.5 for the controller


class Stamped(FedAvg):
    def __init__(self, weights, out, sites, rounds):
        super().__init__(num_clients=sites, num_rounds=rounds, persistor_id="", task_check_period=POLL)
        self.weights, self.out, self.stamps = weights, out, []

    def load_model(self):
        self.stamps.append(time.monotonic())
        return FLModel(params=dict(np.load(self.weights)))

    def save_model(self, model):
        self.stamps.append(time.monotonic())
        if len(self.stamps) > self.num_rounds:
            status = Path("/proc/self/status").read_text()
            peak = int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
            Path(self.out).write_text(json.dumps({"stamps": self.stamps, "peak_mb": peak}))


class Idle(Executor):
    def execute(self, task_name, shareable, fl_ctx, abort_signal):
        given = from_shareable(shareable)
        last = next(reversed(given.data))
        given.data[last] = given.data[last] + 1
        return given.to_shareable()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def provision(folder, sites):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    parties = [
        {"name": "localhost", "type": "server", "fed_learn_port": port},
        {"name": ADMIN, "type": "admin", "role": "project_admin"},
        *({"name": site, "type": "client"} for site in sites),
    ]
    builders = "workspace.WorkspaceBuilder", "static_file.StaticFileBuilder", "cert.CertBuilder"
    project = {
        "api_version": 3,
        "name": "speed",
        "description": "",
        "participants": [{"org": "x"} | one for one in parties],
    }
    project["builders"] = [
        {"path": f"nvflare.lighter.impl.{name}"} for name in (*builders, "signature.SignatureBuilder")
    ]
    write(folder / "project.yml", project)
    command = Path(sys.executable).with_name("nvflare"), "provision", "-p", "project.yml", "-w", "kits"
    subprocess.run(command, check=True, cwd=folder, stdout=sys.stderr)
    return folder / "kits" / "speed" / "prod_00"


def write_job(job, settings):
    write(job / "meta.json", {"name": "speed", "deploy_map": {"app": ["@ALL"]}, "min_clients": settings["sites"]})
    common = {"format_version": 2, "task_data_filters": [], "task_result_filters": [], "components": []}
    workflows = [{"id": "fedavg", "path": "flare.Stamped", "args": settings}]
    server = {"server": {"task_request_interval": POLL}, "workflows": workflows}
    write(job / "app/config/config_fed_server.json", common | server)
    executors = [{"tasks": ["train"], "executor": {"path": "flare.Idle"}}]
    write(job / "app/config/config_fed_client.json", common | {"executors": executors})
    (job / "app/custom").mkdir()
    shutil.copy(__file__, job / "app/custom")
    return job


def stop_children():
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            child.kill()


def main(folder, weights, count, rounds):
    sites, out = [f"site-{index}" for index in range(count)], folder / "found.json"
    kits = provision(folder, sites)
    try:
        for name in ("localhost", *sites):
            role = "client" if name in sites else "server"
            command = sys.executable, "-m", f"nvflare.private.fed.app.{role}.{role}_train", "-m", kits / name
            settings = "secure_train=true", f"uid={name}", "org=x", "config_folder=config"
            subprocess.Popen([*command, "-s", f"fed_{role}.json", "--set", *settings], stdout=sys.stderr, cwd=folder)
        session = new_secure_session(ADMIN, str(kits / ADMIN), timeout=120)
        while len(session.get_system_info().client_info) < count:
            time.sleep(1)
        job = write_job(folder / "job", {"weights": weights, "out": str(out), "sites": count, "rounds": rounds})
        job = session.submit_job(str(job))
        while not out.exists() and not session.get_job_meta(job)["status"].startswith("FINISHED"):
            time.sleep(2)
        print(out.read_text(), flush=True)
    except Exception:
        traceback.print_exc()
    stop_children()
    os._exit(0)  # the session's threads would keep it alive


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
