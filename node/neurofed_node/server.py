"""Starts a node: its state folder, its enrolment, and its agent."""

import asyncio
import json
from contextlib import nullcontext, suppress
from pathlib import Path

from neurofed_common.address import Address
from neurofed_common.enrolment import join
from neurofed_common.errors import NeuroFedError
from neurofed_common.files import state_folder, write_private
from neurofed_common.identity import Role
from neurofed_common.invitation import is_missing_file
from neurofed_common.monitoring import monitoring
from neurofed_node.agent import Agent
from neurofed_node.metrics import NodeMetrics
from neurofed_node.settings import CREDENTIAL_FILE, SETTINGS_FILE, SiteSettings

STATE_FORMAT = 2
SITE_PERFORMER = "neurofed_node.worker.site:Site"
_ENROLMENT_SECONDS = 5  # for a coordinator that was started at the same moment


def _require_policy_kept(settings: SiteSettings) -> None:
    last = settings.state / SETTINGS_FILE
    if not settings.policy and last.exists() and (policy := json.loads(last.read_bytes()).get("policy")):
        raise NeuroFedError(
            f"This node last ran with the policy {policy}. Give --policy again. "
            "To lift every limit, give a file that has only `format: 1`."
        )


async def serve(
    settings: SiteSettings,
    invitation: str | Path | None,
    metrics: Address | None = None,
    performer: str = SITE_PERFORMER,
    address: str | None = None,
    proxy: str | None = None,
) -> None:
    """Serve until cancelled."""
    with state_folder(settings.state, "node", STATE_FORMAT):
        _require_policy_kept(settings)
        path = settings.state / CREDENTIAL_FILE
        if path.exists() and invitation is not None and is_missing_file(invitation):
            invitation = None  # a used invitation may be deleted while the command line still names it
        credential = await asyncio.to_thread(join, path, invitation, Role.SITE, _ENROLMENT_SECONDS, address, proxy)
        with suppress(OSError):  # for the steward's commands. A full disk must not keep the node from saying so
            write_private(settings.state / SETTINGS_FILE, settings.model_dump_json().encode())
        agent = Agent(settings, credential, performer)
        async with monitoring(metrics, NodeMetrics(agent), lambda: agent.connected) if metrics else nullcontext():
            await agent.serve()
