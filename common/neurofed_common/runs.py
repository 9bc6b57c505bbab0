"""Questions that every party asks of a run and its sites."""

from neurofed_common.v1.node_pb2 import Activity
from neurofed_common.v1.run_pb2 import RUN_STATUS_QUEUED, RUN_STATUS_RUNNING, Run, RunStatus


def has_ended(run: Run) -> bool:
    return run.status not in (RUN_STATUS_QUEUED, RUN_STATUS_RUNNING)


def status_word(run: Run) -> str:
    """queued, running, completed, failed or cancelled."""
    return RunStatus.Name(run.status).removeprefix("RUN_STATUS_").lower()


def activity_name(activity: Activity.ValueType) -> str:
    return Activity.Name(activity).removeprefix("ACTIVITY_").lower()


def is_synthetic(run: Run) -> bool:
    """Whether any site's data was generated."""
    return any(cohort.synthetic for cohort in run.cohorts.values())
