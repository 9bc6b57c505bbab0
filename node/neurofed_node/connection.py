"""The node's channel to the coordinator, which is replaced whenever its certificate is renewed."""

import asyncio
import logging
import random
from pathlib import Path

from neurofed_common import link
from neurofed_common.audit import AuditLog
from neurofed_common.enrolment import renew
from neurofed_common.errors import NeuroFedError
from neurofed_common.identity import Credential, lifetime, seconds_to_renewal
from neurofed_common.v1.node_pb2_grpc import NodeServiceStub

log = logging.getLogger(__name__)

_LOOK_SECONDS = 3600  # a sleep does not count the time that a machine is suspended


class Backoff:
    """Waits that double, with jitter, so that the sites do not all come back in the same instant."""

    def __init__(self, first: float, longest: float) -> None:
        self._first = self._next = first
        self._longest = longest

    def reset(self) -> None:
        self._next = self._first

    def seconds(self) -> float:
        wait, self._next = self._next, min(2 * self._next, self._longest)
        return wait * random.uniform(0.5, 1)


def unless_stopping() -> None:
    """For a CancelledError, which gRPC also raises in the calls of a channel that has been replaced."""
    if (task := asyncio.current_task()) and task.cancelling():
        raise asyncio.CancelledError


class Connection:
    def __init__(self, credential: Credential, path: Path) -> None:
        self._path = path
        self._open(credential)

    def _open(self, credential: Credential) -> None:
        self.credential, self._channel = credential, link.async_channel(credential)
        self.stub = NodeServiceStub(self._channel)

    async def close(self) -> None:
        await self._channel.close()

    async def keep_renewed(self, audit: AuditLog) -> None:
        while True:
            while (seconds := seconds_to_renewal(self.credential.parsed)) > 0:
                await asyncio.sleep(min(seconds, _LOOK_SECONDS))
            pause = min(lifetime(self.credential.parsed).total_seconds() / 30, _LOOK_SECONDS)
            try:
                audit.add("asked for a new certificate")
                earlier, renewed = self._channel, await asyncio.to_thread(renew, self.credential, self._path)
                self._open(renewed)
                await earlier.close()  # its transfers resume on the new one
                log.info("Renewed the certificate, until %s.", f"{renewed.parsed.not_valid_after_utc:%F %T} UTC")
            except (NeuroFedError, OSError) as error:
                log.warning("Cannot renew the certificate yet. %s", error)
            await asyncio.sleep(pause)
