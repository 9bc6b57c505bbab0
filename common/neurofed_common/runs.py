"""Questions that every party asks of a run and its sites."""

from neurofed_common.v1.control_pb2 import SiteState
from neurofed_common.v1.node_pb2 import Activity, Device
from neurofed_common.v1.run_pb2 import RUN_STATUS_QUEUED, RUN_STATUS_RUNNING, Run, RunStatus


def has_ended(run: Run) -> bool:
    return run.status not in (RUN_STATUS_QUEUED, RUN_STATUS_RUNNING)


def enum_word(enum: "type[Activity | Device | RunStatus | SiteState]", value: int) -> str:
    """`online` for SITE_STATE_ONLINE. Each of these enums' values ends in one word."""
    return enum.DESCRIPTOR.values_by_number[value].name.rpartition("_")[2].lower()


def status_word(run: Run) -> str:
    """queued, running, completed, failed or cancelled."""
    return enum_word(RunStatus, run.status)


def is_synthetic(run: Run) -> bool:
    """Whether any site's data was generated."""
    return any(cohort.synthetic for cohort in run.cohorts.values())


def rounds_done(run: Run) -> int:
    """Over all arms."""
    return sum(fit.finished_rounds for fit in run.fits)


def present_arm(run: Run) -> int:
    """The arm in training, or else the last."""
    return next((index for index, fit in enumerate(run.fits) if not fit.tested), len(run.fits) - 1)
