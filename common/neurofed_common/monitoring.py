"""The plain HTTP port for Prometheus and for probes: /metrics, /healthz and /readyz."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager, closing, suppress
from http import HTTPStatus

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from neurofed_common.address import Address
from neurofed_common.errors import NeuroFedError

log = logging.getLogger(__name__)

_REQUEST_SECONDS = 10


def family(name: str, meaning: str, samples: Iterable[tuple[Mapping[str, str], float | None]]) -> Metric:
    """A counter if its name ends in _total, and else a gauge. Samples of None are left out."""
    metric = Metric(name.removesuffix("_total"), meaning, "counter" if name.endswith("_total") else "gauge")
    for labels, value in samples:
        if value is not None:
            metric.add_sample(name, dict(labels), value)
    return metric


@asynccontextmanager
async def monitoring(
    address: Address, collector: Collector, is_ready: Callable[[], bool] = lambda: True
) -> AsyncIterator[None]:
    """Served from the event loop, so collectors need no locks, and a stuck loop fails its health check."""
    registry = CollectorRegistry()
    registry.register(collector)
    ProcessCollector(registry=registry)

    def page(path: bytes) -> tuple[HTTPStatus, bytes]:
        match path:
            case b"/metrics":
                return HTTPStatus.OK, generate_latest(registry)
            case b"/readyz" if not is_ready():
                return HTTPStatus.SERVICE_UNAVAILABLE, b"not ready\n"
            case b"/healthz" | b"/readyz":
                return HTTPStatus.OK, b"ok\n"
        return HTTPStatus.NOT_FOUND, b"Try /metrics, /healthz or /readyz.\n"

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, EOFError, asyncio.LimitOverrunError):
            async with asyncio.timeout(_REQUEST_SECONDS):
                target = (await reader.readuntil(b"\r\n\r\n")).partition(b" ")[2].partition(b" ")[0]
                status, body = page(target.partition(b"?")[0])
                head = f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: {CONTENT_TYPE_PLAIN_0_0_4}\r\n"
                writer.write(f"{head}Content-Length: {len(body)}\r\nConnection: close\r\n\r\n".encode() + body)
                await writer.drain()

    try:
        server = await asyncio.start_server(answer, *address)
    except OSError as error:
        raise NeuroFedError(
            f"Cannot serve metrics on {address}: {error.strerror}. Give --metrics another address, or `off`."
        ) from None
    log.info("Metrics are at http://%s/metrics", Address(address.host, server.sockets[0].getsockname()[1]))
    with closing(server):
        yield
