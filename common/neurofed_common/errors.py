"""The failures that a user can meet. Each message gives the cause and the cure."""

from neurofed_common.v1 import task_pb2


class NeuroFedError(Exception):
    """A failure whose message is all that the user needs, so no traceback is shown."""


class SiteError(NeuroFedError):
    """A failure at a site. Only `code` may leave it: the message can name people and paths."""

    def __init__(self, code: task_pb2.Failure.ValueType, message: str) -> None:
        super().__init__(message)
        self.code = code


_EXPLANATIONS = {
    task_pb2.FAILURE_PLAN_NOT_UNDERSTOOD: "does not understand the plan. Upgrade NeuroFed at that site",
    task_pb2.FAILURE_LABEL_NOT_OFFERED: (
        "does not offer a column that the plan needs. Check `label`, `where` and `compare`, "
        "or ask the site to add it to --labels"
    ),
    task_pb2.FAILURE_LABELS_UNREADABLE: (
        "cannot read its labels, or spells the plan's classes another way. The site's log says what to correct"
    ),
    task_pb2.FAILURE_SCANS_UNREADABLE: "cannot read its scans. The site's log says what to correct",
    task_pb2.FAILURE_COHORT_TOO_SMALL: (
        "has too few people with a scan and the label. The site's log says who was skipped and why"
    ),
    task_pb2.FAILURE_COHORT_TOO_CLOSE: (
        "refused the plan's `where`: its cohort differs from an earlier run's by so few people that their values "
        "would show. Change the conditions, or ask the site to allow it"
    ),
    task_pb2.FAILURE_GRID_TOO_COARSE: (
        "preprocessed its scans to a coarser grid than the plan's. Use a coarser plan, "
        "or ask the site to give its node the raw scans"
    ),
    task_pb2.FAILURE_MODEL_MISMATCH: (
        "builds a network that differs from the one it was sent. Run the same NeuroFed version at every site"
    ),
    task_pb2.FAILURE_MODEL_NOT_INSTALLED: "does not have the plan's model. Ask the site to install its plugin",
    task_pb2.FAILURE_INIT_MISMATCH: (
        "cannot fit the weights in `init` to the plan's network. Use the `model` and `input` that they were made for"
    ),
    task_pb2.FAILURE_QUERY_REFUSED: "refused to score another model on the same people. Start a new run",
    task_pb2.FAILURE_OUT_OF_MEMORY: "ran out of memory. Lower `training.batch_size`, or use a coarser grid",
    task_pb2.FAILURE_WORKER_CRASHED: (
        "lost its training process again and again, most often for lack of memory. "
        "Lower `training.batch_size`, or ask the site to read its log"
    ),
    task_pb2.FAILURE_DISK: "cannot read or write its state folder. Ask the site to check its disk space",
    task_pb2.FAILURE_NON_FINITE: "got non-finite predictions from the model. Lower `training.learning_rate`",
}


def explain(site: str, code: task_pb2.Failure.ValueType) -> str:
    """The fixed text that a researcher sees for a site's failure code."""
    return f'Site "{site}" {_EXPLANATIONS.get(code, "met an unexpected error. The log at that site has the detail")}.'


def require_format(what: object, found: object, known: int) -> None:
    """Refuse stored data in a format that this release does not know."""
    if found != known:
        cure = "Use the NeuroFed that wrote it" if isinstance(found, int) and found < known else "Upgrade NeuroFed"
        raise NeuroFedError(f"{what} has format version {found}, but this release reads {known}. {cure}.")
