"""Real parties on loopback, in a folder that goes when they have stopped. The trainer changes one number."""

import csv
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil

import neurofed
from neurofed_common.address import Address
from neurofed_common.identity import OWNER_FILE
from neurofed_common.weights import load_weights

PARTIES = Path(__file__).parent / "parties"
PLAN = {"name": "speed", "input": {"modality": "T1w"}, "label": "age", "model": "densenet121"}
ENVIRONMENT = os.environ | {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "no_proxy": "localhost,127.0.0.1",
}


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def peak_mb(process):
    (line,) = (line for line in Path(f"/proc/{process.pid}/status").read_text().splitlines() if "VmHWM" in line)
    return round(int(line.split()[1]) * 1024 / 1e6)


def write_weights(path, megabytes=None):
    """DenseNet121's state, or ten tensors of that size in all. All differ, since Flower sends equal ones once."""
    rng = np.random.default_rng(0)
    if megabytes:
        arrays = {f"layer{index}": rng.random(int(megabytes * 25_000), np.float32) for index in range(10)}
    else:
        from neurofed_common.plan import parse_plan
        from neurofed_node.models import build_network

        arrays = {
            name: rng.random(tensor.shape, np.float32) if tensor.is_floating_point() else np.array(index)
            for index, (name, tensor) in enumerate(build_network(parse_plan(PLAN)).state_dict().items())
        }
    np.savez(path, **arrays)
    return path


def shaped(target, megabits):
    """The address of a relay to `target`. All its connections share one link, with this speed in each direction."""
    server = socket.create_server(("127.0.0.1", 0))
    free_at, turn = {"up": 0.0, "down": 0.0}, threading.Lock()

    def carry(source, sink, way):
        with suppress(OSError):
            while data := source.recv(2**16):
                with turn:  # 20 ms of credit make up for late wake-ups
                    due = free_at[way] = max(free_at[way], time.monotonic() - 0.02) + 8e-6 * len(data) / megabits
                time.sleep(max(0, due - time.monotonic()))
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def accept():
        while True:
            with suppress(OSError):
                near, far = server.accept()[0], socket.create_connection(Address.parse(target))
                for ends in ((near, far, "up"), (far, near, "down")):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=carry, args=ends, daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    return f"127.0.0.1:{server.getsockname()[1]}"


class Rig:
    def __init__(self, folder, stack, megabits):
        self.folder, self._stack, self.state = folder, stack, folder / "coordinator"
        self.address = free_address()
        self.public_address = shaped(self.address, megabits) if megabits else self.address

    def start(self, name, *command, environment=ENVIRONMENT, **options):
        log = self._stack.enter_context((self.folder / f"{name}.log").open("a"))
        process = self._stack.enter_context(subprocess.Popen(command, env=environment, stderr=log, **options))
        self._stack.callback(process.terminate)
        return process

    def wait(self, condition, pause=0.1):
        while not condition():
            for process in psutil.Process().children():
                if process.status() == psutil.STATUS_ZOMBIE:
                    sys.exit("\n".join(log.read_text()[-2000:] for log in self.folder.glob("*.log")))
            time.sleep(pause)

    def start_coordinator(self):
        options = f"--state={self.state}", f"--listen={self.address}", f"--public-address={self.public_address}"
        self.coordinator = self.start(
            "coordinator", sys.executable, "-m", "neurofed", "coordinator", *options, "--metrics=off"
        )
        self.wait((self.state / OWNER_FILE).exists, 0.01)

    def start_sites(self, count, weights, to_a_process=1):
        self.sites, self.agents = [f"site-{index}" for index in range(count)], []
        for first in range(0, count, to_a_process):
            names = self.sites[first : first + to_a_process]
            pairs = [part for name in names for part in (self.folder / name, neurofed.invite(name, state=self.state))]
            command = sys.executable, PARTIES / "idle_node.py", weights, *pairs
            self.agents.append(self.start(names[0], *command, environment=ENVIRONMENT | {"PYTHONPATH": str(PARTIES)}))
            self.wait(lambda: sum(bool(site.device) for site in neurofed.sites(state=self.state)) > first, 0.3)  # noqa: B023

    def train(self, rounds, look=None, pause=0.1, **keys):
        """Calls `look` with the rounds done, again and again. Returns each round's seconds."""
        run = neurofed.submit(
            PLAN | {"rounds": rounds, "sites": self.sites, "training": {"patience": rounds}} | keys, state=self.state
        )

        def has_ended():
            (summary,) = neurofed.runs(state=self.state)
            if summary.status == "running":
                look(summary.rounds)
            return summary.status not in ("queued", "running")

        if look:
            self.wait(has_ended, pause)
        result = neurofed.watch(run, out=self.folder / "out", state=self.state, progress=False)
        assert (result.status, result.rounds) == ("completed", rounds), result
        model = load_weights(self.folder / "out" / "model.safetensors").tensors
        assert 0 <= model.payload[-4:].view(np.float32)[0] - result.best_round < 1, "a round did not reach the model"
        with (self.folder / "out" / "history.csv").open() as file:
            return [float(row["seconds"]) for row in csv.DictReader(file)]


@contextmanager
def rigged(megabits=None):
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        yield Rig(Path(folder), stack, megabits)
