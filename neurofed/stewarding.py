"""The verbs of a site's steward. Each takes the node's state folder, and works whether or not the node is running."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from neurofed.defaults import StrPath
from neurofed.plain_words import in_plain_words
from neurofed_common.audit import AuditLog
from neurofed_common.errors import NeuroFedError
from neurofed_common.files import write_private
from neurofed_common.identity import Credential
from neurofed_node.settings import CREDENTIAL_FILE, SETTINGS_FILE, SiteSettings
from neurofed_node.stewardship import withdrawals
from neurofed_node.stewardship.approvals import Approvals, Case
from neurofed_node.stewardship.steward import PAUSE_FILE


@dataclass(frozen=True)
class Approval:
    digest: str
    decision: str  # waiting, approved or declined
    asked_at: datetime
    summary: dict[str, str]
    plan: str  # as JSON


@dataclass(frozen=True)
class Withdrawal:
    people: list[str]
    deleted_reports: list[str]  # the runs whose site report named one of them


def _site(state: StrPath) -> SiteSettings:
    if not (path := Path(state, SETTINGS_FILE)).exists():
        raise NeuroFedError(f"No node has started in {state}. Give --state the node's own state folder.")
    return SiteSettings.model_validate_json(path.read_bytes()).model_copy(update={"state": Path(state)})


def _shown(case: Case, state: Path) -> Approval:
    summary = in_plain_words(case.request, Credential.load(state / CREDENTIAL_FILE).identity.name)
    return Approval(case.request.digest, case.decision, case.asked_at, summary, case.request.plan)


def approve(digest: str = "", *, state: StrPath, decline: bool = False, all: bool = False) -> list[Approval]:
    """Approve or decline the plan with this digest. With no digest, list those that wait, or `all`."""
    approvals = Approvals(folder := _site(state).state)
    if not digest:
        if decline:
            raise NeuroFedError("Give the digest of the plan to decline. `neurofed approve` lists those that wait.")
        return [_shown(case, folder) for case in approvals.cases() if all or case.decision == "waiting"]
    case = approvals.find(digest).model_copy(update={"decision": "declined" if decline else "approved"})
    shown = _shown(case, folder)
    AuditLog(folder).add(case.decision, request=shown.digest, summary=shown.summary)
    approvals.save(case)
    return [shown]


def pause(*, state: StrPath) -> None:
    """No figures or weights leave until `resume`, across restarts too. A run waits, or goes on without the site."""
    write_private(_site(state).state / PAUSE_FILE, b"")
    AuditLog(Path(state)).add("paused")


def resume(*, state: StrPath) -> None:
    """End a pause."""
    AuditLog(_site(state).state).add("resumed")
    Path(state, PAUSE_FILE).unlink(missing_ok=True)


def withdraw(participants: str | Iterable[str], *, state: StrPath) -> Withdrawal:
    """Delete every copy that the node has of these people, and never use them again. The dataset is not touched."""
    from neurofed_node.datasets.ids import Ids
    from neurofed_node.datasets.splits import recorded_people

    site = _site(state)
    known = {*recorded_people(site.state / "splits.json"), *withdrawals.withdrawn(site.state)}
    ids, people = Ids("sub-", known.union(folder.name for folder in site.scan_root.glob("sub-*"))), []
    for typed in participants.replace(",", " ").split() if isinstance(participants, str) else participants:
        if not (person := ids.match(typed.strip(), "The list of participants")):
            raise NeuroFedError(f"The node knows no participant {typed!r}, so nobody was withdrawn. Check the ID.")
        people.append(person)
    if not people:
        raise NeuroFedError("Name who has withdrawn, as in `neurofed withdraw sub-012`.")
    withdrawals.add(site.state, people)
    reports = withdrawals.erase(site, people)
    AuditLog(site.state).add("withdrew", people=len(people))  # and not who, since the log can never forget
    return Withdrawal(people, reports)
