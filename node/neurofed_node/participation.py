"""A node's part in one run: from each assignment, past the steward's checks and the worker, to a delivered answer."""

import asyncio
import logging
import time
from contextlib import suppress

import grpc

from neurofed_common.errors import SiteError
from neurofed_common.steps import is_masked, plan_of, step_id
from neurofed_common.tensors import Tensors
from neurofed_common.v1 import node_pb2 as pb
from neurofed_common.v1 import task_pb2
from neurofed_node.connection import Backoff, Connection, unless_stopping
from neurofed_node.courier import Courier
from neurofed_node.masking import KEY_LOST, MaskedAnswer
from neurofed_node.stewardship import queries
from neurofed_node.stewardship.steward import Steward
from neurofed_node.vitals import Vitals
from neurofed_node.worker.handle import Worker
from neurofed_node.worker.job import SupersededError, failed
from neurofed_node.workspace import Workspace

log = logging.getLogger(__name__)

_ACTIVITIES = {"train": pb.ACTIVITY_TRAINING, "validate": pb.ACTIVITY_SCORING, "test": pb.ACTIVITY_SCORING}
_COSTLY = (task_pb2.FAILURE_DISK, task_pb2.FAILURE_OUT_OF_MEMORY, task_pb2.FAILURE_WORKER_CRASHED)


def _unmasked(order: pb.AttendResponse) -> pb.AttendResponse:
    """The order as it was first given."""
    first = pb.AttendResponse()
    first.CopyFrom(order)
    first.assignment.task.ClearField("masking")
    first.assignment.step_id = step_id(order.run_id, first.assignment.task, first.assignment.model.digest)
    return first


class Participation:
    def __init__(
        self, workspace: Workspace, connection: Connection, steward: Steward, worker: Worker, vitals: Vitals
    ) -> None:
        self._workspace, self._connection, self._steward, self._worker = workspace, connection, steward, worker
        self._vitals, self._courier = vitals, Courier(connection, workspace, vitals)
        self._order = self._in_hand = pb.AttendResponse()
        self._fresh_order = asyncio.Event()
        self._latest: pb.DeliverRequest | None = None  # known to be intact, so it need not be read and hashed again
        self._complaint = ""
        self._setback, self._setback_ends, self._patience = pb.DeliverRequest(), 0.0, Backoff(2, 60)

    def hear(self, order: pb.AttendResponse) -> None:
        self._order = order
        self._fresh_order.set()
        if self._is_superseded():
            self._worker.interrupt()

    def _is_superseded(self) -> bool:
        """Only by a later round or the test: a restarted coordinator may ask for earlier steps, and then this again."""
        old, new = self._in_hand.assignment.task, self._order.assignment.task
        later = (new.arm, new.train.round) > (old.arm, old.train.round) or new.HasField("test")
        return old.HasField("train") and later

    async def work(self) -> None:
        """Until cancelled. If this ended, the run would wait for ever."""
        backoff, wait = Backoff(0.1, 2), None
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(wait):
                    await self._fresh_order.wait()
            self._fresh_order.clear()
            self._in_hand = self._order
            try:
                settled = not self._order.HasField("assignment") or await self._attempt(self._order)
                wait = None if settled else backoff.seconds()
            except (Exception, asyncio.CancelledError) as error:
                unless_stopping()
                usual = isinstance(error, grpc.RpcError | asyncio.CancelledError | SupersededError)
                log.log(logging.DEBUG if usual else logging.WARNING, "A transfer broke off: %s", error)
                self._vitals.gauges.retries += 1
                wait = backoff.seconds()
            finally:
                self._vitals.begin(pb.ACTIVITY_IDLE)
            if wait is None:
                backoff.reset()

    async def _attempt(self, order: pb.AttendResponse) -> bool:
        """Whether the step is settled."""
        assignment, update = order.assignment, None
        try:
            answer, update = await self._answer(order)
            head = self._steward.record(order.run_id, assignment, answer)
            self._complaint = ""
        except (grpc.RpcError, SupersededError):
            raise
        except Exception as error:
            answer, update = failed(assignment.step_id, error, quietly=str(error) == self._complaint), None
            self._complaint = str(error)
            if answer.result.failure == task_pb2.FAILURE_WITHDRAWAL:
                await self._worker.restart()  # it has the cohort in memory
            head = self._steward.record(order.run_id, assignment, answer)
        signed = pb.DeliverRequest(audit_head=head)
        signed.MergeFrom(answer)
        return await self._courier.deliver(signed, update.payload if update else None, lambda: self._steward.paused)

    async def _answer(self, order: pb.AttendResponse) -> tuple[pb.DeliverRequest, Tensors | None]:
        assignment, workspace, first = order.assignment, self._workspace, _unmasked(order)
        workspace.create()
        policy, task = self._steward.permit(order, workspace.folder), assignment.task
        masked, asked = is_masked(plan_of(assignment), task), first.assignment
        queries.admit(asked, task.masking if task.HasField("masking") else None, workspace.folder / "queries.json")
        answer = self._latest if self._latest and self._latest.step_id == asked.step_id else None
        if not (answer := answer or workspace.recall(asked.step_id)):
            if task.HasField("masking"):
                raise SiteError(*KEY_LOST)
            answer = await self._perform(first)
            policy = self._steward.permit(order, workspace.folder)  # the steward may have acted meanwhile
        if answer.result.failure:
            return answer, None
        self._latest, update = answer, workspace.update(answer) if answer.HasField("tensors") else None
        if not masked:
            return answer, update

        model = workspace.model(assignment) if update else None
        hidden = MaskedAnswer(asked, answer, model, update, workspace.key_file(asked.step_id))
        how = task.masking, self._connection.credential, policy.peers
        if task.masking.peaks:
            update = await asyncio.to_thread(hidden.tensors, *how)
            return pb.DeliverRequest(step_id=assignment.step_id, tensors=update.manifest), update
        result = await asyncio.to_thread(hidden.figures, *how) if task.HasField("masking") else hidden.offer(how[1])
        return pb.DeliverRequest(step_id=assignment.step_id, result=result), None

    async def _perform(self, order: pb.AttendResponse) -> pb.DeliverRequest:
        """After a fault of the machine, it is left alone for a while, however often the step is asked for."""
        assignment, self._latest = order.assignment, None
        if assignment.step_id == self._setback.step_id and time.monotonic() < self._setback_ends:
            return self._setback
        if assignment.task.HasField("train"):
            self._workspace.begin_round(assignment)
        if assignment.HasField("model"):
            await self._courier.download(assignment, lambda: not self._is_superseded())
        self._vitals.begin(_ACTIVITIES.get(assignment.task.WhichOneof("kind") or "", pb.ACTIVITY_PREPARING))
        answer = await self._worker.perform(order, self._workspace)
        if answer.result.failure in _COSTLY:
            self._setback, self._setback_ends = answer, time.monotonic() + self._patience.seconds()
        else:
            self._patience.reset()
        return answer
