"""Whether anything grows that should not: over many rounds, many sites, a large model and many connections.

The coordinator, agents and workers are the real ones, on loopback. The trainer changes one number.
"""

import argparse
import json
import os
import socket
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from neurofed_common import link
from neurofed_common.address import Address
from neurofed_common.identity import OWNER_FILE, Credential
from neurofed_common.v1.enrolment_pb2 import GreetRequest
from neurofed_common.v1.enrolment_pb2_grpc import EnrolmentServiceStub
from rig import peak_mb, rigged, write_weights

WARMUP_ROUNDS = 100


@contextmanager
def federation(sites=0, model_mb=5, to_a_process=1):
    with rigged() as rig:
        rig.start_coordinator()
        rig.start_sites(sites, write_weights(rig.folder / "weights.npz", model_mb), to_a_process)
        yield rig


def usage(party):
    process = psutil.Process(party.pid)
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
    with federation(3) as rig:
        agent = psutil.Process(rig.agents[0].pid)

        def look(done):
            if WARMUP_ROUNDS <= done < 2 * WARMUP_ROUNDS or options.rounds - WARMUP_ROUNDS <= done < options.rounds:
                parties = {"coordinator": usage(rig.coordinator) | disk(rig.state)}
                parties |= {"agent": usage(agent) | disk(rig.folder / "site-0"), "worker": usage(agent.children()[0])}
                highest = early if done < 2 * WARMUP_ROUNDS else late
                for party, figures in parties.items():
                    for name, value in figures.items():
                        highest[f"{party}.{name}"] = max(round(value, 1), highest.get(f"{party}.{name}", 0))

        seconds = round(sum(rig.train(options.rounds, look)), 1)
    return {"rounds": options.rounds, "seconds": seconds} | {name: [early[name], late[name]] for name in early}


def many_sites(options):
    with federation(options.sites, to_a_process=10) as rig:
        totals = []

        def look(_):
            with suppress(psutil.NoSuchProcess):
                totals.append(sum(one.memory_full_info().pss for one in psutil.Process().children(recursive=True)))

        seconds = round(sum(rig.train(10, look, pause=3)), 1)
        memory = {"coordinator_peak_mb": peak_mb(rig.coordinator), "all_processes_mb": round(max(totals) / 1e6)}
    return {"sites": options.sites, "rounds": 10, "seconds": seconds} | memory


def large_model(options):
    with federation(2, options.model_mb) as rig:
        peaks = {}

        def look(_):
            peaks.update(coordinator_peak_mb=peak_mb(rig.coordinator), agent_peak_mb=peak_mb(rig.agents[0]))

        seconds = round(sum(rig.train(2, look)), 1)
    return {"model_mb": options.model_mb, "sites": 2, "rounds": 2, "seconds": seconds} | peaks


def many_connections(options):
    """In turn: a whole call, a port scan, and a TLS record that stops halfway. Figures are before and after."""
    with federation() as rig:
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
            left = {
                "threads": psutil.Process(rig.coordinator.pid).num_threads(),
                "disk_bytes": sum(disk(rig.state).values()),
            }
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
