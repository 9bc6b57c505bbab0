"""The worker's main loop: assignments come on standard input, and heartbeats and answers go out."""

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
from neurofed_common.tensors import Layout, Tensors
from neurofed_common.v1.node_pb2 import AttendResponse, DeliverRequest, Heartbeat
from neurofed_node.policy import plan_of
from neurofed_node.settings import SiteSettings
from neurofed_node.worker.frames import HEADER, frame
from neurofed_node.worker.job import Job, Performer, failed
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


def _perform(
    performer: Performer, workspace: Workspace, order: AttendResponse, progress: Callable[[float], None]
) -> DeliverRequest:
    assignment, started, model = order.assignment, time.monotonic(), None
    if assignment.HasField("model"):
        model = Tensors.from_file(Layout.from_manifest(assignment.model), workspace.model_file(assignment))
    result, update = performer.perform(
        Job(plan_of(assignment), assignment.task, model, workspace.folder, progress, order.run_id)
    )
    result.seconds = round(time.monotonic() - started, 3)
    if update:
        workspace.update_file(assignment.step_id).write_bytes(update.payload.data)
    return DeliverRequest(step_id=assignment.step_id, result=result, tensors=update.manifest if update else None)


def main(performer_name: str, settings_json: str) -> None:
    # Whatever a library prints must not land among the frames.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    orders = queue.SimpleQueue[AttendResponse]()
    threading.Thread(target=_listen, args=(orders,), daemon=True).start()

    def send(message: Message) -> None:
        answers.write(frame(message))  # a buffered file takes each write whole, from any thread
        answers.flush()

    settings = SiteSettings.model_validate_json(settings_json)
    configure_logs(settings.log_format)
    performer: Performer = pkgutil.resolve_name(performer_name)(settings)
    threading.Thread(target=_report, args=(performer, send), daemon=True).start()
    while True:
        order = orders.get()
        workspace = Workspace(settings.state, order.run_id)
        try:
            answer = _perform(performer, workspace, order, lambda done: send(Heartbeat(progress=done)))
        except Exception as error:
            answer = failed(order.assignment.step_id, error)
        send(answer)


if __name__ == "__main__":
    main(*sys.argv[1:])
