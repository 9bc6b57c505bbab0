"""The verbs that go through the coordinator.

Each takes `state`, the coordinator's state folder, to act as its owner; or else uses the login, which
is in the user's configuration folder unless `login` names a file. A `run` is an id, or a name for your
newest run of that name, or nothing for your newest.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from neurofed.client import connect, follow, login_file
from neurofed.defaults import StrPath
from neurofed.wording import activity_word, device_word, state_word
from neurofed_common.enrolment import join
from neurofed_common.errors import NeuroFedError
from neurofed_common.identity import Role
from neurofed_common.link import CALL_SECONDS, METADATA
from neurofed_common.runs import status_word
from neurofed_common.v1 import control_pb2 as pb
from neurofed_common.v1.run_pb2 import RUN_STATUS_CANCELLED, RUN_STATUS_FAILED, Round, Run

if TYPE_CHECKING:
    from neurofed.record import Record
    from neurofed.results import RunResult
    from neurofed.submission import Submission
    from neurofed_common.plan import Plan

PlanSource: TypeAlias = "Plan | Mapping[str, Any] | StrPath"

_CALL: dict[str, Any] = {"metadata": METADATA, "timeout": CALL_SECONDS}
_ROLES = {"site": pb.INVITED_ROLE_SITE, "researcher": pb.INVITED_ROLE_RESEARCHER}


@dataclass(frozen=True)
class SiteSummary:
    name: str
    state: str  # invited, offline or online
    activity: str | None
    device: str | None


@dataclass(frozen=True)
class RunSummary:
    id: str
    name: str
    status: str  # queued, running, completed, failed or cancelled
    rounds: int
    planned_rounds: int
    submitter: str
    submitted_at: datetime


def _summary(run: Run) -> RunSummary:
    submitted_at: datetime = run.submitted_at.ToDatetime(UTC)
    rounds = run.fits[0].finished_rounds, run.fits[0].planned_rounds
    return RunSummary(run.id, run.name, status_word(run), *rounds, run.submitter, submitted_at)


def as_plan(source: PlanSource) -> "Plan":
    from neurofed_common.plan import Plan, load_plan, parse_plan

    if isinstance(source, Plan):
        return source
    return parse_plan(source) if isinstance(source, Mapping) else load_plan(Path(source))


def invite(
    name: str,
    *,
    role: Literal["site", "researcher"] = "site",
    renew: bool = False,
    state: StrPath | None = None,
    login: StrPath | None = None,
) -> str:
    """An invitation for a site or a researcher. It works once, within seven days.

    With `renew` it is for a member, and gives it a new key. The old one works until the invitation is used.
    """
    request = pb.InviteRequest(name=name, role=_ROLES.get(role, pb.INVITED_ROLE_UNSPECIFIED), renew=renew)
    with connect(state, login) as stub:
        return stub.Invite(request, **_CALL).invitation


def revoke(name: str, *, state: StrPath | None = None, login: StrPath | None = None) -> None:
    """End a membership or an invitation at once. Unfinished runs that need the site fail."""
    with connect(state, login) as stub:
        stub.Revoke(pb.RevokeRequest(name=name), **_CALL)


def login(invitation: StrPath, *, login: StrPath | None = None, coordinator: str | None = None) -> str:
    """Join as a researcher, with an invitation or a file that holds one. Returns your name in the federation.

    `coordinator` is an address to use from now on, in place of the invitation's.
    """
    route = {"address": coordinator, "proxy": os.environ.get("NEUROFED_PROXY")}
    name = join(login_file(login), str(invitation), Role.RESEARCHER, 0, **route).identity.name
    sites(login=login)  # an old invitation enrols nobody, and its holder may have been revoked since
    return name


def sites(*, state: StrPath | None = None, login: StrPath | None = None) -> list[SiteSummary]:
    """The sites that are invited or have joined."""
    with connect(state, login) as stub:
        found = stub.ListSites(pb.ListSitesRequest(), **_CALL).sites
    return [SiteSummary(site.name, state_word(site), activity_word(site), device_word(site)) for site in found]


def runs(*, state: StrPath | None = None, login: StrPath | None = None) -> list[RunSummary]:
    """Every run, oldest first."""
    with connect(state, login) as stub:
        return [_summary(run) for run in stub.ListRuns(pb.ListRunsRequest(), **_CALL).runs]


def submit(plan: PlanSource, *, state: StrPath | None = None, login: StrPath | None = None) -> str:
    """Queue a plan, and return the run's id at once."""
    from neurofed.submission import Submission

    submission = Submission.of(as_plan(plan), lambda run: _record(run, state, login).model)
    return send(submission._replace(split_seed=None), state, login)


