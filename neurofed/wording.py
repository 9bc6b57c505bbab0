"""The wire's enums and figures in the words that people read."""

import math

from neurofed_common.runs import enum_word
from neurofed_common.v1.control_pb2 import Site, SiteState
from neurofed_common.v1.node_pb2 import Activity, Device

SYNTHETIC_NOTICE = "The data is synthetic: these figures show that the system works, and say nothing about real brains."


def state_word(site: Site) -> str:
    return enum_word(SiteState, site.state)


def activity_word(site: Site) -> str | None:
    activity = site.heartbeat.activity
    return enum_word(Activity, activity) if activity in Activity.values()[1:] else None


def device_word(site: Site) -> str | None:
    device = site.heartbeat.device
    return enum_word(Device, device) if device in Device.values()[1:] else None


def figure(value: float | None) -> str:
    """Three significant digits, with no exponent."""
    if value is None:
        return "n/a"
    return f"{value:.{max(0, 2 - math.floor(math.log10(abs(value) or 1)))}f}"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s" if minutes else f"{seconds} s"
