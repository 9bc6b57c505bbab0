"""Whether anything grows that should not: over many rounds, many sites, a large model and many connections.

The coordinator, agents and workers are the real ones, on loopback. The trainer changes one number.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil

import neurofed
from neurofed_common import link
from neurofed_common.address import Address
from neurofed_common.identity import OWNER_FILE, Credential
from neurofed_common.v1.enrolment_pb2 import GreetRequest
from neurofed_common.v1.enrolment_pb2_grpc import EnrolmentServiceStub
from neurofed_common.weights import load_weights

PARTIES = Path(__file__).parent / "parties"
WARMUP_ROUNDS = 100


class Rig:
    def __init__(self, folder, stack):
        self.folder, self._stack = folder, stack
        self.state = folder / "coordinator"
        options = f"--state={self.state}", "--listen=127.0.0.1:0", "--metrics=off"
        self.coordinator = self._start("coordinator", "-m", "neurofed", "coordinator", *options)
        self.wait(lambda: (self.state / OWNER_FILE).exists())

    def _start(self, name, *arguments):
        log = self._stack.enter_context((self.folder / f"{name}.log").open("w"))
        environment = os.environ | {"PYTHONPATH": str(PARTIES), "OPENBLAS_NUM_THREADS": "1"}
        process = self._stack.enter_context(subprocess.Popen([sys.executable, *arguments], env=environment, stderr=log))
        self._stack.callback(process.terminate)
        return psutil.Process(process.pid)

    def wait(self, condition, pause=0.1):
        while not condition():
            for process in psutil.Process().children():
                if process.status() == psutil.STATUS_ZOMBIE:
                    sys.exit("\n".join(log.read_text()[-2000:] for log in self.folder.glob("*.log")))
            time.sleep(pause)

    def start_sites(self, count, model_mb, to_a_process=1):
        weights, self.sites = self.folder / "weights.npz", [f"site-{index}" for index in range(count)]
        np.savez(weights, **{f"layer{index}": np.zeros(int(model_mb * 25_000), np.float32) for index in range(10)})
        self.agents = []
        for first in range(0, count, to_a_process):
            names = self.sites[first : first + to_a_process]
            pairs = [part for name in names for part in (self.folder / name, neurofed.invite(name, state=self.state))]
            self.agents.append(self._start(names[0], PARTIES / "idle_nodes.py", weights, *pairs))
            self.wait(lambda: sum(site.state == "online" for site in neurofed.sites(state=self.state)) > first, 1)  # noqa: B023

    def train(self, rounds, look, pause=0.1):
        """Calls `look` with the rounds done, again and again. Checks that each round reached the final model."""
        plan = {"name": "endurance", "input": {"modality": "T1w"}, "label": "age", "model": "densenet121"}
        run = neurofed.submit(
            plan | {"rounds": rounds, "sites": self.sites, "training": {"patience": rounds}}, state=self.state
        )

        def has_ended():
            (summary,) = neurofed.runs(state=self.state)
            if summary.status == "running":
                look(summary.rounds)
            return summary.status not in ("queued", "running")

        started = time.monotonic()
        self.wait(has_ended, pause)
        seconds = time.monotonic() - started
        result = neurofed.fetch(run, out=self.folder / "out", state=self.state)
        assert (result.status, result.rounds) == ("completed", rounds), result
        model = load_weights(self.folder / "out" / "model.safetensors").tensors
        assert model.payload[-4:].view(np.float32)[0] == result.best_round
        return round(seconds, 1)


@contextmanager
def rigged():
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        yield Rig(Path(folder), stack)


def usage(process):
    return {"memory_mb": process.memory_info().rss / 1e6, "open_files": process.num_fds()}


def disk(folder):
    """Bytes in the records that grow by design, and in everything else."""
    sizes = {"audit_bytes": 0, "database_bytes": 0, "write_ahead_bytes": 0, "other_bytes": 0}
    kinds = {".jsonl": "audit_bytes", ".sqlite": "database_bytes", ".sqlite-wal": "write_ahead_bytes"}
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                sizes[kinds.get(Path(name).suffix, "other_bytes")] += Path(parent, name).stat().st_size
    return {kind: size for kind, size in sizes.items() if size}


def many_rounds(options):
    """Each figure's highest over the second hundred rounds, and over the last hundred."""
    early, late = {}, {}
    with rigged() as rig:
        rig.start_sites(3, model_mb=5)
        agent = rig.agents[0]

        def look(done):
            if WARMUP_ROUNDS <= done < 2 * WARMUP_ROUNDS or options.rounds - WARMUP_ROUNDS <= done < options.rounds:
                parties = {"coordinator": usage(rig.coordinator) | disk(rig.state)}
                parties |= {"agent": usage(agent) | disk(rig.folder / "site-0"), "worker": usage(agent.children()[0])}
                highest = early if done < 2 * WARMUP_ROUNDS else late
                for party, figures in parties.items():
                    for name, value in figures.items():
                        highest[f"{party}.{name}"] = max(round(value, 1), highest.get(f"{party}.{name}", 0))

        seconds = rig.train(options.rounds, look)
    return {"rounds": options.rounds, "seconds": seconds} | {name: [early[name], late[name]] for name in early}


