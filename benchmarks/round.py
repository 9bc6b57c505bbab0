"""Seconds a round, and the server's peak memory, with DenseNet121's 45 MB state and a trainer that does nothing.

neurofed     as it always runs: mutual TLS, checked updates, a validation step and a durable checkpoint
masked       the same with secure aggregation
16bit, 8bit  the same with compression
flower       `start_server`, its fastest mode, with server-side TLS, and neither evaluation nor checkpoints
flare        NVIDIA FLARE, tuned, with TLS, and neither evaluation nor checkpoints
bare         gRPC alone: the bytes go down and up under mutual TLS, and nobody looks at them

A site changes one number, so that no transfer can be skipped. The sides take turns. The ratio is the fastest
peer's time over the first side's.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from itertools import pairwise
from pathlib import Path

from rig import PARTIES, peak_mb, rigged, write_weights

WARMUP_ROUNDS = 2
PEERS = ("flower", "flare")


def neurofed_side(rig, weights, sites, rounds, **keys):
    rig.start_coordinator()
    rig.start_sites(sites, weights, to_a_process=1 if sites <= 10 else 10)
    return rig.train(rounds, **keys), peak_mb(rig.coordinator)


def between(stamps):
    return [later - earlier for earlier, later in pairwise(stamps)]


def server_and_clients(rig, weights, sites, rounds, python, script):
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost -days 1"
    files = "-keyout", rig.folder / "key.pem", "-out", rig.folder / "certificate.pem"
    subprocess.run(
        [*request.split(), "-addext", "subjectAltName=IP:127.0.0.1", *files], check=True, capture_output=True
    )
    party, pipes = (python, "-P", PARTIES / script), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    server = rig.start("server", *party, rig.address, rig.folder, weights, str(sites), str(rounds), **pipes)
    server.stdout.readline()  # it is listening
    for _ in range(sites):
        rig.start("clients", *party, rig.public_address, rig.folder)
    return between(json.loads(server.stdout.readline())), peak_mb(server)


def flare_side(rig, weights, sites, rounds):
    (folder := rig.folder / "flare").mkdir()
    command = ".venv-flare/bin/python", "-P", PARTIES / "flare.py", folder, weights, str(sites), str(rounds)
    found = json.loads(rig.start("flare", *command, stdout=subprocess.PIPE).stdout.readlines()[-1])
    return between(found["stamps"]), round(found["peak_mb"])


SIDES = {
    "neurofed": neurofed_side,
    "masked": partial(neurofed_side, privacy={"secure_aggregation": True}),
    "16bit": partial(neurofed_side, compression="16bit"),
    "8bit": partial(neurofed_side, compression="8bit"),
    "flower": partial(server_and_clients, python=".venv-flower/bin/python", script="flower.py"),
    "flare": flare_side,
    "bare": partial(server_and_clients, python=sys.executable, script="bare.py"),
}


def compare(options, weights, sites):
    seconds, peaks = {side: [] for side in options.sides}, dict.fromkeys(options.sides, 0)
    for side in options.sides * options.turns:
        with rigged(options.megabits) as rig:
            times, peak = SIDES[side](rig, weights, sites, options.rounds + WARMUP_ROUNDS)
        seconds[side], peaks[side] = seconds[side] + times[WARMUP_ROUNDS:], max(peaks[side], peak)
    medians = {side: statistics.median(times) for side, times in seconds.items()}
    found = {side: {"s_per_round": round(medians[side], 3), "peak_mb": peaks[side]} for side in medians}
    ratios = {peer: round(medians[peer] / medians[options.sides[0]], 2) for peer in PEERS if peer in medians}
    return found | {"ratios": ratios}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sides", nargs="+", choices=SIDES)
    parser.add_argument("--sites", type=int, nargs="+", default=[3, 10])
    parser.add_argument("--rounds", type=int, default=10, help="in each turn")
    parser.add_argument("--turns", type=int, default=2)
    parser.add_argument("--model-mb", type=float, help="ten tensors of this size in all, in place of DenseNet121")
    parser.add_argument("--megabits", type=float, help="the speed of the server's link, in each direction")
    options, results = parser.parse_args(), {}
    if options.megabits and "flare" in options.sides:
        parser.error("FLARE's link cannot be shaped")
    with tempfile.TemporaryDirectory() as folder:
        weights = write_weights(Path(folder, "weights.npz"), options.model_mb)
        for sites in options.sites:
            results[sites] = compare(options, weights, sites)
            print(f"{sites} sites: {results[sites]}", flush=True)
    ratios = [ratio for found in results.values() for ratio in found["ratios"].values()]
    print(json.dumps({"ratio": min(ratios, default=None), "sites": results}))


if __name__ == "__main__":
    main()
