"""Real agents and workers, with a trainer that changes one number. Arguments: WEIGHTS [STATE INVITATION]..."""

import asyncio
import sys
from pathlib import Path

import numpy as np

from neurofed_common.tensors import Tensors
from neurofed_common.v1.node_pb2 import DEVICE_CPU, Heartbeat
from neurofed_common.v1.task_pb2 import Result

COUNT = {"people": 100, "scans": 100}
AGES = {"count": COUNT, "mean": 50, "sd": 10}


class IdleSite:
    def __init__(self, settings):
        self.weights = settings.data

    def gauges(self):
        return Heartbeat(device=DEVICE_CPU)

    def perform(self, job):
        match job.task.WhichOneof("kind"):
            case "prepare":
                return Result(cohort={"train": COUNT, "labels": [AGES], "columns": [AGES, {}]}), None
            case "initialise":
                return Result(), Tensors.pack(dict(np.load(self.weights)))
            case "train":
                job.model.payload[-4:].view(np.float32)[0] += 1
                return Result(training={"scans": 100, "error": 1}), job.model
        return Result(scores={"labels": [{"count": COUNT, "error": 1}]}), None


async def serve_all(weights, *pairs):
    from neurofed_node.server import serve
    from neurofed_node.settings import SiteSettings

    async with asyncio.TaskGroup() as agents:
        for state, invitation in zip(pairs[::2], pairs[1::2], strict=True):
            site = SiteSettings(data=Path(weights), state=Path(state), labels=(), min_subjects=5)
            agents.create_task(serve(site, invitation, performer="idle_node:IdleSite"))


if __name__ == "__main__":
    from neurofed.servers import until_stopped

    until_stopped(serve_all(*sys.argv[1:]))
