"""Who a party is: roles, keys, and the credential that proves them."""

from datetime import UTC, datetime, timedelta
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import urlsplit

from blake3 import blake3
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID
from pydantic import BaseModel, Field, ValidationError

from neurofed_common.address import Address
from neurofed_common.errors import NeuroFedError, require_format
from neurofed_common.files import write_private

# Clients check this name under the federation's own CA, so the coordinator's address can change.
SERVER_NAME = "coordinator.neurofed.internal"
OWNER_FILE = "owner.json"  # the owner's credential, in the coordinator's state folder
FORMAT = 1
CLOCK_SKEW = timedelta(hours=1)  # a certificate is dated this much before it is made


class Role(StrEnum):
    OWNER = "owner"
    RESEARCHER = "researcher"
    SITE = "site"
    INVITEE = "invitee"


class Identity(NamedTuple):
    name: str
    role: Role

    def subject(self) -> x509.Name:
        return x509.Name(
            [
                x509.NameAttribute(NameOID.ORGANIZATIONAL_UNIT_NAME, self.role.value),
                x509.NameAttribute(NameOID.COMMON_NAME, self.name),
            ]
        )

    @classmethod
    def of(cls, certificate: x509.Certificate) -> Self:
        role, name = (str(attribute.value) for attribute in certificate.subject)
        return cls(name, Role(role))


def new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())  # gRPC rejects Ed25519 client certificates


def key_pem(key: ec.EllipticCurvePrivateKey) -> str:
    encoding, layout = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    return key.private_bytes(encoding, layout, serialization.NoEncryption()).decode()


def load_key(pem: str) -> ec.EllipticCurvePrivateKey:
    key = serialization.load_pem_private_key(pem.encode(), password=None)
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ValueError("not an elliptic-curve key")
    return key


def certificate_pem(certificate: x509.Certificate) -> str:
    return certificate.public_bytes(serialization.Encoding.PEM).decode()


def certificate_request(key: ec.EllipticCurvePrivateKey) -> bytes:
    request = x509.CertificateSigningRequestBuilder().subject_name(x509.Name([])).sign(key, hashes.SHA256())
    return request.public_bytes(serialization.Encoding.PEM)


def fingerprint(certificate: x509.Certificate) -> str:
    """Of its key, so it outlasts renewals."""
    encoding, layout = serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
    return blake3(certificate.public_key().public_bytes(encoding, layout)).hexdigest(16)


def lifetime(certificate: x509.Certificate) -> timedelta:
    return certificate.not_valid_after_utc - certificate.not_valid_before_utc - CLOCK_SKEW


def seconds_to_renewal(certificate: x509.Certificate) -> float:
    """After a third of its life, so that a site can be switched off for the other two."""
    return (certificate.not_valid_after_utc - lifetime(certificate) * 2 / 3 - datetime.now(UTC)).total_seconds()


class Credential(BaseModel, frozen=True):
    """All that a party needs to reach its coordinator. Certificates and the key are PEM."""

    format: int = FORMAT
    address: str
    authority: str
    certificate: str
    key: str = Field(repr=False)
    invitation: str | None = None  # the serial number of the one that this credential was traded for
    invited_at: datetime | None = None  # when that was made
    proxy: str | None = Field(default=None, repr=False, exclude=True)  # never stored: it may hold a password

    @property
    def parsed(self) -> x509.Certificate:
        return x509.load_pem_x509_certificate(self.certificate.encode())

    @property
    def identity(self) -> Identity:
        return Identity.of(self.parsed)

    def routed(self, address: str | None, proxy: str | None = None) -> Self:
        """With another address for the coordinator, or through an HTTP CONNECT proxy."""
        if proxy:
            proxy = proxy if "://" in proxy else f"http://{proxy}"
            try:
                usable = (parts := urlsplit(proxy)).scheme == "http" and parts.hostname and parts.port != 0
            except ValueError:
                usable = False
            if not usable:
                raise NeuroFedError("Write the proxy as http://HOST:PORT, or as http://USER:PASSWORD@HOST:PORT.")
        return self.model_copy(update={"address": str(Address.parse(address or self.address)), "proxy": proxy or None})

    def save(self, path: Path) -> None:
        write_private(path, self.model_dump_json(indent=2).encode())

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            credential = cls.model_validate_json(path.read_bytes())
        except ValidationError:
            raise NeuroFedError(
                f"{path} is not a credential, or is damaged. Check the path, or restore the file."
            ) from None
        require_format(path, credential.format, FORMAT)
        return credential
