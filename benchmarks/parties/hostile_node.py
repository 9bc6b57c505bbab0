"""A real site which, in a plan named "flipped", sends each update with its sign flipped."""

import sys
from pathlib import Path

from neurofed_node.worker.site import Site


class HostileSite(Site):
    def perform(self, job):
        result, update = super().perform(job)
        if job.task.HasField("train") and job.plan.name == "flipped":
            sent = job.model.arrays()
            for name, trained in update.arrays().items():
                if name.endswith(("weight", "bias")):  # a flipped variance could be negative, and would be refused
                    trained[...] = 2 * sent[name] - trained
        return result, update


if __name__ == "__main__":
    from neurofed.servers import until_stopped
    from neurofed_node.server import serve
    from neurofed_node.settings import SiteSettings

    until_stopped(
        serve(SiteSettings.model_validate_json(sys.argv[1]), Path(sys.argv[2]), performer="hostile_node:HostileSite")
    )
