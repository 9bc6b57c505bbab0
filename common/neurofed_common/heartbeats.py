"""A node's heartbeat as metrics. The node serves its own, and the coordinator serves every site's."""

from collections.abc import Iterator, Mapping

from prometheus_client.core import Metric

from neurofed_common.monitoring import family
from neurofed_common.v1.node_pb2 import ActivitySeconds, Heartbeat


def heartbeat_metrics(prefix: str, heartbeats: Mapping[str, Heartbeat]) -> Iterator[Metric]:
    beats = [({"site": site}, beat) for site, beat in heartbeats.items()]
    gpus = [(site, beat.gpu) for site, beat in beats if beat.HasField("gpu")]
    phases = ActivitySeconds.DESCRIPTOR.fields_by_name
    seconds = ((site | {"phase": phase}, getattr(beat.seconds, phase)) for site, beat in beats for phase in phases)
    yield family(f"{prefix}_phase_seconds_total", "Time that the node has spent in each phase.", seconds)
    yield family(
        f"{prefix}_retries_total", "Transfers and tasks tried again.", ((s, beat.retries) for s, beat in beats)
    )
    yield family(f"{prefix}_gpu_utilization_ratio", "How busy the GPU is.", ((s, gpu.utilisation) for s, gpu in gpus))
    yield family(
        f"{prefix}_gpu_memory_used_bytes", "GPU memory in use.", ((s, gpu.memory_used_bytes) for s, gpu in gpus)
    )
    yield family(
        f"{prefix}_gpu_memory_bytes", "All the GPU's memory.", ((s, gpu.memory_total_bytes) for s, gpu in gpus)
    )
