"""NodeService, as in protos/neurofed/v1/node.proto."""

import asyncio
import re
import time
from collections.abc import AsyncIterator

import grpc

from neurofed_common.errors import NeuroFedError
from neurofed_common.transfer import CHUNK_BYTES, chunks
from neurofed_common.v1 import node_pb2 as pb
from neurofed_common.v1.node_pb2_grpc import NodeServiceServicer
from neurofed_coordinator.run_queue import RunQueue
from neurofed_coordinator.services.gate import Context, caller
from neurofed_coordinator.sites import Attendance, Sites
from neurofed_coordinator.step import Step

_HEARTBEAT_SECONDS = 0.1  # a client that sends them faster is made to wait
_NOT_WANTED = pb.Receipt(verdict=pb.VERDICT_NOT_WANTED)


class NodeService(NodeServiceServicer):
    def __init__(self, queue: RunQueue, sites: Sites) -> None:
        self._queue = queue
        self._sites = sites

    def _open_step(self, site: str, step_id: str | None = None) -> Step | None:
        """The step that waits for this site, if there is one and it is the one meant."""
        step = self._queue.federation.step_for(site) if self._queue.federation else None
        return step if step and step_id in (None, step.ids[site]) else None

    async def Attend(
        self, requests: AsyncIterator[pb.AttendRequest], context: Context
    ) -> AsyncIterator[pb.AttendResponse]:
        site = caller(context).name
        with self._sites.attend(site) as attendance:
            listening = asyncio.create_task(_listen(requests, attendance))
            try:
                while not listening.done():
                    if self._sites.attending.get(site) is not attendance:
                        message = f'Another node has connected as "{site}". Run one node for each site.'
                        await context.abort(grpc.StatusCode.ABORTED, message)
                    attendance.news.clear()
                    federation, step = self._queue.federation, self._open_step(site)
                    yield pb.AttendResponse(
                        run_id=federation.run.id if federation and site in federation.members else "",
                        assignment=step.assignment(site) if step else None,
                    )
                    await attendance.news.wait()
            finally:
                listening.cancel()

    async def Download(self, request: pb.DownloadRequest, context: Context) -> AsyncIterator[pb.DownloadResponse]:
        site = caller(context).name
        step = self._open_step(site)
        if not (step and (tensors := step.download(request.digest))):
            raise NeuroFedError("That model is not part of this site's present assignment.")
        for _, chunk in chunks(tensors.payload, request.offset):
            step.run.bytes_down += len(chunk)
            self._sites.tallies[site].bytes_down += len(chunk)
            yield pb.DownloadResponse(chunk=chunk)

    async def Deliver(self, request: pb.DeliverRequest, context: Context) -> pb.DeliverResponse:
        site = caller(context).name
        if not (step := self._open_step(site, request.step_id)):
            return pb.DeliverResponse(receipt=_NOT_WANTED)
        if re.fullmatch("[0-9a-f]{32}", request.audit_head):
            step.run.audit_heads[site] = request.audit_head
        return pb.DeliverResponse(receipt=step.deliver(site, request.result, request.tensors))

    async def Upload(self, requests: AsyncIterator[pb.UploadRequest], context: Context) -> pb.UploadResponse:
        site, receipt = caller(context).name, _NOT_WANTED
        async for request in requests:
            step, chunk = self._open_step(site, request.step_id), request.chunk
            if not 0 < len(chunk) <= CHUNK_BYTES:
                raise NeuroFedError(f"A chunk has 1 to {CHUNK_BYTES:,} bytes.")
            receipt = step.receive(site, request.offset, chunk) if step else _NOT_WANTED
            if receipt.verdict != pb.VERDICT_SEND_PAYLOAD or receipt.offset != request.offset + len(chunk):
                break
        return pb.UploadResponse(receipt=receipt)


async def _listen(requests: AsyncIterator[pb.AttendRequest], attendance: Attendance) -> None:
    try:
        async for request in requests:
            request.DiscardUnknownFields()
            attendance.heartbeat, attendance.heard_at = request.heartbeat, time.monotonic()
            await asyncio.sleep(_HEARTBEAT_SECONDS)
    finally:
        attendance.news.set()
