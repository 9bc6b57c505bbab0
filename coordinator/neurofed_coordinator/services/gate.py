"""Checks the role and protocol version of every call, and ends it if its certificate stops being good."""

import asyncio
import functools
import inspect
import logging
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from datetime import UTC, datetime
from typing import Any

import grpc
from cryptography import x509

from neurofed_common.errors import NeuroFedError
from neurofed_common.identity import Identity, Role
from neurofed_common.link import PROTOCOL_KEY, PROTOCOL_VERSION
from neurofed_coordinator.members import DeniedError, ExpiredError, Members

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]

# By method, or else by service. Whatever is not listed is open to nobody.
ROLES = {
    "/neurofed.v1.EnrolmentService/Enrol": {Role.INVITEE},
    "/neurofed.v1.EnrolmentService/Renew": {Role.SITE, Role.RESEARCHER},
    "/neurofed.v1.EnrolmentService/Greet": set(Role),
    "/neurofed.v1.NodeService": {Role.SITE},
    "/neurofed.v1.ControlService": {Role.OWNER, Role.RESEARCHER},
    "/neurofed.v1.ControlService/Invite": {Role.OWNER},
    "/neurofed.v1.ControlService/Revoke": {Role.OWNER},
}

MAX_CALLS = 32  # for one member, over all its connections. A node needs two, and dead ones linger for a minute

_parse = functools.lru_cache(maxsize=1024)(x509.load_pem_x509_certificate)


def _certificate(context: Context) -> x509.Certificate:
    (pem,) = context.auth_context()["x509_pem_cert"]
    return _parse(pem)


def caller(context: Context) -> Identity:
    """Who is calling, by their certificate and never by anything that they say."""
    return Identity.of(_certificate(context))


class _BusyError(NeuroFedError):
    pass


class Gate(grpc.aio.ServerInterceptor):
    def __init__(self, members: Members) -> None:
        self._members = members
        self._open: dict[asyncio.Timeout, x509.Certificate] = {}
        self._calls = Counter[Identity]()

    def cut_off(self) -> None:
        """End the open calls of whoever is no longer a member."""
        for cutoff, certificate in self._open.items():
            try:
                self._members.identify(certificate)
            except DeniedError:
                if not cutoff.expired():
                    cutoff.reschedule(0)

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        handler = await continuation(details)
        if handler is None:
            return None
        kind = "_".join("stream" if one else "unary" for one in (handler.request_streaming, handler.response_streaming))
        behaviour = getattr(handler, kind)

        async def unary(request: Any, context: Context) -> Any:
            async with self._admitted(details.method, context):
                return await behaviour(request, context)

        async def stream(request: Any, context: Context) -> None:
            async with self._admitted(details.method, context), aclosing(behaviour(request, context)) as responses:
                async for response in responses:
                    await context.write(response)

        return handler._replace(**{kind: stream if inspect.isasyncgenfunction(behaviour) else unary})

    @asynccontextmanager
    async def _while_member(self, identity: Identity, certificate: x509.Certificate) -> AsyncIterator[None]:
        cutoff = asyncio.timeout((certificate.not_valid_after_utc - datetime.now(UTC)).total_seconds() + 0.1)
        self._calls[identity] += 1
        try:
            async with cutoff:
                self._open[cutoff] = certificate
                yield
        except TimeoutError:
            self._members.identify(certificate)
            raise
        finally:
            self._open.pop(cutoff, None)
            self._calls -= Counter([identity])

    @asynccontextmanager
    async def _admitted(self, method: str, context: Context) -> AsyncIterator[None]:
        service, _, name = method.rpartition("/")
        try:
            identity = self._members.identify(_certificate(context))
            if identity.role not in (allowed := ROLES.get(method, ROLES.get(service, set()))):
                raise DeniedError(
                    f'"{identity.name}" has the role {identity.role}, and {name} is for: {", ".join(sorted(allowed))}.'
                )
            version = dict(tuple(context.invocation_metadata() or ())).get(PROTOCOL_KEY)
            if version != PROTOCOL_VERSION:
                raise NeuroFedError(
                    f"The coordinator speaks protocol {PROTOCOL_VERSION}, and this client speaks {version!r}. "
                    "Install the same NeuroFed release as the coordinator."
                )
            if self._calls[identity] >= MAX_CALLS:
                raise _BusyError(f'"{identity.name}" has {MAX_CALLS} calls open, which is the limit. Close some.')
            async with self._while_member(identity, _certificate(context)):
                yield
        except grpc.aio.AbortError:
            raise
        except _BusyError as error:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
        except ExpiredError as error:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, str(error))
        except DeniedError as error:
            log.warning("Denied %s: %s", name, error)
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, str(error))
        except NeuroFedError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        except grpc.aio.InternalError:  # the caller has gone, in the middle of a write
            await context.abort(grpc.StatusCode.UNAVAILABLE, "The connection broke.")
        except Exception:  # gRPC would send the exception's text to the caller
            log.exception("%s failed.", name)
            await context.abort(grpc.StatusCode.INTERNAL, "The coordinator met an error. Its log has the detail.")
