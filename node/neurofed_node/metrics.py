"""The metrics that a node serves to its own site."""

from collections.abc import Iterator

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from neurofed_common.heartbeats import heartbeat_metrics
from neurofed_common.monitoring import family
from neurofed_node.agent import Agent


class NodeMetrics(Collector):
    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._site = agent.connection.credential.identity.name

    def collect(self) -> Iterator[Metric]:
        site, expiry = {"site": self._site}, self._agent.connection.credential.parsed.not_valid_after_utc.timestamp()
        yield family("neurofed_node_connected", "1 while linked to the coordinator.", [(site, self._agent.connected)])
        yield family(
            "neurofed_node_certificate_expiry_timestamp_seconds", "When its certificate ends.", [(site, expiry)]
        )
        yield from heartbeat_metrics("neurofed_node", {self._site: self._agent.vitals.heartbeat()})
