"""What both ends must agree on about a step: its id, and whether it is masked or compressed."""

from functools import lru_cache

from blake3 import blake3

from neurofed_common.compression import Codec
from neurofed_common.errors import NeuroFedError, SiteError
from neurofed_common.plan import Plan, parse_plan
from neurofed_common.tensors import Layout
from neurofed_common.v1.node_pb2 import Assignment
from neurofed_common.v1.task_pb2 import FAILURE_PLAN_NOT_UNDERSTOOD, Task


def step_id(run_id: str, task: Task, model_digest: str) -> str:
    """A digest of what is asked, so that a step that is asked again has the same one."""
    return blake3(f"{run_id} {model_digest} ".encode() + task.SerializeToString(deterministic=True)).hexdigest()


_parsed = lru_cache(maxsize=1)(parse_plan)


def plan_of(assignment: Assignment) -> Plan:
    try:
        return _parsed(assignment.plan)
    except NeuroFedError as error:
        raise SiteError(FAILURE_PLAN_NOT_UNDERSTOOD, str(error)) from None


_codec = lru_cache(maxsize=1)(Codec)


def codec_for(plan: Plan, model: Layout) -> Codec | None:
    return None if plan.compression == "none" else _codec(model, plan.compression)


def is_masked(plan: Plan, task: Task) -> bool:
    """An atlas's regions and a network's first weights come from nobody's data, and are no sum."""
    return plan.privacy.secure_aggregation and task.WhichOneof("kind") not in ("survey", "initialise")
