"""Moves models and answers between the workspace and the coordinator, resuming where a transfer broke off."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

from neurofed_common.files import replacing
from neurofed_common.link import METADATA
from neurofed_common.steps import codec_for, plan_of
from neurofed_common.tensors import Layout, Payload, Tensors
from neurofed_common.transfer import DigestError, Spool, chunks
from neurofed_common.v1 import node_pb2 as pb
from neurofed_node.connection import Connection
from neurofed_node.vitals import Vitals
from neurofed_node.worker.job import SupersededError
from neurofed_node.workspace import Workspace

log = logging.getLogger(__name__)

_DOWNLOAD_ATTEMPTS = 3


class Courier:
    def __init__(self, connection: Connection, workspace: Workspace, vitals: Vitals) -> None:
        self._connection = connection
        self._workspace = workspace
        self._vitals = vitals
        self._held_digest = ""

    async def download(self, assignment: pb.Assignment, wanted: Callable[[], bool]) -> None:
        """Have the assignment's model in the workspace. The model validated in one round is trained in the next."""
        digest, path = assignment.model.digest, self._workspace.model_file(assignment.model.digest)
        if digest == self._held_digest and path.exists():
            return
        self._held_digest, layout = "", Layout.from_manifest(assignment.model)
        self._vitals.begin(pb.ACTIVITY_DOWNLOADING)
        if not await self._took_shortcut(assignment, layout, wanted):
            await self._fetch(layout, digest, wanted)
        self._held_digest = digest

    async def _took_shortcut(self, assignment: pb.Assignment, layout: Layout, wanted: Callable[[], bool]) -> bool:
        """Not if the model before is missing here, or damaged."""
        codec, base = codec_for(plan_of(assignment), layout), self._workspace.model_file(assignment.shortcut.base)
        if not (codec and base.exists() and base.stat().st_size == layout.nbytes):
            return False
        changes = await self._fetch(codec.layout, assignment.shortcut.changes, wanted)
        if (model := codec.decode(Tensors.from_file(layout, base), changes)).digest != assignment.model.digest:
            return False
        with replacing(self._workspace.model_file(model.digest), sync=False) as draft:
            draft.write_bytes(model.payload.data)
        return True

    async def _fetch(self, layout: Layout, digest: str, wanted: Callable[[], bool]) -> Tensors:
        spool = Spool(self._workspace.model_file(digest), layout, digest)
        for _ in range(_DOWNLOAD_ATTEMPTS - 1):
            with suppress(DigestError):
                return await self._filled(spool, wanted)
        return await self._filled(spool, wanted)

    async def _filled(self, spool: Spool, wanted: Callable[[], bool]) -> Tensors:
        if spool.whole:
            return spool.verified()
        request = pb.DownloadRequest(digest=spool.digest, offset=spool.offset)
        call = self._connection.stub.Download(request, metadata=METADATA)
        try:
            async for response in call:
                spool.append(response.chunk)
                self._vitals.gauges.progress = spool.offset / spool.layout.nbytes
                if not wanted():
                    raise SupersededError("The run went on while its model was on the way.")
        finally:
            call.cancel()
        return spool.verified()

    async def deliver(self, answer: pb.DeliverRequest, payload: Payload | None, paused: Callable[[], bool]) -> bool:
        """False if the step is still open, and should be tried again."""
        receipt = (await self._connection.stub.Deliver(answer, metadata=METADATA)).receipt
        while receipt.verdict == pb.VERDICT_SEND_PAYLOAD and payload is not None:
            self._vitals.begin(pb.ACTIVITY_UPLOADING)
            requests = self._requests(answer.step_id, payload, receipt.offset, paused)
            receipt = (await self._connection.stub.Upload(requests, metadata=METADATA)).receipt
            if paused():
                return False
        if receipt.verdict == pb.VERDICT_REFUSED:
            log.error("%s", receipt.reason)
        return receipt.verdict != pb.VERDICT_TRY_AGAIN

    async def _requests(
        self, step_id: str, payload: Payload, start: int, paused: Callable[[], bool]
    ) -> AsyncIterator[pb.UploadRequest]:
        for offset, chunk in chunks(payload, start):
            if paused():
                return
            self._vitals.gauges.progress = offset / len(payload)
            yield pb.UploadRequest(step_id=step_id, offset=offset, chunk=chunk)
