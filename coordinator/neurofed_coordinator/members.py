"""Who belongs to the federation: invitations, enrolment and revocation."""

import logging
import sqlite3
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec

from neurofed_common.errors import NeuroFedError
from neurofed_common.identity import Identity, Role, certificate_pem
from neurofed_common.invitation import write_invitation
from neurofed_common.text import check_member_name, suggest
from neurofed_coordinator.authority import INVITATION_LIFETIME, Authority

log = logging.getLogger(__name__)

OWNER = Identity("owner", Role.OWNER)


class DeniedError(NeuroFedError):
    """The caller may not do this."""


@dataclass(frozen=True)
class Member:
    name: str
    role: Role
    invitation_serial: int
    certificate: x509.Certificate | None  # None until the invitation is used


def _requested_key(certificate_request: bytes) -> ec.EllipticCurvePublicKey:
    try:
        request = x509.load_pem_x509_csr(certificate_request)
        key = request.public_key()
        if request.is_signature_valid and isinstance(key, ec.EllipticCurvePublicKey) and key.curve.name == "secp256r1":
            return key
    except (ValueError, UnsupportedAlgorithm):
        pass
    raise NeuroFedError("The certificate request is not a signed request for a P-256 key.")


class Members:
    def __init__(self, database: sqlite3.Connection, authority: Authority) -> None:
        self._database = database
        self._authority = authority
        # Every call is checked against this, so it is kept in memory.
        self._members = {
            name: Member(name, Role(role), int(serial), x509.load_pem_x509_certificate(pem.encode()) if pem else None)
            for name, role, serial, pem in database.execute("SELECT * FROM members")
        }

    def _save(self, member: Member) -> None:
        pem = member.certificate and certificate_pem(member.certificate)
        row = (member.name, member.role.value, str(member.invitation_serial), pem)
        with self._database:
            self._database.execute("INSERT OR REPLACE INTO members VALUES (?, ?, ?, ?)", row)
        self._members[member.name] = member

    def enrolled(self) -> list[x509.Certificate]:
        return [member.certificate for member in self._members.values() if member.certificate]

    def sites(self) -> list[Member]:
        return [member for _, member in sorted(self._members.items()) if member.role is Role.SITE]

    def invite(self, name: str, role: Role, address: str) -> str:
        check_member_name(name)
        if name.casefold() == OWNER.name:
            raise NeuroFedError(f'The name "{name}" is reserved. Choose another.')
        for member in self._members.values():
            if member.name.casefold() == name.casefold() and (member.certificate or member.name != name):
                raise NeuroFedError(
                    f'"{member.name}" is a member already. Choose another name, or run `neurofed revoke` on it first.'
                )
        invitee = self._authority.credential(Identity(name, Role.INVITEE), address, INVITATION_LIFETIME)
        self._save(Member(name, role, invitee.parsed.serial_number, None))
        log.info('Invited "%s" as a %s.', name, role)
        return write_invitation(invitee, role)

    def enrol(self, name: str, certificate_request: bytes) -> x509.Certificate:
        member, key = self._members[name], _requested_key(certificate_request)
        if member.certificate is not None:
            if member.certificate.public_key() == key:
                return member.certificate
            raise DeniedError(
                f'The invitation for "{name}" has been used. Use the state folder or login that it was used with, '
                "or ask the federation's owner for a new invitation."
            )
        certificate = self._authority.certify(Identity(name, member.role), key)
        self._save(replace(member, certificate=certificate))
        log.info('"%s" enrolled as a %s.', name, member.role)
        return certificate

    def revoke(self, name: str) -> None:
        if name not in self._members:
            hint = suggest(name, self._members) if self._members else "Nobody has been invited."
            raise NeuroFedError(f'There is no member "{name}". {hint}')
        with self._database:
            self._database.execute("DELETE FROM members WHERE name = ?", (name,))
        del self._members[name]
        log.info('Revoked "%s".', name)

    def identify(self, certificate: x509.Certificate) -> Identity:
        """Who holds a certificate that TLS has verified. TLS checks only once, and knows nothing of revocation."""
        identity = Identity.of(certificate)
        member = self._members.get(identity.name)
        cure = "Ask the federation's owner for a new invitation."
        if certificate.not_valid_after_utc < datetime.now(UTC):
            raise DeniedError(f'The certificate of "{identity.name}" has expired. {cure}')
        if identity.role is Role.INVITEE:
            if member is None or member.invitation_serial != certificate.serial_number:
                raise DeniedError(f'This invitation for "{identity.name}" was revoked or replaced. {cure}')
        elif identity.role is not Role.OWNER and (member is None or member.certificate != certificate):
            raise DeniedError(f'The membership of "{identity.name}" was revoked. {cure}')
        return identity
