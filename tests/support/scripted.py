"""A site whose training is arithmetic, run by the real agent and worker. It needs no torch and no scans.

Its `data` folder holds script.json, which says what it adds to the weights, and how it misbehaves under
which plan name. It lists each task that it does in done.txt.
"""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np

from neurofed_common.tensors import Tensors
from neurofed_common.v1 import node_pb2
from neurofed_common.v1.task_pb2 import Result

HUGE_COUNTER = 2**60 + 1  # float64 cannot hold it
WIDE = 700_000  # three chunks


def first_weights():
    return {
        "weight": np.arange(6, dtype=np.float32).reshape(2, 3),
        "wide": np.linspace(-1, 1, WIDE, dtype=np.float32),
        "batches": np.array(0, np.int64),
        "constant": np.array([HUGE_COUNTER], np.int64),
    }


def cohort(plan, count):
    label = {"count": count, "mean": 50, "sd": 10}
    columns = [label, *[{}] * len(plan.demographics)]
    return {"train": count, "validation": count, "test": count, "labels": [label], "columns": columns}


class ScriptedSite:
    def __init__(self, settings):
        self.folder = settings.data
        self.script = json.loads((self.folder / "script.json").read_text())

    def gauges(self):
        gpu = {"utilisation": 0.5, "memory_used_bytes": 2**30, "memory_total_bytes": 2**32}
        return node_pb2.Heartbeat(device=node_pb2.DEVICE_CUDA, gpu=gpu)

    def perform(self, job):
        kind, scans = job.task.WhichOneof("kind"), self.script["scans"]
        number = getattr(getattr(job.task, kind), "round", 0)
        with (self.folder / "done.txt").open("a") as done:
            done.write(f"{job.plan.name} {kind} {number}\n")
        while self.script.get("holds") == f"{kind} {number}" and not (self.folder / "go").exists():
            time.sleep(0.02)
        count = {"people": scans, "scans": scans}
        if kind == "prepare":
            return Result(cohort=cohort(job.plan, count)), None
        if kind == "initialise":
            return Result(parameters=[2] if job.plan.name == "leap" else []), Tensors.pack(first_weights())
        weights = {name: array.copy() for name, array in job.model.arrays().items()}
        if kind == "train":
            if job.plan.name == "crash-at-once" and self.script.get("faulty"):
                os._exit(9)
            for _ in range(round(self.script.get("seconds", 0) / 0.02)):
                job.progress(0.5)
                time.sleep(0.02)
            weights["weight"] += 0 if job.plan.name == "leap" else self.script["adds"]
            weights["wide"] += self.script["adds"]
            weights["batches"] += round(self.script["adds"])
            result = Result(training={"scans": scans, "error": 1})
            if job.plan.training.resamples:
                result.scores.labels.add(count=count, error=self.script["adds"] * (1 if scans == 10 else 1 / number))
            (self.folder / "rate").write_text(str(job.task.train.learning_rate))
            if number == 2 and self.script.get("faulty"):
                self.misbehave(job, weights, result)
            update = Tensors.pack(weights)
            if number == 2 and self.script.get("faulty") and job.plan.name == "digest":
                update.manifest.digest = "0" * 64
            return result, update
        # The error falls as the first weight grows, except under the name "dip", where it is lowest at 10.
        first = float(weights["weight"][0, 0])
        error = abs(first - 10) if job.plan.name == "dip" else 100 / (1 + first)
        return Result(scores={"labels": [{"count": count, "error": error}]}), None

    def misbehave(self, job, weights, result):
        match job.plan.name:
            case "absurd":
                weights["wide"][5] = 1e30
            case "leap":
                weights["weight"][0, 0] += 6
            case "hungry" if job.halvings < 2:
                raise MemoryError
            case "nan":
                weights["wide"][-1] = np.nan
            case "infinity":
                weights["weight"][1, 1] = np.inf
            case "shape":
                weights["weight"] = np.ones(1, np.float32)
            case "dtype":
                weights["batches"] = weights["batches"].astype(np.float32)
            case "extra":
                weights["intruder"] = np.ones(1, np.float32)
            case "missing":
                del weights["wide"]
            case "figure":
                result.training.error = float("nan")
            case "exception":
                raise KeyError("sub-SECRET")
            case "crash" if not (self.folder / "mended").exists():
                os._exit(9)
            case "crash-once" if not (self.folder / "crashed").exists():
                (self.folder / "crashed").touch()
                os._exit(9)
            case "stall":
                while not (self.folder / "go").exists():
                    job.progress(0.5)
                    time.sleep(0.02)


if __name__ == "__main__":
    from neurofed.servers import until_stopped
    from neurofed_common.logs import configure_logs
    from neurofed_node.server import serve
    from neurofed_node.settings import SiteSettings

    folder = Path(sys.argv[1])
    route = json.loads((folder / "script.json").read_text()).get("route", {})  # an address or a proxy
    configure_logs("text")
    policy = folder / "policy.yaml" if (folder / "policy.yaml").exists() else None
    settings = SiteSettings(data=folder, state=folder / "state", labels=(), min_subjects=5, policy=policy)
    until_stopped(serve(settings, folder / "invitation", performer="support.scripted:ScriptedSite", **route))
