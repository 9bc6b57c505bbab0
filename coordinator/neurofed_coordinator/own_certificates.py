"""The server's certificate and the owner's, which are replaced while the coordinator runs."""

import asyncio
import logging
from datetime import timedelta
from pathlib import Path

import grpc

from neurofed_common.identity import certificate_pem, seconds_to_renewal
from neurofed_coordinator.authority import Authority
from neurofed_coordinator.members import OWNER

log = logging.getLogger(__name__)

_LOOK_SECONDS = 3600  # a sleep does not count the time that a machine is suspended


class OwnCertificates:
    def __init__(self, authority: Authority, lifetime: timedelta) -> None:
        self.authority = authority.certificate
        self._authority, self._lifetime = authority, lifetime
        self._fresh: grpc.ServerCertificateConfiguration | None = self._renew_server()

    def _renew_server(self) -> grpc.ServerCertificateConfiguration:
        key, self.server = self._authority.server_pair(self._lifetime)
        pair = key.encode(), certificate_pem(self.server).encode()
        return grpc.ssl_server_certificate_configuration([pair], certificate_pem(self.authority).encode())

    def tls(self) -> grpc.ServerCredentials:
        def fetch() -> grpc.ServerCertificateConfiguration | None:  # at each handshake
            fresh, self._fresh = self._fresh, None
            return fresh

        first = fetch()
        assert first
        return grpc.dynamic_ssl_server_credentials(first, fetch, require_client_authentication=True)  # type: ignore[arg-type]

    async def keep_fresh(self, owner_file: Path, address: str) -> None:
        """Writes the owner's credential at once, and again at each renewal."""
        while True:
            try:
                self._authority.credential(OWNER, address, self._lifetime).save(owner_file)
            except OSError as error:
                log.error("Cannot renew the owner's credential: %s", error)
            while (seconds := seconds_to_renewal(self.server)) > 0:
                await asyncio.sleep(min(seconds, _LOOK_SECONDS))
            self._fresh = self._renew_server()
