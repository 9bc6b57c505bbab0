"""Several real agents in one process, each with a worker of its own. Arguments: WEIGHTS [STATE INVITATION]..."""

import asyncio
import sys
from pathlib import Path

from neurofed.servers import until_stopped
from neurofed_node.server import serve
from neurofed_node.settings import SiteSettings


async def serve_all(weights, *pairs):
    async with asyncio.TaskGroup() as agents:
        for state, invitation in zip(pairs[::2], pairs[1::2], strict=True):
            site = SiteSettings(data=Path(weights), state=Path(state), labels=(), min_subjects=5)
            agents.create_task(serve(site, invitation, performer="idle_node:IdleSite"))


if __name__ == "__main__":
    until_stopped(serve_all(*sys.argv[1:]))
