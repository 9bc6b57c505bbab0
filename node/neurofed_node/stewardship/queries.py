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
from neurofed_common.v1.task_pb2 import FAILURE_QUERY_REFUSED, FAILURE_RUN_FORGOTTEN, Masking

_PEAKS = 4  # they change only if a site loses its answer
_HARMONISINGS = 6  # ComBat's three stages, and again if other sites answer after a restart


class _Arm(BaseModel):
    """Each step is named by its id, since the same one may come again."""

    scales: str | None = None
    harmonisings: list[str] = []
    round: int = 0
    trainings: int = 0
    training: str | None = None
    peaks: set[str] = set()  # those that the latest training was asked to use
    validation: str | None = None
    test: str | None = None


class _Queries(BaseModel):
    terms: str
    worth: int | None = None
    arms: dict[int, _Arm] = {}


def refusal(reason: str) -> SiteError:
    return SiteError(FAILURE_QUERY_REFUSED, f"Refused a task: {reason}.")


def _fix_masking(queries: _Queries, arm: _Arm, masking: Masking) -> None:
    """Sums with other weights would solve for each site's part, and trying many peaks would find this site's own."""
    if queries.worth not in (None, masking.worth):
        raise refusal("it weighs this site differently from before")
    queries.worth = masking.worth
    if masking.peaks:
        arm.peaks.add(_digest(list(masking.peaks)))
    if len(arm.peaks) > _PEAKS:
        raise refusal("it asks for the same weights on too many scales")


def _digest(content: object) -> str:
    return blake3(repr(content).encode()).hexdigest()


def admit(assignment: Assignment, masking: Masking | None, path: Path) -> None:
    """For each model in the plan, allow its rounds, one validation after each, and one test.

    A coordinator that is restored from a backup goes back, so there may be twice as many rounds as were planned.
    """
    terms = _digest([assignment.plan, assignment.submitter, *assignment.attachments])
    task, step, arms = assignment.task, assignment.step_id, arms_of(plan_of(assignment))
    kind = task.WhichOneof("kind")
    if not path.exists() and kind not in ("survey", "prepare"):
        raise SiteError(FAILURE_RUN_FORGOTTEN, "Refused a task of a run that has no cohort here, or has ended.")
    queries = _Queries.model_validate_json(path.read_bytes()) if path.exists() else _Queries(terms=terms)
    if terms != queries.terms or task.arm >= len(arms):
        raise refusal("it is not part of the plan that the run began with")
    arm, plan = queries.arms.setdefault(task.arm, _Arm()), arms[task.arm].plan
    allowed = min(2 * plan.rounds, MAX_RIDGE_ROUNDS) if plan.model == "ridge" else 2 * plan.rounds
    before = queries.model_copy(deep=True) if path.exists() else None
    if kind in ("train", "validate", "test"):
        scales = _digest([scale.SerializeToString(deterministic=True) for scale in task.scales])
        if arm.scales not in (None, scales):  # the error of guessing a chosen mean has a kink at each label
            raise refusal("its labels' scales are not those of the model's first round")
        arm.scales = scales
    match kind:
        case "train" if step == arm.training:
            pass
        case "train" if 0 < task.train.round <= plan.rounds and arm.trainings < allowed:
            arm.round, arm.trainings, arm.training, arm.validation = task.train.round, arm.trainings + 1, step, None
            arm.peaks.clear()
        case "validate" if arm.training and arm.round == task.validate.round and arm.validation in (None, step):
            arm.validation = step
        case "test" if arm.test in (None, step):
            arm.test = step
        case "harmonise" if step in arm.harmonisings:
            pass
        case "harmonise" if (
            plan.harmonise and not (task.arm or arm.trainings) and len(arm.harmonisings) < _HARMONISINGS
        ):
            arm.harmonisings.append(step)
        case "harmonise":
            raise refusal("ComBat is fitted once, before round 1, and only if the plan asks for it")
        case "train" | "validate" | "test":
            raise refusal("each model gets the plan's rounds, one validation after each, and one test")
    if masking and kind == "train":
        _fix_masking(queries, arm, masking)
    if queries != before:
        write_private(path, queries.model_dump_json().encode())
