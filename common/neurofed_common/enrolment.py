"""Trading an invitation for a certificate. The member's own key never leaves this machine."""

import time
from pathlib import Path

import grpc

from neurofed_common import link
from neurofed_common.errors import NeuroFedError
from neurofed_common.files import write_private
from neurofed_common.identity import Credential, Role, certificate_request, key_pem, load_key, new_key
from neurofed_common.invitation import read_invitation
from neurofed_common.v1 import enrolment_pb2, enrolment_pb2_grpc

_RENEWAL_SECONDS = 5  # short, since it is tried again, and a stopping node waits for it


def join(
    path: Path,
    invitation: str | Path | None,
    role: Role,
    patience_seconds: float = 0,
    address: str | None = None,
    proxy: str | None = None,
) -> Credential:
    """The credential at `path`, after enrolling if the invitation is new. A restart may repeat an old one.

    A new `address` for the coordinator is remembered.
    """
    known = Credential.load(path) if path.exists() else None
    if invitation is not None:
        invitee = read_invitation(invitation, role)
        if not known or _is_new(invitee, known, path):
            return _enrol(invitee.routed(address, proxy), path, patience_seconds)
    if not known:
        raise NeuroFedError("This node has not joined a federation yet. Start it with --invite.")
    if (routed := known.routed(address, proxy)).address != known.address:
        routed.save(path)
    return routed


def _is_new(invitee: Credential, known: Credential, path: Path) -> bool:
    if (known.authority, known.identity.name) != (invitee.authority, invitee.identity.name):
        option = "--state" if known.identity.role is Role.SITE else "--login"
        raise NeuroFedError(
            f'{path} belongs to "{known.identity.name}" in the federation at {known.address}, and this invitation '
            f"is for another member or federation. Give it a new {option}."
        )
    made = invitee.parsed.not_valid_before_utc
    return known.invitation != str(invitee.parsed.serial_number) and made >= (known.invited_at or made)


def renew(credential: Credential, path: Path) -> Credential:
    """The same key under a fresh certificate, stored at `path`."""
    try:
        with link.channel(credential) as channel:
            stub = enrolment_pb2_grpc.EnrolmentServiceStub(channel)
            reply = stub.Renew(enrolment_pb2.RenewRequest(), metadata=link.METADATA, timeout=_RENEWAL_SECONDS)
    except grpc.RpcError as error:
        raise link.translate(error, credential.address) from None
    renewed = credential.model_copy(update={"certificate": reply.certificate.decode()})
    renewed.save(path)
    return renewed


def _enrol(invitee: Credential, path: Path, patience_seconds: float) -> Credential:
    # The key is stored first, so that after a lost reply the same key is offered, which the coordinator allows.
    pending = path.with_suffix(".pending-key")
    if not pending.exists():
        write_private(pending, key_pem(new_key()).encode())
    key = pending.read_text()
    request = enrolment_pb2.EnrolRequest(certificate_request=certificate_request(load_key(key)))
    deadline = time.monotonic() + patience_seconds
    while True:
        try:
            with link.channel(invitee) as channel:
                stub = enrolment_pb2_grpc.EnrolmentServiceStub(channel)
                reply = stub.Enrol(request, metadata=link.METADATA, timeout=link.CALL_SECONDS)
            break
        except grpc.RpcError as error:
            failure = link.translate(error, invitee.address)
            if not isinstance(failure, link.UnreachableError) or time.monotonic() >= deadline:
                raise failure from None
            time.sleep(0.5)
    used = {"invitation": str(invitee.parsed.serial_number), "invited_at": invitee.parsed.not_valid_before_utc}
    credential = invitee.model_copy(update={"certificate": reply.certificate.decode(), "key": key, **used})
    credential.save(path)
    pending.unlink()
    return credential
