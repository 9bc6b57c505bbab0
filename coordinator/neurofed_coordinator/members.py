"""Who belongs to the federation: invitations, enrolment and revocation."""

import logging
import sqlite3
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric import ec

from neurofed_common.audit import AuditLog
from neurofed_common.errors import NeuroFedError
from neurofed_common.identity import Identity, Role, certificate_pem, fingerprint, lifetime
from neurofed_common.invitation import write_invitation
from neurofed_common.link import way_back
from neurofed_common.text import check_member_name, suggest
from neurofed_coordinator.authority import INVITATION_LIFETIME, Authority

log = logging.getLogger(__name__)

OWNER = Identity("owner", Role.OWNER)


class DeniedError(NeuroFedError):
    """The caller may not do this."""


class ExpiredError(DeniedError):
    """The caller may have a newer certificate by now."""


@dataclass(frozen=True)
class Member:
    name: str
    role: Role
    invitation_serial: int
    certificate: x509.Certificate | None  # None until the invitation is used
    rekeying: bool = False  # the invitation is unused, and may replace the key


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
    def __init__(
        self, database: sqlite3.Connection, authority: Authority, lifetime: timedelta, audit: AuditLog
    ) -> None:
        self._database = database
        self._authority, self._lifetime = authority, lifetime
        self._audit = audit
        # Every call is checked against this, so it is kept in memory.
        self._members = {
            name: Member(name, Role(role), int(serial), pem and x509.load_pem_x509_certificate(pem.encode()), rekeying)
            for name, role, serial, pem, rekeying in database.execute("SELECT * FROM members")
        }

    def __contains__(self, name: object) -> bool:
        return name in self._members

    def _find(self, name: str) -> Member:
        if name not in self._members:
            hint = suggest(name, self._members) if self._members else "Nobody has been invited."
            raise NeuroFedError(f'There is no member "{name}". {hint}')
        return self._members[name]

    def _save(self, member: Member) -> None:
        pem = member.certificate and certificate_pem(member.certificate)
        row = (member.name, member.role.value, str(member.invitation_serial), pem, member.rekeying)
        with self._database:
            self._database.execute("INSERT OR REPLACE INTO members VALUES (?, ?, ?, ?, ?)", row)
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
                    f'"{member.name}" is a member already. Choose another name, or add --renew to give it a new key.'
                )
        return self._invite(Member(name, role, 0, None), address)

    def rekey(self, name: str, address: str) -> str:
        """An invitation for a member. Its old key works until the invitation is used."""
        return self._invite(replace(self._find(name), rekeying=True), address)

    def _invite(self, member: Member, address: str) -> str:
        invitee = self._authority.credential(Identity(member.name, Role.INVITEE), address, INVITATION_LIFETIME)
        self._audit.add("invited", by=OWNER.name, name=member.name, role=member.role, renewal=member.rekeying)
        self._save(replace(member, invitation_serial=invitee.parsed.serial_number))
        log.info('Invited "%s" as a %s.', member.name, member.role)
        return write_invitation(invitee, member.role)

    def has_used_invitation(self, name: str) -> bool:
        return bool(self._members[name].certificate and not self._members[name].rekeying)

    def enrol(self, name: str, certificate_request: bytes) -> x509.Certificate:
        member, key = self._members[name], _requested_key(certificate_request)
        used = member.certificate if self.has_used_invitation(name) else None
        if used and used.public_key() != key:
            raise DeniedError(
                f'The invitation for "{name}" has been used. Use the state folder or login that it was used with, '
                "or ask the federation's owner for a new invitation."
            )
        if used and used.not_valid_after_utc > datetime.now(UTC):
            return used
        log.info('"%s" enrolled as a %s.', name, member.role)
        return self._certify("enrolled", replace(member, rekeying=False), key)

    def renew(self, name: str) -> x509.Certificate:
        member = self._members[name]
        assert member.certificate
        key = member.certificate.public_key()
        assert isinstance(key, ec.EllipticCurvePublicKey)
        if member.certificate.not_valid_after_utc - datetime.now(UTC) > 0.9 * lifetime(member.certificate):
            return member.certificate  # a lost reply, or a client that would fill the log
        return self._certify("renewed", member, key)

    def _certify(self, event: str, member: Member, key: ec.EllipticCurvePublicKey) -> x509.Certificate:
        certificate = self._authority.certify(Identity(member.name, member.role), key, self._lifetime)
        self._audit.add(event, by=member.name, role=member.role, key=fingerprint(certificate))
        self._save(replace(member, certificate=certificate))
        return certificate

    def revoke(self, name: str) -> None:
        self._find(name)
        self._audit.add("revoked", by=OWNER.name, name=name)
        with self._database:
            self._database.execute("DELETE FROM members WHERE name = ?", (name,))
        del self._members[name]
        log.info('Revoked "%s".', name)

    def identify(self, certificate: x509.Certificate) -> Identity:
        """Who holds a certificate that TLS has verified. TLS checks only once, and knows nothing of revocation.

        A member is known by its key, so that a renewal holds even if its reply was lost, or a backup is restored.
        """
        identity = Identity.of(certificate)
        member = self._members.get(identity.name)
        cure = "Ask the federation's owner for a new invitation."
        if identity.role is Role.INVITEE:
            if member is None or member.invitation_serial != certificate.serial_number:
                raise DeniedError(f'This invitation for "{identity.name}" was revoked or replaced. {cure}')
        elif identity.role is not Role.OWNER and not (
            member and member.certificate and member.certificate.public_key() == certificate.public_key()
        ):
            raise DeniedError(f'The membership of "{identity.name}" was revoked, or given a new key. {cure}')
        if certificate.not_valid_after_utc <= datetime.now(UTC):
            raise ExpiredError(f'The certificate of "{identity.name}" has expired. To come back, {way_back(identity)}')
        return identity
