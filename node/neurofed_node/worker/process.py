"""The worker's main loop: settings and then assignments come on standard input, and gauges and answers go out."""

import os
import pkgutil
import queue
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from google.protobuf.message import Message

from neurofed_common.logs import configure_logs
from neurofed_common.steps import codec_for, plan_of
from neurofed_common.tensors import Tensors
from neurofed_common.v1.node_pb2 import Assignment, AttendResponse, DeliverRequest, Heartbeat
from neurofed_node.settings import SiteSettings
from neurofed_node.stewardship.approvals import Request
from neurofed_node.worker.frames import HEADER, frame
from neurofed_node.worker.job import Job, Performer, SupersededError, failed
from neurofed_node.worker.own_state import OwnState
from neurofed_node.workspace import Workspace


def _listen(orders: queue.SimpleQueue[AttendResponse]) -> None:
    while len(header := sys.stdin.buffer.read(HEADER.size)) == HEADER.size:
        orders.put(AttendResponse.FromString(sys.stdin.buffer.read(HEADER.unpack(header)[1])))
    os._exit(0)  # the agent has gone, so free the GPU now, even in mid-step


def _report(performer: Performer, send: Callable[[Message], None]) -> None:
    with suppress(BrokenPipeError):
        while True:
            send(performer.gauges())
            time.sleep(1)


def _as_sent(update: Tensors, assignment: Assignment, workspace: Workspace) -> Tensors:
    if not assignment.task.HasField("train") or not (codec := codec_for(plan_of(assignment), update.layout)):
        return update
    number, residuals = assignment.task.train.round, OwnState(workspace.folder, "residual", assignment.task.arm)
    owed = residuals.after(number - 1)
    changes, residual = codec.encode(workspace.model(assignment), update, owed.arrays()["residual"] if owed else None)
    residuals.save(number, Tensors.of("residual", residual))
    return changes


def _perform(
    performer: Performer, site: SiteSettings, order: AttendResponse, progress: Callable[[float], None]
) -> DeliverRequest:
    assignment, started, workspace = order.assignment, time.monotonic(), Workspace(site.state, order.run_id)
    plan, model = plan_of(assignment), workspace.model(assignment) if assignment.HasField("model") else None
    request = Request.of(assignment, plan) if assignment.task.HasField("prepare") and not site.unattended else None
    result, update = performer.perform(
        Job(plan, assignment.task, model, workspace.folder, progress, order.run_id, workspace.halvings, request)
    )
    update = _as_sent(update, assignment, workspace) if update else None
    result.seconds = round(time.monotonic() - started, 3)
    answer = DeliverRequest(step_id=assignment.step_id, result=result, tensors=update.manifest if update else None)
    workspace.remember(answer, update)
    return answer


def main(performer_name: str) -> None:
    if not (line := sys.stdin.buffer.readline()).endswith(b"\n"):
        return
    # Whatever a library prints must not land among the frames.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    orders = queue.SimpleQueue[AttendResponse]()
    threading.Thread(target=_listen, args=(orders,), daemon=True).start()

    def send(message: Message) -> None:
        answers.write(frame(message))  # a buffered file takes each write whole, from any thread
        answers.flush()

    def progress(done: float) -> None:
        if not orders.empty():
            raise SupersededError("The run has gone on without this round's answer, so it is given up.")
        send(Heartbeat(progress=done))

    settings = SiteSettings.model_validate_json(line)
    configure_logs(settings.log_format)
    performer: Performer = pkgutil.resolve_name(performer_name)(settings)
    threading.Thread(target=_report, args=(performer, send), daemon=True).start()
    while True:
        if (order := orders.get()).HasField("assignment"):  # an empty one only interrupts
            try:
                answer = _perform(performer, settings, order, progress)
            except Exception as error:
                answer = failed(order.assignment.step_id, error)
            send(answer)


if __name__ == "__main__":
    main(*sys.argv[1:])
