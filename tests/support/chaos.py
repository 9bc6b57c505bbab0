"""Seeded faults, dealt to a run of scripted sites until it ends.

python -m support.chaos FOLDER [--faults 200] [--seed 0] [--plan '{compression: 8bit}']
"""

import argparse
import json
import random
import socket
import struct
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import yaml

import neurofed
from neurofed_common.weights import load_weights
from support.datasets import plan
from support.federation import Federation

SITES = {"a": (11, 0.37), "b": (29, -1.3), "c": (53, 2.9)}  # scans, and what each adds
ROUNDS = 4
FAULTS = ["coordinator", "agent", "worker", "cut", "stall"]


class FaultyLink:
    """A TCP relay whose connections can be reset, or held up for a while."""

    def __init__(self, target):
        self._server, self._sockets, self.stalled_until = socket.create_server(("127.0.0.1", 0)), set(), 0
        self.address, self._target = f"127.0.0.1:{self._server.getsockname()[1]}", target.rsplit(":", 1)
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        while True:
            near = self._server.accept()[0]
            try:
                far = socket.create_connection(self._target)
            except OSError:
                near.close()
                continue
            self._sockets |= {near, far}
            for ends in ((near, far), (far, near)):
                ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._copy, args=ends, daemon=True).start()

    def _copy(self, source, sink):
        with suppress(OSError):
            while data := source.recv(2**17):
                time.sleep(max(0, self.stalled_until - time.monotonic()))
                sink.sendall(data)
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        self._sockets.discard(source)
        source.close()

    def cut(self):
        for end in list(self._sockets):
            with suppress(OSError):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                end.shutdown(socket.SHUT_RDWR)


class Chaos:
    def __init__(self, federation, seed):
        self.federation, self.random, self.dealt = federation, random.Random(seed), Counter()
        self.links = {site: FaultyLink(federation.address) for site in SITES}
        for site in SITES:
            self._start(site)
        federation.wait_online(*SITES)

    def _start(self, site):
        scans, adds = SITES[site]
        self.federation.start_scripted(
            site, scans=scans, adds=adds, seconds=0.06, route={"address": self.links[site].address}
        )

    def _phases(self, name, site):
        """What shows that each phase has just begun."""
        state, own = self.federation.state, self.federation.folder / site

        def starts(kind):
            before = len(self.federation.tasks_done(site, name))
            return lambda: any(task.startswith(kind) for task in self.federation.tasks_done(site, name)[before:])

        def appears(folder, pattern):
            before = set(folder.glob(pattern))
            return lambda: set(folder.glob(pattern)) - before

        return {
            **{kind: starts(kind) for kind in ("prepare", "initialise", "train", "validate", "test")},
            "download": appears(own, "state/runs/*/steps/*.model"),
            "answer": appears(own, "state/runs/*/steps/*.update"),
            "upload": appears(state, "spool/*"),
            "checkpoint": appears(state, "checkpoints/.*"),
            "commit": appears(state, "checkpoints/*.twin"),
        }

    def _strike(self, fault, site):
        match fault:
            case "coordinator":
                self.federation.kill("coordinator")
                self.federation.start_coordinator()
            case "agent":
                self.federation.kill(site)
                self._start(site)
            case "worker":
                with suppress(psutil.Error):
                    for worker in psutil.Process(self.federation.processes[site].pid).children():
                        worker.kill()
            case "cut":
                self.links[site].cut()
            case "stall":
                self.links[site].stalled_until = time.monotonic() + self.random.uniform(0.2, 1.5)

    def train(self, name, most_faults=0, **keys):
        """The model's digest."""
        federation = self.federation
        run, dealt = neurofed.submit(plan(name=name, rounds=ROUNDS, **keys), state=federation.state), 0
        while dealt < most_faults:
            # The first fault aims at round 0, which is soon over. The others take whichever of a few phases is next.
            site, fault = self.random.choice(list(SITES)), self.random.choice(FAULTS)
            phases = self._phases(name, site)
            wanted = self.random.sample(list(phases)[2:], 2) if dealt else list(phases)[self.random.randrange(2) : 3]
            phase = None
            while not phase and not any(
                f"{run} {end}" in federation.log("coordinator") for end in ("completed", "failed")
            ):
                assert all(process.poll() is None for process in federation.processes.values()), "a party gave up"
                time.sleep(0.001)
                phase = next((one for one in wanted if phases[one]()), None)
            if not phase:
                break
            self._strike(fault, site)
            self.dealt[fault, phase] += 1
            dealt += 1
        neurofed.watch(run, out=federation.folder / name, state=federation.state, progress=False)
        return load_weights(federation.folder / name / "model.safetensors").tensors.digest

    def trained_again(self, name):
        """Rounds that a site finished more than once, by the different answers in its audit log."""
        again = []
        for site in SITES:
            entries = neurofed.audit(state=self.federation.folder / site / "state")
            answers = {
                (entry["round"], entry["said"]["seconds"])
                for entry in entries
                if entry.get("run", "").startswith(f"{name}-")
                and entry["task"] == "train"
                and "seconds" in entry["said"]
            }
            again += [(site, number) for number, count in Counter(n for n, _ in answers).items() if count > 1]
        return again


def shake(folder, faults, seed, keys):
    """Returns how many faults of each kind met each phase."""
    with Federation(folder) as federation:
        chaos = Chaos(federation, seed)
        calm, runs = chaos.train("calm", **keys), 0
        while (left := faults - chaos.dealt.total()) > 0:
            name = f"shaken{(runs := runs + 1)}"
            assert chaos.train(name, left, **keys) == calm, f"{name} ended with other weights"
            assert not chaos.trained_again(name)
        assert neurofed.audit(state=federation.state)
        return chaos.dealt


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plan", type=yaml.safe_load, default={}, help="keys to add to the plan, as YAML")
    arguments = parser.parse_args()
    arguments.folder.mkdir()
    dealt = shake(arguments.folder, arguments.faults, arguments.seed, arguments.plan)
    print(f"{dealt.total()} faults, and every run ended with the undisturbed weights.")
    for axis in range(2):
        print(json.dumps(Counter(key[axis] for key in dealt.elements())))
