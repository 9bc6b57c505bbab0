"""EnrolmentService, as in protos/neurofed/v1/enrolment.proto."""

from neurofed_common.identity import certificate_pem
from neurofed_common.v1.enrolment_pb2 import EnrolRequest, EnrolResponse
from neurofed_common.v1.enrolment_pb2_grpc import EnrolmentServiceServicer
from neurofed_coordinator.members import Members
from neurofed_coordinator.services.gate import Context, caller


class EnrolmentService(EnrolmentServiceServicer):
    def __init__(self, members: Members) -> None:
        self._members = members

    async def Enrol(self, request: EnrolRequest, context: Context) -> EnrolResponse:
        certificate = self._members.enrol(caller(context).name, request.certificate_request)
        return EnrolResponse(certificate=certificate_pem(certificate).encode())