def send(submission: "Submission", state: StrPath | None, login: StrPath | None = None) -> str:
    with connect(state, login) as stub:
        timeout = None if submission.files else CALL_SECONDS
        return stub.SubmitRun(submission.requests(), metadata=METADATA, timeout=timeout).run.id


def _record(run: str, state: StrPath | None, login: StrPath | None) -> "Record":
    from neurofed.record import Record

    with connect(state, login) as stub:
        return Record.receive(stub.FetchRun(pb.FetchRunRequest(run=run), metadata=METADATA))


def cancel(run: str, *, state: StrPath | None = None, login: StrPath | None = None) -> RunSummary:
    """Stop a queued or running run. Its best model so far can still be fetched."""
    with connect(state, login) as stub:
        return _summary(stub.CancelRun(pb.CancelRunRequest(run=run), **_CALL).run)


def watch(
    run: str = "",
    *,
    out: StrPath | None = None,
    overwrite: bool = False,
    progress: bool = True,
    state: StrPath | None = None,
    login: StrPath | None = None,
) -> "RunResult":
    """Wait for a run to end, showing progress on standard error, and fetch it into `out` if that is given.

    Raises NeuroFedError unless the run completes.
    """
    from neurofed.progress import ProgressDisplay
    from neurofed.run_folder import require_free

    rounds: list[Round] = []
    with ProgressDisplay(progress) as display:
        for index, news in enumerate(follow(run, state, login, display.outage)):
            if out is not None and index == 0:
                require_free(Path(out), overwrite, news.run.id)
            display.show(news)
            rounds += news.rounds
    ended, kept = news.run, ""
    if out is not None and rounds:
        fetch(ended.id, out=out, overwrite=overwrite, state=state, login=login)
        kept = f" The best model so far is in {out}."
    if ended.status == RUN_STATUS_FAILED:
        raise NeuroFedError(f"Run {ended.id} failed. {ended.error}{kept}")
    if ended.status == RUN_STATUS_CANCELLED:
        raise NeuroFedError(f"Run {ended.id} was cancelled.{kept}")
    from neurofed.results import summarise

    return summarise(ended, rounds)


def fetch(
    run: str = "", *, out: StrPath, overwrite: bool = False, state: StrPath | None = None, login: StrPath | None = None
) -> "RunResult":
    """Write a run's best model so far, its plan, history, result and report into the folder `out`."""
    from neurofed.run_folder import write_run_folder

    return write_run_folder(Path(out), _record(run, state, login), overwrite)


def run(
    plan: PlanSource,
    *,
    out: StrPath,
    overwrite: bool = False,
    progress: bool = True,
    state: StrPath | None = None,
    login: StrPath | None = None,
) -> "RunResult":
    """Submit, watch and fetch. Interrupting this leaves the run going."""
    from neurofed.run_folder import require_free

    plan = as_plan(plan)
    require_free(Path(out), overwrite)
    run_id = submit(plan, state=state, login=login)
    try:
        return watch(run_id, out=out, overwrite=overwrite, progress=progress, state=state, login=login)
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(f"Run {run_id} goes on. `neurofed watch`, `fetch` and `cancel` take that id.")
        raise
