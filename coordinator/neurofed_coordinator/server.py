"""Puts the coordinator together, and serves it on one port."""

import logging
import socket
from contextlib import AsyncExitStack, closing
from datetime import timedelta
from pathlib import Path

import grpc

from neurofed_common.address import Address
from neurofed_common.audit import AuditLog
from neurofed_common.errors import NeuroFedError
from neurofed_common.files import state_folder
from neurofed_common.identity import OWNER_FILE
from neurofed_common.link import SERVER_OPTIONS
from neurofed_common.monitoring import monitoring
from neurofed_common.v1.control_pb2_grpc import add_ControlServiceServicer_to_server
from neurofed_common.v1.enrolment_pb2_grpc import add_EnrolmentServiceServicer_to_server
from neurofed_common.v1.node_pb2_grpc import add_NodeServiceServicer_to_server
from neurofed_coordinator.authority import Authority
from neurofed_coordinator.database import open_database
from neurofed_coordinator.members import Members
from neurofed_coordinator.metrics import FederationMetrics
from neurofed_coordinator.own_certificates import OwnCertificates
from neurofed_coordinator.run_queue import RunQueue
from neurofed_coordinator.run_store import RunStore
from neurofed_coordinator.services.control import ControlService
from neurofed_coordinator.services.enrolment import EnrolmentService
from neurofed_coordinator.services.gate import Gate
from neurofed_coordinator.services.node import NodeService
from neurofed_coordinator.sites import Sites

log = logging.getLogger(__name__)

STATE_FORMAT = 3


def _bind(server: grpc.aio.Server, listen: Address, tls: grpc.ServerCredentials) -> int:
    try:
        return server.add_secure_port(str(listen), tls)
    except RuntimeError:
        raise NeuroFedError(
            f"Cannot listen on {listen}: the port is taken or reserved, or the host is not this machine. "
            "Give another --listen."
        ) from None


async def serve(
    state: Path, listen: Address, public: Address | None, metrics: Address | None, lifetime: timedelta
) -> None:
    """Serve until cancelled. A run that is cut short resumes at the next start. `lifetime` is that of certificates."""
    if public and (public.is_wildcard or not public.port):
        raise NeuroFedError(f"Sites cannot dial {public}. Give --public-address the host and port that they see.")
    async with AsyncExitStack() as stack:
        stack.enter_context(state_folder(state, "coordinator", STATE_FORMAT))
        ca_file, database_file = state / "authority.pem", state / "coordinator.sqlite"
        is_new = not ca_file.exists() and not database_file.exists()
        authority = Authority.create(ca_file) if is_new else Authority.load(ca_file)
        database = stack.enter_context(closing(open_database(database_file)))

        audit, own = AuditLog(state), OwnCertificates(authority, lifetime)
        members = Members(database, authority, lifetime, audit)
        sites = Sites(members)
        queue = RunQueue(RunStore(database, state / "checkpoints"), sites, state / "spool", audit)
        server = grpc.aio.server(interceptors=[gate := Gate(members)], options=SERVER_OPTIONS)
        port = _bind(server, listen, own.tls())
        public = public or Address(socket.gethostname() if listen.is_wildcard else listen.host, port)
        add_EnrolmentServiceServicer_to_server(EnrolmentService(members, gate), server)
        add_NodeServiceServicer_to_server(NodeService(queue, sites), server)
        add_ControlServiceServicer_to_server(ControlService(members, queue, sites, gate, audit, public), server)
        if metrics:
            await stack.enter_async_context(monitoring(metrics, FederationMetrics(queue, sites, members, own)))

        # Before any node attends: one that hears of no run clears away its work.
        queue.advance()
        stack.push_async_callback(queue.suspend)
        await server.start()
        stack.push_async_callback(server.stop, None)
        local = Address("127.0.0.1" if listen.is_wildcard else listen.host, port)
        log.info("Listening on %s. Invitations name the address %s.", Address(listen.host, port), public)
        await own.keep_fresh(state / OWNER_FILE, str(local))
