"""Seconds a round, and the coordinator's peak memory, with DenseNet121's 45 MB state and a trainer that does nothing.

NeuroFed runs as it always does: mutual TLS, checked updates, a validation step and a durable checkpoint.
Flower runs `start_server`, its fastest mode, with server-side TLS, and neither evaluation nor checkpoints.
On both sides a site changes one number, so that no transfer can be skipped. The sides take turns.
"""

import argparse
import csv
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import numpy as np

import neurofed
from neurofed_common.identity import OWNER_FILE
from neurofed_common.plan import parse_plan

PARTIES = Path(__file__).parent / "parties"
WARMUP_ROUNDS = 2
PLAN = {"name": "speed", "input": {"modality": "T1w"}, "label": "age", "model": "densenet121"}
ENVIRONMENT = os.environ | {
    "PYTHONPATH": str(PARTIES),
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "no_proxy": "localhost,127.0.0.1",
}


def write_weights(path):
    """Every tensor differs from every other, since Flower sends equal ones once."""
    from neurofed_node.models import build_network

    rng, state = np.random.default_rng(0), build_network(parse_plan(PLAN)).state_dict()
    arrays = {
        name: rng.random(tensor.shape, np.float32) if tensor.is_floating_point() else np.array(index)
        for index, (name, tensor) in enumerate(state.items())
    }
    np.savez(path, **arrays)


def start(stack, *command, **options):
    process = stack.enter_context(subprocess.Popen(command, env=ENVIRONMENT, stderr=subprocess.DEVNULL, **options))
    stack.callback(process.terminate)
    return process


def peak_mb(process):
    status = dict(line.split(":", 1) for line in Path(f"/proc/{process.pid}/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024 / 1e6


def neurofed_side(folder, weights, sites, rounds, masked=False):
    state, names = folder / "coordinator", [f"site-{index}" for index in range(sites)]
    with ExitStack() as stack:
        options = f"--state={state}", "--listen=127.0.0.1:0", "--metrics=off"
        coordinator = start(stack, sys.executable, "-m", "neurofed", "coordinator", *options)
        while not (state / OWNER_FILE).exists():
            time.sleep(0.05)
        for name in names:
            start(
                stack,
                sys.executable,
                PARTIES / "idle_node.py",
                weights,
                folder / name,
                neurofed.invite(name, state=state),
            )
        plan = PLAN | {"rounds": rounds, "sites": names, "training": {"patience": rounds}}
        plan["privacy"] = {"secure_aggregation": masked}
        result = neurofed.run(plan, out=folder / "run", state=state, progress=False)
        assert result.traffic.bytes_down > 45e6 * sites * rounds
        with (folder / "run" / "history.csv").open() as file:
            seconds = [float(row["seconds"]) for row in csv.DictReader(file)]
        return seconds, peak_mb(coordinator)


def flower_side(folder, weights, sites, rounds, python):
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost -days 1"
    files = "-keyout", folder / "key.pem", "-out", folder / "certificate.pem"
    subprocess.run(
        [*request.split(), "-addext", "subjectAltName=IP:127.0.0.1", *files], check=True, capture_output=True
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with ExitStack() as stack:
        party = python, PARTIES / "flower.py", address, folder
        server = start(stack, *party, weights, str(sites), str(rounds), stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        server.stdout.readline()  # it is listening
        for _ in range(sites):
            start(stack, *party)
        stamps = json.loads(server.stdout.readline())
        return [later - earlier for earlier, later in pairwise(stamps)], peak_mb(server)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flower-python", type=Path, help="an interpreter that has flwr")
    parser.add_argument("--sites", type=int, nargs="+", default=[3, 10])
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--masked", action="store_true", help="also with secure aggregation")
    options = parser.parse_args()
    sides = {"neurofed": neurofed_side}
    if options.masked:
        sides["masked"] = lambda *arguments: neurofed_side(*arguments, masked=True)
    if options.flower_python:
        sides["flower"] = lambda *arguments: flower_side(*arguments, options.flower_python)

    results = {}
    with tempfile.TemporaryDirectory() as top:
        write_weights(weights := Path(top, "weights.npz"))
        for sites in options.sites:
            seconds, peaks = {side: [] for side in sides}, {side: [] for side in sides}
            for _ in range(options.repeats):
                for side, measure in sides.items():
                    with tempfile.TemporaryDirectory(dir=top) as folder:
                        times, peak = measure(Path(folder), weights, sites, options.rounds + WARMUP_ROUNDS)
                    seconds[side] += times[WARMUP_ROUNDS:]
                    peaks[side].append(peak)
            found = results[sites] = {
                side: {"s_per_round": round(statistics.median(seconds[side]), 3), "peak_mb": round(max(peaks[side]))}
                for side in sides
            }
            if "flower" in found:
                found["ratio"] = round(found["flower"]["s_per_round"] / found["neurofed"]["s_per_round"], 2)
            print(f"{sites} sites: {found}", flush=True)
    ratios = [found["ratio"] for found in results.values() if "ratio" in found]
    print(json.dumps({"ratio": min(ratios, default=None), "sites": results}))


if __name__ == "__main__":
    main()
