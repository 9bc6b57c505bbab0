"""The wire's enums in the words that people read."""

from neurofed_common.runs import enum_word
from neurofed_common.v1.control_pb2 import Site, SiteState
from neurofed_common.v1.node_pb2 import Activity, Device


def state_word(site: Site) -> str:
    return enum_word(SiteState, site.state)


def activity_word(site: Site) -> str | None:
    activity = site.heartbeat.activity
    return enum_word(Activity, activity) if activity in Activity.values()[1:] else None


def device_word(site: Site) -> str | None:
    device = site.heartbeat.device
    return enum_word(Device, device) if device in Device.values()[1:] else None
