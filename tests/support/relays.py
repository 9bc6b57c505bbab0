"""What stands between a site and its coordinator: load balancers, NATs and proxies, on loopback."""

import base64
import select
import socket
import threading
from contextlib import suppress

from neurofed_common.address import Address


class Listener:
    """Hands each connection to `serve`, in a thread of its own."""

    def __init__(self, serve=None):
        self._serve = serve or self.serve
        self._socket = socket.create_server(("127.0.0.1", 0))
        self._open = set()
        self.address = f"127.0.0.1:{self._socket.getsockname()[1]}"
        self.connections = 0

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        for one in (self._socket, *self._open):
            with suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._socket.accept()
                self.connections += 1
                self._open.add(client)
                threading.Thread(target=self._attend, args=(client,), daemon=True).start()

    def _attend(self, client):
        with suppress(OSError), client:
            self._serve(client)
        self._open.discard(client)


class Relay(Listener):
    """Passes TCP through to `target`, as a load balancer does.

    It cuts one connection when `cut_after` bytes have gone up in all. Like a NAT, it forgets a flow that has been
    idle for `idle_seconds`: both ends stay open, and hear nothing ever again.
    """

    def __init__(self, target, idle_seconds=None):
        super().__init__()
        self.target = target
        self.idle_seconds = idle_seconds
        self.cut_after = None
        self.bytes_up = self.cuts = self.forgotten = 0

    def serve(self, client):
        with socket.create_connection(Address.parse(self.target)) as server:
            self.carry(client, server)

    def carry(self, client, server):
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while ready := select.select([client, server], [], [], self.idle_seconds)[0]:
            for source in ready:
                if not (data := source.recv(2**16)):
                    return
                if source is client:
                    self.bytes_up += len(data)
                    if self.cut_after is not None and self.bytes_up >= self.cut_after:
                        self.cut_after, self.cuts = None, self.cuts + 1
                        return
                (server if source is client else client).sendall(data)
        self.forgotten += 1
        while client.recv(2**16):
            pass


class Proxy(Relay):
    """An HTTP CONNECT proxy. It knows the addresses in `routes` alone, and refuses every other."""

    def __init__(self, routes, login=None):
        super().__init__(None)
        self.routes, self.login = routes, login
        self.url = f"http://{self.address}"

    def serve(self, client):
        head = b""
        while not head.endswith(b"\r\n\r\n"):
            if not (byte := client.recv(1)):
                return
            head += byte
        _, wanted, _ = head.decode().split(" ", 2)
        if self.login and b"Basic " + base64.b64encode(self.login.encode()) + b"\r\n" not in head:
            client.sendall(b"HTTP/1.1 407 Proxy Authentication Required\r\nProxy-Authenticate: Basic\r\n\r\n")
        elif wanted not in self.routes:
            client.sendall(b"HTTP/1.1 403 Forbidden\r\n\r\n")
        else:
            try:
                server = socket.create_connection(Address.parse(self.routes[wanted]))
            except ConnectionRefusedError:
                client.sendall(b"HTTP/1.1 503 Service Unavailable\r\n\r\n")
                return
            with server:
                client.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
                self.carry(client, server)
