"""gRPC alone: a server, given weights, a number of sites and of rounds; or else a client that echoes."""

import asyncio
import json
import sys
import time
from pathlib import Path

import grpc

CHUNK = 2**20
address, folder, *serving = sys.argv[1:]
certificate, key = (Path(folder, name).read_bytes() for name in ("certificate.pem", "key.pem"))


async def serve(weights, sites, rounds):
    payload, stamps, barrier = Path(weights).read_bytes(), [], asyncio.Barrier(sites)
    chunks = [payload[start : start + CHUNK] for start in range(0, len(payload), CHUNK)]

    async def exchange(_, context):
        for number in range(rounds + 1):
            if await barrier.wait() == 0:
                stamps.append(time.monotonic())
                if number == rounds:
                    print(json.dumps(stamps), flush=True)
            for chunk in [*chunks, b"."] if number < rounds else ():
                await context.write(chunk)
            for _ in chunks if number < rounds else ():
                await context.read()

    handlers = {"Exchange": grpc.stream_stream_rpc_method_handler(exchange)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Bare", handlers)])
    server.add_secure_port(address, grpc.ssl_server_credentials([(key, certificate)], certificate, True))
    await server.start()
    print("listening", flush=True)
    await server.wait_for_termination()


async def echo():
    async with grpc.aio.secure_channel(address, grpc.ssl_channel_credentials(certificate, key, certificate)) as channel:
        call, got = channel.stream_stream("/Bare/Exchange")(), []
        while (chunk := await call.read()) is not grpc.aio.EOF:
            got.append(chunk)
            if chunk == b".":
                for earlier in got[:-1]:
                    await call.write(earlier)
                got.clear()


asyncio.run(serve(serving[0], int(serving[1]), int(serving[2])) if serving else echo())
