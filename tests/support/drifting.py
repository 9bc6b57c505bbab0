"""A scripted site whose tensor "weight" counts as trained by gradient, so that a strategy's step acts on it."""

import sys
from pathlib import Path

from support.scripted import ScriptedSite


class DriftingSite(ScriptedSite):
    def perform(self, job):
        result, tensors = super().perform(job)
        if job.task.HasField("initialise"):
            result.parameters.append(list(tensors.arrays()).index("weight"))
        return result, tensors


if __name__ == "__main__":
    from neurofed.servers import until_stopped
    from neurofed_node.server import serve
    from neurofed_node.settings import SiteSettings

    folder = Path(sys.argv[1])
    settings = SiteSettings(data=folder, state=folder / "state", labels=(), min_subjects=5)
    until_stopped(serve(settings, folder / "invitation", performer="support.drifting:DriftingSite"))
