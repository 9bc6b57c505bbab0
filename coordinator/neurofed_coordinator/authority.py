"""The federation's certificate authority. It is created once, and never replaced."""

import secrets
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from neurofed_common.errors import NeuroFedError
from neurofed_common.files import write_private
from neurofed_common.identity import (
    CLOCK_SKEW,
    SERVER_NAME,
    Credential,
    Identity,
    certificate_pem,
    key_pem,
    load_key,
    new_key,
)

AUTHORITY_LIFETIME = timedelta(days=20 * 365)
INVITATION_LIFETIME = timedelta(days=7)  # long enough for a hospital's IT queue


def _named(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _draft(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePublicKey, lifetime: timedelta
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return x509.CertificateBuilder(
        issuer_name=issuer,
        subject_name=subject,
        public_key=key,
        serial_number=x509.random_serial_number(),
        not_valid_before=now - CLOCK_SKEW,
        not_valid_after=now + lifetime,
    )


@dataclass(frozen=True)
class Authority:
    key: ec.EllipticCurvePrivateKey
    certificate: x509.Certificate

    @classmethod
    def create(cls, path: Path) -> Self:
        key, name = new_key(), _named(f"NeuroFed {secrets.token_hex(4)}")
        certificate = (
            _draft(name, name, key.public_key(), AUTHORITY_LIFETIME)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .sign(key, hashes.SHA256())
        )
        # One file, so that a crash cannot leave a key without its certificate.
        write_private(path, (key_pem(key) + certificate_pem(certificate)).encode())
        return cls(key, certificate)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            pem = path.read_text()
            return cls(load_key(pem), x509.load_pem_x509_certificate(pem.encode()))
        except (FileNotFoundError, ValueError):
            raise NeuroFedError(
                f"The federation's CA, {path}, is missing or damaged. Restore it from a backup: "
                "a new one would lock out every site."
            ) from None

    def _leaf(
        self, subject: x509.Name, key: ec.EllipticCurvePublicKey, usage: x509.ObjectIdentifier, lifetime: timedelta
    ) -> x509.CertificateBuilder:
        # Always one stated usage: a certificate with none would pass as the server on its name alone.
        return (
            _draft(subject, self.certificate.subject, key, lifetime)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.ExtendedKeyUsage([usage]), critical=False)
        )

    def certify(self, identity: Identity, key: ec.EllipticCurvePublicKey, lifetime: timedelta) -> x509.Certificate:
        draft = self._leaf(identity.subject(), key, ExtendedKeyUsageOID.CLIENT_AUTH, lifetime)
        return draft.sign(self.key, hashes.SHA256())

    def credential(self, identity: Identity, address: str, lifetime: timedelta) -> Credential:
        """A credential with a new key, for the owner or an invitee."""
        key = new_key()
        certificate = certificate_pem(self.certify(identity, key.public_key(), lifetime))
        return Credential(
            address=address, authority=certificate_pem(self.certificate), certificate=certificate, key=key_pem(key)
        )

    def server_pair(self, lifetime: timedelta) -> tuple[str, x509.Certificate]:
        """A new key, as PEM, and its certificate, for the coordinator itself."""
        key = new_key()
        certificate = (
            self._leaf(_named(SERVER_NAME), key.public_key(), ExtendedKeyUsageOID.SERVER_AUTH, lifetime)
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(SERVER_NAME)]), critical=False)
            .sign(self.key, hashes.SHA256())
        )
        return key_pem(key), certificate
