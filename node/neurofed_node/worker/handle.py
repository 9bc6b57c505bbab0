"""The agent's end of the worker. The worker is a new interpreter, since gRPC does not survive `fork`."""

import asyncio
import logging
import os
import sys
from asyncio.subprocess import PIPE, Process
from contextlib import suppress

from neurofed_common.errors import SiteError
from neurofed_common.v1.node_pb2 import AttendResponse, DeliverRequest, Heartbeat
from neurofed_common.v1.task_pb2 import FAILURE_WORKER_CRASHED
from neurofed_node.settings import SiteSettings
from neurofed_node.worker.frames import HEADER, KINDS, frame

log = logging.getLogger(__name__)

ATTEMPTS = 3
_ENVIRONMENT = {
    # Idle OpenMP threads spin for milliseconds by default, which costs two thirds of the speed on shared cores.
    "GOMP_SPINCOUNT": "1000",
    # glibc's caches of small blocks pin the gaps between feature maps, so the heap would grow from step to step.
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0",
}


class Worker:
    def __init__(self, performer: str, settings: SiteSettings, heartbeat: Heartbeat) -> None:
        """`performer` is `module:Class`. The worker's gauges are merged into `heartbeat`."""
        self._arguments = ("-P", "-m", "neurofed_node.worker.process", performer, settings.model_dump_json())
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
            env=_ENVIRONMENT | dict(os.environ),
            start_new_session=True,
        )
        self._answers = asyncio.Queue()
        self._reader = asyncio.create_task(self._read(self._process, self._answers))

    async def stop(self) -> None:
        if self._process and self._reader:
            with suppress(ProcessLookupError):
                self._process.kill()
            await asyncio.shield(self._reader)

    async def perform(self, order: AttendResponse) -> DeliverRequest:
        for _ in range(ATTEMPTS):
            assert self._process
            assert self._process.stdin
            if self._process.returncode is None:
                self._process.stdin.write(frame(order))
                self.busy = True
                answer, self.busy = await self._answers.get(), False
                if answer:
                    return answer
            log.warning("The worker ended with status %s. Starting another.", self._process.returncode)
            self._heartbeat.retries += 1
            await self.restart()
        raise SiteError(
            FAILURE_WORKER_CRASHED,
            f"The worker ended {ATTEMPTS} times on one task. Status -9 most often means that memory ran out.",
        )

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
