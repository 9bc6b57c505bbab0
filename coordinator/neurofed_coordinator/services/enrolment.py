"""EnrolmentService, as in protos/neurofed/v1/enrolment.proto."""

from datetime import UTC, datetime

from neurofed_common.identity import Role, certificate_pem
from neurofed_common.v1 import enrolment_pb2 as pb
from neurofed_common.v1.enrolment_pb2_grpc import EnrolmentServiceServicer
from neurofed_coordinator.members import Members
from neurofed_coordinator.services.gate import Context, Gate, caller


class EnrolmentService(EnrolmentServiceServicer):
    def __init__(self, members: Members, gate: Gate) -> None:
        self._members = members
        self._gate = gate

    async def Enrol(self, request: pb.EnrolRequest, context: Context) -> pb.EnrolResponse:
        certificate = self._members.enrol(caller(context).name, request.certificate_request)
        self._gate.cut_off()  # whoever holds the member's old key
        return pb.EnrolResponse(certificate=certificate_pem(certificate).encode())

    async def Renew(self, request: pb.RenewRequest, context: Context) -> pb.RenewResponse:
        return pb.RenewResponse(certificate=certificate_pem(self._members.renew(caller(context).name)).encode())

    async def Greet(self, request: pb.GreetRequest, context: Context) -> pb.GreetResponse:
        name, role = caller(context)
        response = pb.GreetResponse(invitation_used=role is Role.INVITEE and self._members.has_used_invitation(name))
        response.time.FromDatetime(datetime.now(UTC))
        return response
