"""What is known of the sites while the coordinator runs: who is attending, and what they have sent."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from neurofed_common.v1 import control_pb2
from neurofed_common.v1.node_pb2 import Heartbeat
from neurofed_coordinator.members import Members

log = logging.getLogger(__name__)

LOST_SECONDS = 15  # longer than a node waits between two tries to connect
_SILENT_SECONDS = 30  # for an open stream, whose heartbeats may queue behind chunks


@dataclass(eq=False)
class Attendance:
    """One open Attend stream."""

    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    news: asyncio.Event = field(default_factory=asyncio.Event)
    heard_at: float = field(default_factory=time.monotonic)


@dataclass
class Tally:
    """Counts since the coordinator started."""

    bytes_up: int = 0
    bytes_down: int = 0
    refused_updates: int = 0
    connections: int = 0


class Sites:
    def __init__(self, members: Members) -> None:
        self._members = members
        self.attending: dict[str, Attendance] = {}
        self.tallies: defaultdict[str, Tally] = defaultdict(Tally)
        started = time.monotonic()
        self._seen_at: defaultdict[str, float] = defaultdict(lambda: started)

    @contextmanager
    def attend(self, name: str) -> Iterator[Attendance]:
        """A new stream takes over from an old one, which may be a connection that died in silence."""
        if earlier := self.attending.get(name):
            earlier.news.set()
        attendance = self.attending[name] = Attendance()
        self.tallies[name].connections += 1
        log.info('Site "%s" is online.', name, extra={"site": name})
        try:
            yield attendance
        finally:
            if self.attending.get(name) is attendance:
                del self.attending[name]
                self._seen_at[name] = time.monotonic()
                log.info('Site "%s" is offline.', name, extra={"site": name})

    def is_lost(self, name: str) -> bool:
        attendance = self.attending.get(name)
        deadline = attendance.heard_at + _SILENT_SECONDS if attendance else self._seen_at[name] + LOST_SECONDS
        return time.monotonic() > deadline or name not in self._members

    def wake(self, names: Container[str] | None = None) -> None:
        """Have these sites' streams, or else all, look again at what their site should be doing."""
        for name, attendance in self.attending.items():
            if names is None or name in names:
                attendance.news.set()

    def describe(self) -> list[control_pb2.Site]:
        sites = []
        for member in self._members.sites():
            site = control_pb2.Site(name=member.name, state=control_pb2.SITE_STATE_INVITED)
            if attendance := self.attending.get(member.name):
                site.state = control_pb2.SITE_STATE_ONLINE
                site.heartbeat.CopyFrom(attendance.heartbeat)
            elif member.certificate:
                site.state = control_pb2.SITE_STATE_OFFLINE
            sites.append(site)
        return sites
