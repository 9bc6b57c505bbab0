"""The way to the coordinator's port: its name, the firewall, and any proxy."""

import base64
import http.client
import os
import socket
from contextlib import suppress
from urllib.parse import unquote, urlsplit

from neurofed.diagnosis.findings import Blocked, Finding, shown
from neurofed_common import link
from neurofed_common.address import Address
from neurofed_common.errors import NeuroFedError
from neurofed_common.identity import Credential

_PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy", "all_proxy")
_IF_PROXIED = "If this network reaches the outside only through a proxy, give --proxy http://HOST:PORT."


def _direct(address: Address, seconds: float, findings: list[Finding]) -> socket.socket:
    try:
        numbers = dict.fromkeys(str(entry[4][0]) for entry in socket.getaddrinfo(*address, type=socket.SOCK_STREAM))
    except (socket.gaierror, UnicodeError) as error:
        raise Blocked(
            "dns",
            "dns-unknown",
            f"This machine cannot look up {address.host} ({getattr(error, 'strerror', error)}). Check the name and "
            f"this machine's DNS servers. If the coordinator has moved, give --coordinator HOST:PORT. {_IF_PROXIED}",
        ) from None
    if address.host not in numbers:
        findings.append(Finding.ok("dns", f"{address.host} is {', '.join(numbers)}."))
    try:
        connection = socket.create_connection(address, seconds, all_errors=True)
    except ExceptionGroup as failures:
        errors = failures.exceptions  # one for each of the name's addresses
    else:
        findings.append(Finding.ok("port", f"{address} takes connections."))
        return connection
    if any(isinstance(error, ConnectionRefusedError) for error in errors):
        raise Blocked(
            "port",
            "port-closed",
            f"{address} refuses connections: nothing listens there, or a firewall rejects them. Ask the federation's "
            "owner whether the coordinator is running. If it has moved, give --coordinator HOST:PORT.",
        )
    silent = any(isinstance(error, TimeoutError) for error in errors)
    cause = f"gave no answer in {seconds:g} s" if silent else f"cannot be reached ({errors[0]})"
    raise Blocked(
        "port",
        "port-filtered",
        f"{address} {cause}: a firewall drops the packets, or that machine is off. "
        f"Ask for outbound TCP to {address} to be allowed. {_IF_PROXIED}",
    )


def _ask_for_tunnel(connection: socket.socket, address: Address, login: str | None) -> http.client.HTTPResponse:
    lines = [f"CONNECT {address} HTTP/1.1", f"Host: {address}"]
    if login:
        lines.append(f"Proxy-Authorization: Basic {base64.b64encode(login.encode()).decode()}")
    connection.sendall("\r\n".join([*lines, "", ""]).encode())
    with http.client.HTTPResponse(connection, method="CONNECT") as response:
        response.begin()
        return response


def _tunnel(address: Address, url: str, seconds: float) -> tuple[socket.socket, Address]:
    """No message quotes the URL, which may hold a password."""
    parts = urlsplit(url)
    proxy = Address(parts.hostname or "", parts.port or 0)
    try:
        connection = socket.create_connection(proxy, seconds)
    except (OSError, UnicodeError) as error:
        raise Blocked(
            "proxy",
            "proxy-unreachable",
            f"The proxy {proxy} cannot be reached ({getattr(error, 'strerror', None) or error}). "
            "Check its host and port in --proxy or https_proxy.",
        ) from None
    login = unquote(parts.netloc.rpartition("@")[0])
    try:
        response = _ask_for_tunnel(connection, address, login)
    except (OSError, http.client.HTTPException):
        connection.close()
        raise Blocked(
            "proxy",
            "proxy-silent",
            f"{proxy} takes connections, but gave no answer to HTTP CONNECT. Check that it is an HTTP proxy, "
            f"and ask its administrator whether it can reach {address}.",
        ) from None
    if response.status // 100 == 2:
        return connection, proxy
    connection.close()
    raise _refusal(response, proxy, address, bool(login))


def _refusal(response: http.client.HTTPResponse, proxy: Address, address: Address, has_login: bool) -> Blocked:
    if response.status in (401, 407):
        schemes = [offer.partition(" ")[0] for offer in response.headers.get_all("Proxy-Authenticate", ["Basic"])]
        if "basic" not in map(str.lower, schemes):
            problem = f"wants a login by {shown(' or '.join(schemes))}, and NeuroFed has only Basic"
            cure = f"Ask its administrator to let this machine reach {address} without one"
        else:
            problem = "refused the user name or password" if has_login else "wants a user name and password"
            cure = f"Set NEUROFED_PROXY to http://USER:PASSWORD@{proxy}"
        return Blocked("proxy", "proxy-password", f"The proxy {proxy} {problem}. {cure}.")
    if response.status >= 500:
        return Blocked(
            "proxy",
            "proxy-cannot-reach",
            f"The proxy {proxy} cannot reach {address} (HTTP {response.status}). Ask the federation's owner "
            "whether the coordinator is running there, and the proxy's administrator what its log says.",
        )
    other_way = "" if address.port == 443 else " Many allow only port 443, which the federation's owner can serve on."
    return Blocked(
        "proxy",
        "proxy-refused",
        f"The proxy {proxy} refuses to connect to {address} (HTTP {response.status}). "
        f"Ask its administrator to allow CONNECT to that address.{other_way}",
    )


def _proxy_needed(credential: Credential, seconds: float) -> Blocked | None:
    """Whether a proxy that other programs on this machine use would get through."""
    address = Address.parse(credential.address)
    for name, url in sorted(os.environ.items()):
        if name.lower() in _PROXY_VARIABLES and url and not address.is_loopback:
            with suppress(Blocked, NeuroFedError):
                connection, proxy = _tunnel(address, str(credential.routed(None, url).proxy), seconds)
                connection.close()
                return Blocked(
                    "proxy",
                    "proxy-needed",
                    f"{address} cannot be reached directly, but can through the proxy {proxy}, which {name} names. "
                    f'Give --proxy "${name}".',
                )
    return None


def dial(credential: Credential, seconds: float, findings: list[Finding]) -> socket.socket:
    """A connection to the coordinator's port, by the way that gRPC takes. What went well is added to `findings`."""
    address = Address.parse(credential.address)
    try:
        proxy = link.proxy_for(credential)
    except NeuroFedError:
        cure = "Write it as http://[USER:PASSWORD@]HOST:PORT, with signs such as / and # in a password as %2F and %23."
        raise Blocked("proxy", "proxy-malformed", f"The proxy that https_proxy names cannot be used. {cure}") from None
    if proxy:
        connection, through = _tunnel(address, proxy, seconds)
        findings.append(Finding.ok("proxy", f"The proxy {through} connects to {address}."))
        return connection
    try:
        return _direct(address, seconds, findings)
    except Blocked as blocked:
        raise _proxy_needed(credential, seconds) or blocked from None
