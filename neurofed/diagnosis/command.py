"""Chooses whose credential to try, and runs the checks in order."""

from pathlib import Path

from neurofed.client import login_file
from neurofed.defaults import StrPath
from neurofed.diagnosis.findings import Blocked, Diagnosis, Finding
from neurofed.diagnosis.handshake import check_handshake
from neurofed.diagnosis.machine import check_disk, check_gpu, check_steward
from neurofed.diagnosis.membership import check_membership
from neurofed.diagnosis.route import dial
from neurofed_common.errors import NeuroFedError
from neurofed_common.identity import OWNER_FILE, Credential, Role
from neurofed_common.invitation import invited_role, is_missing_file, read_invitation
from neurofed_node.settings import CREDENTIAL_FILE


def _was_used(invitee: Credential, known: Credential) -> bool:
    made = invitee.parsed.not_valid_before_utc
    return known.invitation == str(invitee.parsed.serial_number) or made < (known.invited_at or made)


def _credential(state: Path | None, invitation: str | None, login: StrPath | None) -> tuple[Credential, Role]:
    """The one that a node would use: a container's command goes on naming its invitation after it has joined."""
    paths = [state / CREDENTIAL_FILE, state / OWNER_FILE] if state else [login_file(login)]
    known = next((Credential.load(path) for path in paths if path.exists()), None)
    if invitation and not (known and state and is_missing_file(invitation)):
        invitee = read_invitation(invitation, role := invited_role(invitation))
        if not (known and state and _was_used(invitee, known)):
            return invitee, role
    if not known:
        raise NeuroFedError(
            f"There is no credential {paths[0]}. Give --state the folder of a node that has joined, "
            "or give --invite, or log in first."
        )
    return known, known.identity.role


def doctor(
    state: StrPath | None = None,
    *,
    invite: StrPath | None = None,
    login: StrPath | None = None,
    coordinator: str | None = None,
    proxy: str | None = None,
    timeout: float = 10,
) -> Diagnosis:
    """Try the way to the coordinator, and a site's GPU and disk, as a node, an invitee or else the login.

    It changes nothing, so a node may be running. The checks of the link stop at the first fault.
    """
    folder = Path(state) if state and not login else None  # NEUROFED_STATE may be set for a node on this machine
    credential, role = _credential(folder, str(invite) if invite else None, login)
    credential = credential.routed(coordinator, proxy)
    findings: list[Finding] = []
    try:
        with dial(credential, timeout, findings) as connection:
            check_handshake(connection, credential, findings)
        check_membership(credential, timeout, findings)
    except Blocked as blocked:
        findings.append(blocked.finding)
    if role is Role.SITE:
        findings.append(check_gpu())
    if folder:
        findings.append(check_disk(folder))
        findings += check_steward(folder)
    return Diagnosis(findings=findings)
