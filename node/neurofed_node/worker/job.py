"""What passes between the worker process and the code that does a task."""

import errno
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from neurofed_common.errors import NeuroFedError, SiteError
from neurofed_common.plan import Plan
from neurofed_common.tensors import Tensors
from neurofed_common.v1 import task_pb2
from neurofed_common.v1.node_pb2 import DeliverRequest, Heartbeat
from neurofed_common.v1.task_pb2 import Result, Task
from neurofed_node.settings import SiteSettings
from neurofed_node.stewardship.approvals import Request

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    plan: Plan
    task: Task
    model: Tensors | None
    folder: Path  # for whatever must outlive the process until the run ends
    progress: Callable[[float], None]
    run_id: str = ""
    halvings: int = 0  # of the micro-batch, one for each time that memory has run out in this run
    request: Request | None = None  # what the steward would be asked to approve


class SupersededError(Exception):
    """The run has gone on without this site's answer."""


class Performer(Protocol):
    """Does the tasks of one run."""

    def __init__(self, settings: SiteSettings) -> None: ...

    def gauges(self) -> Heartbeat:
        """The device and its load. Called each second, from another thread."""

    def perform(self, job: Job) -> tuple[Result, Tensors | None]: ...


def failed(step_id: str, error: Exception, *, quietly: bool = False) -> DeliverRequest:
    """Log the detail here, and answer with a code alone."""
    expected = isinstance(error, NeuroFedError | OSError | MemoryError | SupersededError)
    if not quietly:
        log.error("%s", error, exc_info=None if expected else error)
    code = task_pb2.FAILURE_INTERNAL
    if isinstance(error, SupersededError):
        code = task_pb2.FAILURE_LATE
    elif isinstance(error, SiteError):
        code = error.code
    elif isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        code = task_pb2.FAILURE_OUT_OF_MEMORY
    elif isinstance(error, OSError):
        code = task_pb2.FAILURE_DISK
    return DeliverRequest(step_id=step_id, result=Result(failure=code))
