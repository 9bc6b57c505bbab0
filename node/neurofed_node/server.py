"""Starts a node: its state folder, its enrolment, and its agent."""

import asyncio
from contextlib import nullcontext
from pathlib import Path

from neurofed_common.address import Address
from neurofed_common.enrolment import join
from neurofed_common.files import state_folder
from neurofed_common.identity import Role
from neurofed_common.invitation import is_missing_file
from neurofed_common.monitoring import monitoring
from neurofed_node.agent import Agent
from neurofed_node.metrics import NodeMetrics
from neurofed_node.settings import SiteSettings

STATE_FORMAT = 1
SITE_PERFORMER = "neurofed_node.worker.site:Site"
_ENROLMENT_SECONDS = 5  # for a coordinator that was started at the same moment


async def serve(
    settings: SiteSettings,
    invitation: str | Path | None,
    metrics: Address | None = None,
    performer: str = SITE_PERFORMER,
) -> None:
    """Serve until cancelled."""
    with state_folder(settings.state, "node", STATE_FORMAT):
        path = settings.state / "credential.json"
        if path.exists() and invitation is not None and is_missing_file(invitation):
            invitation = None  # a used invitation may be deleted while the command line still names it
        credential = await asyncio.to_thread(join, path, invitation, Role.SITE, _ENROLMENT_SECONDS)
        agent = Agent(settings, credential, performer)
        async with (
            monitoring(metrics, NodeMetrics(agent, credential), lambda: agent.connected) if metrics else nullcontext()
        ):
            await agent.serve()
