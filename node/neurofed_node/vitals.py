"""The gauges that a node reports in its heartbeat and on its own metrics port."""

import time

from neurofed_common.runs import enum_word
from neurofed_common.v1.node_pb2 import ACTIVITY_IDLE, Activity, Heartbeat


class Vitals:
    def __init__(self) -> None:
        self.gauges = Heartbeat(activity=ACTIVITY_IDLE)
        self._since = time.monotonic()

    def begin(self, activity: Activity.ValueType) -> None:
        self.heartbeat()
        self.gauges.activity, self.gauges.progress = activity, 0

    def heartbeat(self) -> Heartbeat:
        """The gauges, with the time counted up to now."""
        now, name = time.monotonic(), enum_word(Activity, self.gauges.activity)
        setattr(self.gauges.seconds, name, getattr(self.gauges.seconds, name) + now - self._since)
        self._since = now
        return self.gauges
