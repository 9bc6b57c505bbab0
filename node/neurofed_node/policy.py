"""How often a site answers. The errors of enough chosen models would spell out every label."""

from pathlib import Path

from pydantic import BaseModel

from neurofed_common.arms import arms_of
from neurofed_common.errors import NeuroFedError, SiteError
from neurofed_common.files import write_private
from neurofed_common.plan import Plan, parse_plan
from neurofed_common.v1.node_pb2 import Assignment
from neurofed_common.v1.task_pb2 import FAILURE_PLAN_NOT_UNDERSTOOD, FAILURE_QUERY_REFUSED


class _Arm(BaseModel):
    """Each step is named by its id, since the same one may come again."""

    round: int = 0
    training: str | None = None
    validation: str | None = None
    test: str | None = None


class _Queries(BaseModel):
    plan: str
    arms: dict[int, _Arm] = {}


def plan_of(assignment: Assignment) -> Plan:
    try:
        return parse_plan(assignment.plan)
    except NeuroFedError as error:
        raise SiteError(FAILURE_PLAN_NOT_UNDERSTOOD, str(error)) from None


def _refusal(reason: str) -> SiteError:
    return SiteError(FAILURE_QUERY_REFUSED, f"Refused a task: {reason}.")


def admit(assignment: Assignment, path: Path) -> None:
    """For each model in the plan, allow each round once, one validation after it, and one test."""
    queries = _Queries.model_validate_json(path.read_bytes()) if path.exists() else _Queries(plan=assignment.plan)
    task, step, arms = assignment.task, assignment.step_id, arms_of(plan_of(assignment))
    if assignment.plan != queries.plan or task.arm >= len(arms):
        raise _refusal("it is not part of the plan that the run began with")
    arm = queries.arms.setdefault(task.arm, _Arm())
    match task.WhichOneof("kind"):
        case "train" if step == arm.training:
            return
        case "train" if arm.round < task.train.round <= arms[task.arm].plan.rounds:
            arm.round, arm.training, arm.validation = task.train.round, step, None
        case "validate" if arm.training and arm.round == task.validate.round and arm.validation in (None, step):
            arm.validation = step
        case "test" if arm.test in (None, step):
            arm.test = step
        case "train" | "validate" | "test":
            raise _refusal("each model gets the plan's rounds, one validation after each, and one test")
    write_private(path, queries.model_dump_json().encode())
