"""The connection to the coordinator: mutual TLS, always, and the settings that both ends must agree on."""

import os
import shlex
from datetime import UTC, datetime
from typing import Any
from urllib.request import getproxies, proxy_bypass

import grpc

from neurofed_common.address import Address
from neurofed_common.errors import NeuroFedError
from neurofed_common.identity import SERVER_NAME, Credential, Identity, Role

PROTOCOL_KEY, PROTOCOL_VERSION = "neurofed-protocol", "3"
METADATA = ((PROTOCOL_KEY, PROTOCOL_VERSION),)
CALL_SECONDS = 20  # for calls that move no payload

_KEEPALIVE_MS = 20_000  # under the shortest idle limit of common NATs and load balancers
_WINDOW_BYTES = 2 * 2**20  # enough for 400 Mbit/s at a round trip of 40 ms
_SHARED_OPTIONS: list[tuple[str, Any]] = [
    ("grpc.keepalive_time_ms", _KEEPALIVE_MS),
    ("grpc.keepalive_timeout_ms", 60_000),  # a ping can queue behind chunks on a slow link
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    # A fixed window. gRPC's own grows until each site has tens of megabytes waiting in the coordinator's memory.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", _WINDOW_BYTES),
]
SERVER_OPTIONS = [
    *_SHARED_OPTIONS,
    # Otherwise the server drops clients for "too many pings".
    ("grpc.http2.min_ping_interval_without_data_ms", _KEEPALIVE_MS // 2),
    ("grpc.max_concurrent_streams", 16),  # on one connection. A node needs two
    # Otherwise a second coordinator binds the same port in silence.
    ("grpc.so_reuseport", 0),
]


class UnreachableError(NeuroFedError):
    """The coordinator did not answer. Trying again may help."""


def way_back(expired: Identity) -> str:
    if expired.role is Role.INVITEE:
        return "ask the federation's owner for a new invitation."
    use = "start the node with it as --invite, and the same --state" if expired.role is Role.SITE else "log in with it"
    return f"ask the federation's owner for `neurofed invite --renew {shlex.quote(expired.name)}`, and {use}."


def require_unexpired(credential: Credential) -> None:
    """The handshake would only say "Socket closed"."""
    if (end := credential.parsed.not_valid_after_utc) < datetime.now(UTC):
        raise NeuroFedError(
            f'The invitation or certificate of "{credential.identity.name}" expired on {end:%Y-%m-%d}. '
            f"Check this machine's clock, or {way_back(credential.identity)}"
        )


def proxy_for(credential: Credential) -> str | None:
    """The credential's own, or else that of `https_proxy`, unless the coordinator is in `no_proxy` or on loopback."""
    address, variables = Address.parse(credential.address), getproxies()
    if credential.proxy or address.is_loopback or proxy_bypass(credential.address):
        return credential.proxy
    return credential.routed(None, variables.get("grpc") or variables.get("https") or variables.get("http")).proxy


def _channel_arguments(credential: Credential) -> tuple[str, grpc.ChannelCredentials, list[tuple[str, Any]]]:
    tls = grpc.ssl_channel_credentials(
        credential.authority.encode(), credential.key.encode(), credential.certificate.encode()
    )
    proxy = proxy_for(credential)
    if credential.proxy:
        os.environ["no_grpc_proxy"] = ""  # noqa: SIM112  Or gRPC would let `no_proxy` overrule it.
    options = [
        *_SHARED_OPTIONS,
        ("grpc.ssl_target_name_override", SERVER_NAME),
        ("grpc.enable_http_proxy", int(bool(proxy))),
        *([("grpc.http_proxy", proxy)] if proxy else []),
        # gRPC's own backoff, which has jitter, would grow to two minutes.
        ("grpc.initial_reconnect_backoff_ms", 200),
        ("grpc.max_reconnect_backoff_ms", 10_000),
        # A new channel must not inherit the backoff of an old one.
        ("grpc.use_local_subchannel_pool", 1),
    ]
    return f"dns:///{credential.address}", tls, options


def channel(credential: Credential, *, even_if_expired: bool = False) -> grpc.Channel:
    if not even_if_expired:
        require_unexpired(credential)
    return grpc.secure_channel(*_channel_arguments(credential))


def async_channel(credential: Credential) -> grpc.aio.Channel:
    require_unexpired(credential)
    return grpc.aio.secure_channel(*_channel_arguments(credential))


def translate(error: grpc.RpcError, address: str) -> NeuroFedError:
    """A failed call in the user's terms. The coordinator words its own refusals."""
    details = error.details() or ""
    if error.code() not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED):
        return NeuroFedError(details)
    if "proxy" in details.lower():
        cause = "the proxy did not let the connection through. `neurofed doctor` says why"
    elif "refused" in details:
        cause = "nothing is listening there. Check that the coordinator is running, and on that port"
    elif "resol" in details or "lookup" in details:
        cause = "that host name is unknown here. Check the coordinator's --public-address"
    elif "handshake" in details.lower() and "certificate" in details.lower():
        cause = "what answered is not this federation's coordinator. Check that no proxy inspects TLS on that port"
    else:
        cause = "it did not answer. Check that it is running, and that the firewall lets this machine reach that port"
    return UnreachableError(f"Cannot reach the coordinator at {address}: {cause}.")
