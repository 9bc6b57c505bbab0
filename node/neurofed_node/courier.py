"""Moves models and answers between the workspace and the coordinator, resuming where a transfer broke off."""

import logging
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from neurofed_common.link import METADATA
from neurofed_common.tensors import Layout, Payload
from neurofed_common.transfer import DigestError, Spool, chunks
from neurofed_common.v1 import node_pb2 as pb
from neurofed_node.vitals import Vitals
from neurofed_node.workspace import Workspace

if TYPE_CHECKING:
    from neurofed_common.v1.node_pb2_grpc import NodeServiceAsyncStub

log = logging.getLogger(__name__)

_DOWNLOAD_ATTEMPTS = 3


class Courier:
    def __init__(self, stub: "NodeServiceAsyncStub", workspace: Workspace, vitals: Vitals) -> None:
        self._stub = stub
        self._workspace = workspace
        self._vitals = vitals
        self._held_digest = ""

    async def download(self, assignment: pb.Assignment) -> None:
        """Have the assignment's model in the workspace. The model validated in one round is trained in the next."""
        digest = assignment.model.digest
        if digest == self._held_digest:
            return
        self._held_digest = ""
        self._vitals.begin(pb.ACTIVITY_DOWNLOADING)
        spool = Spool(self._workspace.model_file(assignment), Layout.from_manifest(assignment.model), digest)
        for attempts_left in reversed(range(_DOWNLOAD_ATTEMPTS)):
            if not spool.whole:
                request = pb.DownloadRequest(digest=digest, offset=spool.offset)
                async for response in self._stub.Download(request, metadata=METADATA):
                    spool.append(response.chunk)
                    self._vitals.gauges.progress = spool.offset / spool.layout.nbytes
            try:
                spool.verified()
                break
            except DigestError:
                if not attempts_left:
                    raise
        self._held_digest = digest

    async def deliver(self, answer: pb.DeliverRequest) -> None:
        receipt = (await self._stub.Deliver(answer, metadata=METADATA)).receipt
        while receipt.verdict == pb.VERDICT_SEND_PAYLOAD:
            self._vitals.begin(pb.ACTIVITY_UPLOADING)
            requests = self._requests(answer.step_id, self._workspace.update(answer).payload, receipt.offset)
            receipt = (await self._stub.Upload(requests, metadata=METADATA)).receipt
        if receipt.verdict == pb.VERDICT_REFUSED:
            log.error("%s", receipt.reason)

    async def _requests(self, step_id: str, payload: Payload, start: int) -> AsyncIterator[pb.UploadRequest]:
        for offset, chunk in chunks(payload, start):
            self._vitals.gauges.progress = offset / len(payload)
            yield pb.UploadRequest(step_id=step_id, offset=offset, chunk=chunk)
