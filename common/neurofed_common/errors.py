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
    task_pb2.FAILURE_ROUND_TOO_SMALL: "would train on too few people in a round. Raise `training.steps`",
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
    task_pb2.FAILURE_QUERY_REFUSED: "refused a task that the plan does not allow for. Start a new run",
    task_pb2.FAILURE_OUT_OF_MEMORY: "ran out of memory, even with two scans at a time. Use a coarser grid",
    task_pb2.FAILURE_WORKER_CRASHED: ("lost its training process again and again. Ask the site to read its log"),
    task_pb2.FAILURE_DISK: "cannot read or write its state folder. Ask the site to check its disk space",
    task_pb2.FAILURE_NON_FINITE: "got non-finite predictions from the model. Lower `training.learning_rate`",
    task_pb2.FAILURE_AWAITING_APPROVAL: "needs its steward's approval. Ask them to run `neurofed approve`",
    task_pb2.FAILURE_DECLINED: "declined this plan. Ask its steward why",
    task_pb2.FAILURE_PAUSED: "is paused by its steward",
    task_pb2.FAILURE_POLICY_RESEARCHER: "does not accept plans from this researcher. Ask its steward",
    task_pb2.FAILURE_POLICY_TASK: "does not allow this task, input or label, or so many rounds. Ask its steward",
    task_pb2.FAILURE_POLICY_EXPIRED: "has passed the last day of its policy. Ask its steward to extend it",
    task_pb2.FAILURE_POLICY_UNREADABLE: "cannot read its own policy. The site's log says what to correct",
    task_pb2.FAILURE_MASKS_REQUIRED: "requires secure aggregation. Add `privacy: {secure_aggregation: true}`",
    task_pb2.FAILURE_NOISE_REQUIRED: "requires differential privacy. Add `privacy: {epsilon: ...}`",
    task_pb2.FAILURE_BUDGET_SPENT: "has too little privacy budget left. Lower `privacy.epsilon`, or ask its steward",
    task_pb2.FAILURE_MODEL_TOO_LARGE: "does not take a model of this size. Use a smaller one, or ask its steward",
    task_pb2.FAILURE_PEER_UNKNOWN: "cannot verify another site's key. The site's log says which",
    task_pb2.FAILURE_KEY_LOST: "lost its key for this step again and again. Ask the site to check its disk",
    task_pb2.FAILURE_WITHDRAWAL: (
        "left the run, because one of its participants has withdrawn. Submit the plan again to go on without them"
    ),
    task_pb2.FAILURE_RUN_FORGOTTEN: (
        "no longer has this run's cohort. Submit the plan again, with this run as its `init` to keep what was learnt"
    ),
    task_pb2.FAILURE_CANNOT_PROTECT: (
        "cannot train this network with differential privacy. Its last layer must be a plain linear one"
    ),
    task_pb2.FAILURE_LATE: "missed the deadline",
    task_pb2.FAILURE_OFFLINE: "was offline",
    task_pb2.FAILURE_UPDATE_REFUSED: "sent an update that was refused. The coordinator's log says why",
    task_pb2.FAILURE_PREPARED_DIFFERENTLY: "prepared its scans unlike the others. The coordinator's log says how",
}


def explain(site: str, code: task_pb2.Failure.ValueType) -> str:
    """The fixed text that a researcher sees for a site's failure code."""
    return f'Site "{site}" {_EXPLANATIONS.get(code, "met an unexpected error. The log at that site has the detail")}.'


def cause(code: task_pb2.Failure.ValueType) -> str:
    """The same without the site and the cure, such as "was offline"."""
    return _EXPLANATIONS.get(code, "met an unexpected error").partition(". ")[0]


def require_format(what: object, found: object, known: int) -> None:
    """Refuse stored data in a format that this release does not know."""
    if found != known:
        cure = "Use the NeuroFed that wrote it" if isinstance(found, int) and found < known else "Upgrade NeuroFed"
        raise NeuroFedError(f"{what} has format version {found}, but this release reads {known}. {cure}.")
