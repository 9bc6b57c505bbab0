"""How often a site answers. The errors of enough chosen models would spell out every label."""

from pathlib import Path

from pydantic import BaseModel

from neurofed_common.errors import SiteError
from neurofed_common.files import write_private
from neurofed_common.v1.node_pb2 import Assignment
from neurofed_common.v1.task_pb2 import FAILURE_QUERY_REFUSED


class _Queries(BaseModel):
    trained_round: int | None = None
    validation: str | None = None  # the step that used this round's one validation
    test: str | None = None


def admit(assignment: Assignment, path: Path) -> None:
    """Allow one validation for each round trained, and one test in a run. The same step may come again."""
    queries = _Queries.model_validate_json(path.read_bytes()) if path.exists() else _Queries()
    task, step = assignment.task, assignment.step_id
    match task.WhichOneof("kind"):
        case "train":
            queries.trained_round, queries.validation = task.train.round, None
        case "validate" if queries.trained_round == task.validate.round and queries.validation in (None, step):
            queries.validation = step
        case "test" if queries.trained_round is not None and queries.test in (None, step):
            queries.test = step
        case "validate" | "test":
            raise SiteError(
                FAILURE_QUERY_REFUSED, "Refused a score: the limit is one validation for each round, and one test."
            )
        case _:
            return
    write_private(path, queries.model_dump_json().encode())
