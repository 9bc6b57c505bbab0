"""The node's agent: it keeps the link to the coordinator, and hands the work to the worker process."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import suppress

import grpc

from neurofed_common import link
from neurofed_common.identity import Credential
from neurofed_common.v1 import node_pb2 as pb
from neurofed_common.v1.node_pb2_grpc import NodeServiceStub
from neurofed_node import policy
from neurofed_node.courier import Courier
from neurofed_node.settings import SiteSettings
from neurofed_node.vitals import Vitals
from neurofed_node.worker.handle import Worker
from neurofed_node.worker.job import failed
from neurofed_node.workspace import Workspace

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 1.0
_RETRY_SECONDS = 0.5  # a retry costs nothing while the link is down: gRPC dials on its own backoff
_FINAL_CODES = (grpc.StatusCode.PERMISSION_DENIED, grpc.StatusCode.FAILED_PRECONDITION)
_ACTIVITIES = {"train": pb.ACTIVITY_TRAINING, "validate": pb.ACTIVITY_SCORING, "test": pb.ACTIVITY_SCORING}


class Agent:
    def __init__(self, settings: SiteSettings, credential: Credential, performer: str) -> None:
        self.vitals = Vitals()
        self.connected = False
        self._settings = settings
        self._credential = credential
        self._worker = Worker(performer, settings, self.vitals.gauges)
        self._channel = link.async_channel(credential)
        self._stub = NodeServiceStub(self._channel)
        self._order: pb.AttendResponse | None = None
        self._fresh_order = asyncio.Event()
        self._working: asyncio.Task[None] | None = None

    async def serve(self) -> None:
        """Until cancelled, or turned away by the coordinator. Work goes on while the link is down."""
        await self._worker.restart()
        try:
            await self._attend()
        finally:
            await self._stop_working()
            await self._worker.stop()
            await self._channel.close()

    async def _attend(self) -> None:
        reported = False
        while True:
            try:
                async for order in self._stub.Attend(self._heartbeats(), metadata=link.METADATA):
                    if not self.connected:
                        log.info('Connected to %s as "%s".', self._credential.address, self._credential.identity.name)
                    self.connected, reported = True, False
                    await self._hear(order)
            except grpc.RpcError as error:
                failure = link.translate(error, self._credential.address)
                if error.code() in _FINAL_CODES:
                    raise failure from None
                if not reported:
                    log.warning("%s The node keeps trying.", failure)
                reported = True
            self.connected = False
            link.require_unexpired(self._credential)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _heartbeats(self) -> AsyncIterator[pb.AttendRequest]:
        while True:
            yield pb.AttendRequest(heartbeat=self.vitals.heartbeat())
            await asyncio.sleep(_HEARTBEAT_SECONDS)

    async def _hear(self, order: pb.AttendResponse) -> None:
        if self._order is None or order.run_id != self._order.run_id:
            if self._working:
                await self._stop_working()
                if self._worker.busy or not self._settings.in_series:
                    await self._worker.restart()
                log.info("The run has ended.")
            workspace = Workspace(self._settings.state, order.run_id)
            await asyncio.to_thread(workspace.delete_others)
            if order.run_id:
                log.info("Taking part in run %r.", order.run_id, extra={"run": order.run_id})
                self._working = asyncio.create_task(self._work(workspace))
        self._order = order
        self._fresh_order.set()

    async def _stop_working(self) -> None:
        if self._working:
            self._working.cancel()
            with suppress(asyncio.CancelledError):
                await self._working
            self._working = None

    async def _work(self, workspace: Workspace) -> None:
        courier = Courier(self._stub, workspace, self.vitals)
        while True:
            await self._fresh_order.wait()
            self._fresh_order.clear()
            try:
                if self._order and self._order.HasField("assignment"):
                    await courier.deliver(await self._answer(self._order, workspace, courier))
            except Exception as error:  # if this loop ended, the run would wait for ever
                level = logging.DEBUG if isinstance(error, grpc.RpcError) else logging.WARNING
                log.log(level, "A transfer broke off: %s", error)
                self.vitals.gauges.retries += 1
                await asyncio.sleep(_RETRY_SECONDS)
                self._fresh_order.set()
            finally:
                self.vitals.begin(pb.ACTIVITY_IDLE)

    async def _answer(self, order: pb.AttendResponse, workspace: Workspace, courier: Courier) -> pb.DeliverRequest:
        assignment = order.assignment
        try:
            workspace.create()
            if answer := workspace.recall(assignment.step_id):
                log.info("Sending an earlier answer again.")
                return answer
            if assignment.HasField("model"):
                await courier.download(assignment)
            if assignment.task.HasField("train"):
                workspace.begin_round(assignment)
            policy.admit(assignment, workspace.folder / "queries.json")
            self.vitals.begin(_ACTIVITIES.get(assignment.task.WhichOneof("kind") or "", pb.ACTIVITY_PREPARING))
            answer = await self._worker.perform(order)
            if not answer.result.failure:
                workspace.remember(answer)
        except grpc.RpcError:
            raise
        except Exception as error:
            return failed(assignment.step_id, error)
        return answer
