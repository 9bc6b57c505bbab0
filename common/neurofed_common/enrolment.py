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


def join(path: Path, invitation: str | Path | None, role: Role, patience_seconds: float = 0) -> Credential:
    """The credential at `path`, after enrolling if the invitation is new. A restart may repeat an old one."""
    known = Credential.load(path) if path.exists() else None
    if known and invitation is None:
        return known
    if invitation is None:
        raise NeuroFedError("This node has not joined a federation yet. Start it with --invite.")
    invitee = read_invitation(invitation, role)
    if known and (known.authority, known.identity.name) != (invitee.authority, invitee.identity.name):
        raise NeuroFedError(
            f'{path} belongs to "{known.identity.name}" in the federation at {known.address}, and this invitation '
            f"is for another member or federation. Give it a new {'--state' if role is Role.SITE else '--login'}."
        )
    if known and (
        known.invitation == str(invitee.parsed.serial_number)
        or invitee.parsed.not_valid_before_utc < known.parsed.not_valid_before_utc
    ):
        return known
    return _enrol(invitee, path, patience_seconds)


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
    credential = invitee.model_copy(
        update={"certificate": reply.certificate.decode(), "key": key, "invitation": str(invitee.parsed.serial_number)}
    )
    credential.save(path)
    pending.unlink()
    return credential
