"""How often a site answers. The errors of enough chosen models would spell out every label."""

from pathlib import Path

from blake3 import blake3
from pydantic import BaseModel

from neurofed_common.arms import arms_of
from neurofed_common.errors import SiteError
from neurofed_common.files import write_private
from neurofed_common.networks import MAX_RIDGE_ROUNDS
from neurofed_common.steps import plan_of
from neurofed_common.v1.node_pb2 import Assignment
from neurofed_common.v1.task_pb2 import FAILURE_QUERY_REFUSED, FAILURE_RUN_FORGOTTEN

_HARMONISINGS = 6  # ComBat's three stages, and again if other sites answer after a restart


class _Arm(BaseModel):
    """Each step is named by its id, since the same one may come again."""

    harmonisings: list[str] = []
    round: int = 0
    trainings: int = 0
    training: str | None = None
    validation: str | None = None
    test: str | None = None


class _Queries(BaseModel):
    terms: str
    arms: dict[int, _Arm] = {}


def refusal(reason: str) -> SiteError:
    return SiteError(FAILURE_QUERY_REFUSED, f"Refused a task: {reason}.")


def admit(assignment: Assignment, path: Path) -> None:
    """For each model in the plan, allow its rounds, one validation after each, and one test.

    A coordinator that is restored from a backup goes back, so there may be twice as many rounds as were planned.
    """
    terms = blake3(repr([assignment.plan, assignment.submitter, *assignment.attachments]).encode()).hexdigest()
    task, step, arms = assignment.task, assignment.step_id, arms_of(plan_of(assignment))
    kind = task.WhichOneof("kind")
    if not path.exists() and kind not in ("survey", "prepare"):
        raise SiteError(FAILURE_RUN_FORGOTTEN, "Refused a task of a run that has no cohort here, or has ended.")
    queries = _Queries.model_validate_json(path.read_bytes()) if path.exists() else _Queries(terms=terms)
    if terms != queries.terms or task.arm >= len(arms):
        raise refusal("it is not part of the plan that the run began with")
    arm, plan = queries.arms.setdefault(task.arm, _Arm()), arms[task.arm].plan
    allowed = min(2 * plan.rounds, MAX_RIDGE_ROUNDS) if plan.model == "ridge" else 2 * plan.rounds
    match kind:
        case "train" if step == arm.training:
            return
        case "train" if 0 < task.train.round <= plan.rounds and arm.trainings < allowed:
            arm.round, arm.trainings, arm.training, arm.validation = task.train.round, arm.trainings + 1, step, None
        case "validate" if arm.training and arm.round == task.validate.round and arm.validation in (None, step):
            arm.validation = step
        case "test" if arm.test in (None, step):
            arm.test = step
        case "harmonise" if step in arm.harmonisings:
            return
        case "harmonise" if (
            plan.harmonise and not (task.arm or arm.trainings) and len(arm.harmonisings) < _HARMONISINGS
        ):
            arm.harmonisings.append(step)
        case "harmonise":
            raise refusal("ComBat is fitted once, before round 1, and only if the plan asks for it")
        case "train" | "validate" | "test":
            raise refusal("each model gets the plan's rounds, one validation after each, and one test")
    write_private(path, queries.model_dump_json().encode())
