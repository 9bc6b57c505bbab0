"""Who answers on the coordinator's port. gRPC would only say that the handshake failed."""

import socket
import ssl
from contextlib import suppress
from datetime import UTC, datetime

from cryptography import x509
from cryptography.exceptions import InvalidSignature

from neurofed.diagnosis.findings import Blocked, Finding, shown
from neurofed_common.identity import SERVER_NAME, Credential

SET_CLOCK = "Set it, as with `timedatectl set-ntp true`."


def _certificate_shown(connection: socket.socket, credential: Credential) -> x509.Certificate:
    # Unverified, so as to see what a stranger shows. Nothing is sent after the handshake.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    try:
        with context.wrap_socket(connection, server_hostname=SERVER_NAME) as tls:
            return x509.load_der_x509_certificate(tls.getpeercert(binary_form=True) or b"")
    except (ssl.SSLEOFError, ssl.SSLZeroReturnError, ConnectionError, TimeoutError) as error:
        what = "gives no answer to" if isinstance(error, TimeoutError) else "hangs up in"
        raise Blocked(
            "tls",
            "tls-cut",
            f"{credential.address} takes connections, but {what} the TLS handshake. Either a load balancer has no "
            f"coordinator behind it, or a firewall filters TLS by name, and must allow {SERVER_NAME}.",
        ) from None
    except (OSError, ValueError) as error:
        raise Blocked(
            "tls",
            "tls-other-service",
            f"What answers at {credential.address} is no coordinator: TLS failed with "
            f"{getattr(error, 'reason', None) or error}. Check the port, and that whatever stands in front of it "
            "passes TCP through.",
        ) from None


def _is_issued_by(certificate: x509.Certificate, authority: x509.Certificate) -> bool:
    with suppress(ValueError, TypeError, InvalidSignature):
        certificate.verify_directly_issued_by(authority)
        return True
    return False


def check_handshake(connection: socket.socket, credential: Credential, findings: list[Finding]) -> None:
    seen = _certificate_shown(connection, credential)
    if not _is_issued_by(seen, x509.load_pem_x509_certificate(credential.authority.encode())):
        issuer = shown(seen.issuer.rfc4514_string())
        if issuer.startswith("CN=NeuroFed "):
            raise Blocked(
                "tls",
                "tls-other-federation",
                f'The coordinator at {credential.address} is of another federation, "{issuer}". Check the address. '
                "If its state folder was lost, its owner must restore a backup, or invite everyone again.",
            )
        raise Blocked(
            "tls",
            "tls-intercepted",
            f'The certificate at {credential.address} was issued by "{issuer}", and not by the federation. A proxy, '
            "firewall or load balancer is ending TLS. Ask for that address to be exempt from TLS inspection: "
            "trusting the issuer would not help, since the coordinator must see this machine's own certificate.",
        )
    findings.append(Finding.ok("tls", "The federation's own coordinator answers, and nothing inspects TLS."))
    now, start, end = datetime.now(UTC), seen.not_valid_before_utc, seen.not_valid_after_utc
    if not start <= now <= end:
        raise Blocked(
            "clock",
            "clock-wrong",
            f"This machine's clock says {now:%Y-%m-%d %H:%M} UTC, which is too {'early' if now < start else 'late'} "
            f"for the coordinator's certificate ({start:%Y-%m-%d %H:%M} to {end:%Y-%m-%d %H:%M}). {SET_CLOCK} "
            "If it is right, tell the federation's owner that the coordinator's is not.",
        )
