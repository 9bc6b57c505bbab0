"""Trading an invitation for a certificate. The member's own key never leaves this machine."""

import time
from pathlib import Path

import grpc

from neurofed_common import link
from neurofed_common.files import write_private
from neurofed_common.identity import Credential, certificate_request, key_pem, load_key, new_key
from neurofed_common.v1 import enrolment_pb2, enrolment_pb2_grpc


def enrol(invitee: Credential, path: Path, patience_seconds: float = 0) -> Credential:
    """Enrol, and keep the credential at `path`. Waits a little for a coordinator that is still starting."""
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
    credential = invitee.model_copy(update={"certificate": reply.certificate.decode(), "key": key})
    credential.save(path)
    pending.unlink()
    return credential
