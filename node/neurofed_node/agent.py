"""The node's agent: it keeps the link to the coordinator, and takes part in whichever run it is told of."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import suppress

import grpc

from neurofed_common import link
from neurofed_common.identity import Credential, fingerprint
from neurofed_common.v1 import node_pb2 as pb
from neurofed_node.connection import Backoff, Connection, unless_stopping
from neurofed_node.participation import Participation
from neurofed_node.settings import CREDENTIAL_FILE, SiteSettings
from neurofed_node.stewardship.steward import Steward
from neurofed_node.vitals import Vitals
from neurofed_node.worker.handle import Worker
from neurofed_node.workspace import Workspace

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 1.0
_FINAL_CODES = (grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.FAILED_PRECONDITION)
# Once may be this node's own old connection, arriving late. So many in a minute are a second node.
_DISPLACEMENTS = 3


class Agent:
    def __init__(self, settings: SiteSettings, credential: Credential, performer: str) -> None:
        self.vitals = Vitals()
        self.connected = False
        self.connection = Connection(credential, settings.state / CREDENTIAL_FILE)
        self._settings = settings
        self._steward = Steward(settings, credential.identity.name)
        self._worker = Worker(performer, settings, self.vitals.gauges)
        self._run_id: str | None = None
        self._part: tuple[Participation, asyncio.Task[None]] | None = None

    async def serve(self) -> None:
        """Until cancelled, or turned away by the coordinator. Work goes on while the link is down."""
        await self._worker.restart()
        renewing = asyncio.create_task(self.connection.keep_renewed(self._steward.audit))
        try:
            await self._attend()
        finally:
            renewing.cancel()
            await self._stop_working()
            await self._worker.stop()
            await self.connection.close()

    async def _attend(self) -> None:
        """A try costs little while the link is down: gRPC dials on a backoff of its own, of up to ten seconds."""
        reported, backoff, displaced = False, Backoff(0.1, 2), list[float]()
        while True:
            credential = self.connection.credential
            try:
                async for order in self.connection.stub.Attend(self._heartbeats(), metadata=link.METADATA):
                    if not self.connected:
                        self._note_connection(credential)
                        backoff.reset()
                    self.connected, reported = True, False
                    await self._hear(order)
            except asyncio.CancelledError:
                unless_stopping()
            except grpc.RpcError as error:
                failure = link.translate(error, credential.address)
                if error.code() is grpc.StatusCode.ABORTED:
                    displaced = [*(at for at in displaced if at > time.monotonic() - 60), time.monotonic()]
                if error.code() in _FINAL_CODES or len(displaced) >= _DISPLACEMENTS:
                    raise failure from None
                if not reported:
                    log.warning("%s The node keeps trying.", failure)
                reported = True
            self.connected = False
            link.require_unexpired(self.connection.credential)
            await asyncio.sleep(backoff.seconds())

    def _note_connection(self, credential: Credential) -> None:
        name, key = credential.identity.name, fingerprint(credential.parsed)
        log.info('Connected to %s as "%s", with the fingerprint %s.', credential.address, name, key)
        with suppress(OSError):  # a full disk must not keep the node from saying so
            self._steward.audit.add("began heartbeats", to=credential.address, key=key)

    async def _heartbeats(self) -> AsyncIterator[pb.AttendRequest]:
        while True:
            yield pb.AttendRequest(heartbeat=self.vitals.heartbeat())
            await asyncio.sleep(_HEARTBEAT_SECONDS)

    async def _hear(self, order: pb.AttendResponse) -> None:
        if order.run_id != self._run_id:
            if self._part:
                await self._stop_working()
                if self._worker.busy or not self._settings.in_series:
                    await self._worker.restart()
                log.info("The run has ended.")
            workspace, self._run_id = Workspace(self._settings.state, order.run_id), order.run_id
            await asyncio.to_thread(workspace.delete_others)
            self._steward.approvals.forget_waiting_but(order.run_id)
            if order.run_id:
                log.info("Taking part in run %r.", order.run_id, extra={"run": order.run_id})
                part = Participation(workspace, self.connection, self._steward, self._worker, self.vitals)
                self._part = part, asyncio.create_task(part.work())
        if self._part:
            self._part[0].hear(order)

    async def _stop_working(self) -> None:
        if self._part:
            (_, working), self._part = self._part, None
            working.cancel()
            await asyncio.wait([working])
