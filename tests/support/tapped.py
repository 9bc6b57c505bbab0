"""The command line, with a coordinator that writes every message that it gets into its state folder's parent."""

import sys
from pathlib import Path

from neurofed.cli import main
from neurofed_coordinator.services.gate import Gate

folder, intercept = Path(sys.argv[sys.argv.index("--state") + 1]).parent, Gate.intercept_service


async def tapping(self, continuation, details):
    handler = await intercept(self, continuation, details)

    def tap(content):
        with (folder / f"received-{details.method.rpartition('/')[2]}").open("ab") as file:
            file.write(repr(details.invocation_metadata).encode() + content)
        return handler.request_deserializer(content)

    return handler._replace(request_deserializer=tap)


Gate.intercept_service = tapping
main()