def peak_mb(process):
    (line,) = (line for line in Path(f"/proc/{process.pid}/status").read_text().splitlines() if "VmHWM" in line)
    return round(int(line.split()[1]) * 1024 / 1e6)


def many_sites(options):
    with rigged() as rig:
        rig.start_sites(options.sites, model_mb=5, to_a_process=10)
        rig.wait(lambda: all(site.device for site in neurofed.sites(state=rig.state)), 1)  # their workers are up
        totals = []

        def look(_):
            with suppress(psutil.NoSuchProcess):
                totals.append(sum(one.memory_full_info().pss for one in psutil.Process().children(recursive=True)))

        seconds = rig.train(10, look, pause=3)
        memory = {"coordinator_peak_mb": peak_mb(rig.coordinator), "all_processes_mb": round(max(totals) / 1e6)}
    return {"sites": options.sites, "rounds": 10, "seconds": seconds} | memory


def large_model(options):
    with rigged() as rig:
        rig.start_sites(2, model_mb=options.model_mb)
        peaks = {}

        def look(_):
            peaks.update(coordinator_peak_mb=peak_mb(rig.coordinator), agent_peak_mb=peak_mb(rig.agents[0]))

        seconds = rig.train(2, look)
    return {"model_mb": options.model_mb, "sites": 2, "rounds": 2, "seconds": seconds} | peaks


def many_connections(options):
    """In turn: a whole call, a port scan, and a TLS record that stops halfway. Figures are before and after."""
    with rigged() as rig:
        owner = Credential.load(rig.state / OWNER_FILE)

        def connect(count):
            for index in range(count):
                if index % 3 == 0:
                    with link.channel(owner) as channel:
                        EnrolmentServiceStub(channel).Greet(GreetRequest(), metadata=link.METADATA, timeout=60)
                else:
                    with socket.create_connection(Address.parse(owner.address)) as connection:
                        connection.sendall(b"\x16\x03\x01\x02\x00\x01" * (index % 3 - 1))
            time.sleep(3)
            left = {"threads": rig.coordinator.num_threads(), "disk_bytes": sum(disk(rig.state).values())}
            return usage(rig.coordinator) | left | {"log_bytes": (rig.folder / "coordinator.log").stat().st_size}

        before, after = connect(300), connect(options.connections)
    return {"connections": options.connections} | {
        name: [round(before[name], 1), round(after[name], 1)] for name in before
    }


TRIALS = {"rounds": many_rounds, "sites": many_sites, "model": large_model, "connections": many_connections}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TRIALS, default=list(TRIALS))
    parser.add_argument("--rounds", type=int, default=500, help="at least 300")
    parser.add_argument("--sites", type=int, default=100)
    parser.add_argument("--model-mb", type=int, default=1000)
    parser.add_argument("--connections", type=int, default=5000)
    options = parser.parse_args()
    for name in options.only:
        print(json.dumps(TRIALS[name](options)), flush=True)


if __name__ == "__main__":
    main()
