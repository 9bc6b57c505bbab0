"""The agent's end of the worker. The worker is a new interpreter, since gRPC does not survive `fork`."""

import asyncio
import logging
import os
import re
import sys
from asyncio.subprocess import PIPE, Process
from contextlib import suppress
from pathlib import Path

from neurofed_common.errors import SiteError
from neurofed_common.steps import plan_of
from neurofed_common.v1.node_pb2 import AttendResponse, DeliverRequest, Heartbeat
from neurofed_common.v1.task_pb2 import FAILURE_OUT_OF_MEMORY, FAILURE_WORKER_CRASHED
from neurofed_node.settings import SiteSettings
from neurofed_node.worker.frames import HEADER, KINDS, frame
from neurofed_node.worker.job import failed
from neurofed_node.workspace import Workspace

log = logging.getLogger(__name__)

ATTEMPTS = 3
ENVIRONMENT = {
    # Idle OpenMP threads spin for milliseconds by default, which costs two thirds of the speed on shared cores.
    "GOMP_SPINCOUNT": "1000",
    # glibc's caches of small blocks pin the gaps between feature maps, so the heap would grow from step to step.
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0",
}


def _kills_for_memory() -> str:
    """The kernel's count, which tells its own kill -9 from any other."""
    with suppress(OSError):
        return "".join(re.findall(r"oom_kill (\d+)", Path("/proc/vmstat").read_text()))
    return ""


class Worker:
    def __init__(self, performer: str, settings: SiteSettings, heartbeat: Heartbeat) -> None:
        """`performer` is `module:Class`. The worker's gauges are merged into `heartbeat`."""
        self._arguments = ("-P", "-m", "neurofed_node.worker.process", performer)
        self._settings = settings.model_dump_json().encode() + b"\n"  # any user could read a command line
        self._heartbeat = heartbeat
        self._answers = asyncio.Queue[DeliverRequest | None]()
        self._process: Process | None = None
        self._reader: asyncio.Task[None] | None = None
        self.busy = False

    async def restart(self) -> None:
        """A fresh process, which holds no GPU memory and has its imports done when the next run comes."""
        await self.stop()
        # In a session of its own, so that Ctrl-C reaches the agent alone.
        self._process = await asyncio.create_subprocess_exec(
            sys.executable,
            *self._arguments,
            stdin=PIPE,
            stdout=PIPE,
            env=ENVIRONMENT | dict(os.environ),
            start_new_session=True,
        )
        assert self._process.stdin
        self._process.stdin.write(self._settings)
        self._answers, self.busy = asyncio.Queue(), False
        self._reader = asyncio.create_task(self._read(self._process, self._answers))

    async def stop(self) -> None:
        if self._process and self._reader:
            with suppress(ProcessLookupError):
                self._process.kill()
            await asyncio.shield(self._reader)

    def interrupt(self) -> None:
        """Have the worker give up its task at the next step."""
        if self.busy and self._process and self._process.stdin:
            self._process.stdin.write(frame(AttendResponse()))

    async def perform(self, order: AttendResponse, workspace: Workspace) -> DeliverRequest:
        """Whenever memory runs out, a fresh worker tries with half as many scans at a time, for the rest of the run."""
        assignment, crashes = order.assignment, 0
        while crashes < ATTEMPTS:
            assert self._process
            assert self._process.stdin
            kills, answer, was_alive = _kills_for_memory(), None, self._process.returncode is None
            if was_alive:
                self._process.stdin.write(frame(order))
                self.busy = True
                answer, self.busy = await self._answers.get(), False
            if answer := answer or workspace.recall(assignment.step_id):
                starved = answer.result.failure == FAILURE_OUT_OF_MEMORY
                if not starved:
                    return answer
            else:
                log.warning("The worker ended with status %s. Starting another.", self._process.returncode)
                starved = self._process.returncode == -9 and kills != _kills_for_memory()
            self._heartbeat.retries += 1
            await self.restart()
            if not starved:
                crashes += was_alive
            elif assignment.HasField("model") and plan_of(assignment).training.batch_size >> workspace.halvings > 2:
                workspace.halve()
                log.warning("Memory ran out. Each batch now goes through in %d parts.", 2**workspace.halvings)
            else:
                error = SiteError(FAILURE_OUT_OF_MEMORY, "Memory ran out, and the task cannot be made smaller.")
                return failed(assignment.step_id, error)
        return failed(assignment.step_id, SiteError(FAILURE_WORKER_CRASHED, f"The worker ended {ATTEMPTS} times."))

    async def _read(self, process: Process, answers: asyncio.Queue[DeliverRequest | None]) -> None:
        assert process.stdout
        with suppress(asyncio.IncompleteReadError):
            while True:
                kind, length = HEADER.unpack(await process.stdout.readexactly(HEADER.size))
                match KINDS[kind].FromString(await process.stdout.readexactly(length)):
                    case Heartbeat() as gauges:
                        if gauges.device:  # merging would keep a figure that has fallen to zero
                            self._heartbeat.ClearField("gpu")
                        self._heartbeat.MergeFrom(gauges)
                    case DeliverRequest() as answer:
                        answers.put_nowait(answer)
        await process.wait()
        answers.put_nowait(None)
