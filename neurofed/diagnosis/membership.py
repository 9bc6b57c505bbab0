"""Whether the coordinator lets this machine in: its certificate, its release and its clock."""

from datetime import UTC, datetime, timedelta

import grpc

from neurofed.diagnosis.findings import Blocked, Finding
from neurofed.diagnosis.handshake import SET_CLOCK
from neurofed_common import link
from neurofed_common.identity import CLOCK_SKEW, Credential, Role
from neurofed_common.phrasing import duration
from neurofed_common.v1.enrolment_pb2 import GreetRequest
from neurofed_common.v1.enrolment_pb2_grpc import EnrolmentServiceStub

_CLOSE_ENOUGH = timedelta(minutes=1)


def _expiry(credential: Credential) -> Finding | None:
    if (end := credential.parsed.not_valid_after_utc) > datetime.now(UTC):
        return None
    message = f"{_what(credential)} expired on {end:%Y-%m-%d at %H:%M} UTC. Now {link.way_back(credential.identity)}"
    return Finding.fault("certificate", "certificate-expired", message)


def _what(credential: Credential) -> str:
    name, role = credential.identity
    return f'The {"invitation for" if role is Role.INVITEE else "certificate of"} "{name}"'


def _refusal(error: grpc.RpcError, credential: Credential) -> Blocked:
    details = error.details() or ""
    match error.code():
        case grpc.StatusCode.PERMISSION_DENIED:
            return Blocked("certificate", "certificate-revoked", details)
        case grpc.StatusCode.UNAUTHENTICATED:
            return Blocked("certificate", "certificate-expired", details)
        case grpc.StatusCode.FAILED_PRECONDITION:
            return Blocked("version", "version-mismatch", details)
        case grpc.StatusCode.UNIMPLEMENTED:
            cure = "Install the same release as it has, or ask the federation's owner to upgrade."
            return Blocked("version", "version-mismatch", f"The coordinator runs an older NeuroFed. {cure}")
    if expired := _expiry(credential):  # TLS refuses it without a word
        return Blocked(expired.check, expired.code, expired.message)
    return Blocked(
        "certificate",
        "call-failed",
        f"The coordinator showed its certificate, but a call to it failed with {error.code().name}. If that repeats, "
        "have its clock and its log checked. If those are well, this machine's certificate may be damaged: "
        f"{link.way_back(credential.identity)}",
    )


def _standing(credential: Credential, invitation_used: bool) -> Finding:
    if invitation_used:
        cure = "Give the --state or --login that it was used with, or ask the federation's owner for `invite --renew`."
        return Finding.fault("certificate", "invitation-used", f"{_what(credential)} has been used. {cure}")
    end = credential.parsed.not_valid_after_utc
    return Finding.ok("certificate", f"{_what(credential)} is accepted, and lasts until {end:%Y-%m-%d %H:%M} UTC.")


def _clock(ahead: timedelta) -> Finding:
    if abs(ahead) <= _CLOSE_ENOUGH:
        return Finding.ok("clock", "This machine's clock is within a minute of the coordinator's.")
    side = "ahead of" if ahead > timedelta() else "behind"
    wrong = f"This machine's clock is {duration(abs(ahead).total_seconds())} {side} the coordinator's"
    if abs(ahead) < CLOCK_SKEW:
        return Finding.warning("clock", "clock-drifting", f"{wrong}. {SET_CLOCK}")
    return Finding.fault("clock", "clock-wrong", f"{wrong}, so it will refuse good certificates. {SET_CLOCK}")


def check_membership(credential: Credential, seconds: float, findings: list[Finding]) -> None:
    try:
        with link.channel(credential, even_if_expired=True) as channel:
            reply = EnrolmentServiceStub(channel).Greet(GreetRequest(), metadata=link.METADATA, timeout=seconds)
    except grpc.RpcError as error:
        raise _refusal(error, credential) from None
    findings += [
        _standing(credential, reply.invitation_used),
        Finding.ok("version", f"Both ends speak protocol {link.PROTOCOL_VERSION}."),
        _clock(datetime.now(UTC) - reply.time.ToDatetime(UTC)),
    ]
