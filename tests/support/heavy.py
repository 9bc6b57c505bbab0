"""A scripted site whose model is many chunks long."""

import sys
from pathlib import Path

from neurofed_common.transfer import CHUNK_BYTES
from support import scripted

MODEL_BYTES = 50 * CHUNK_BYTES


def heavy_site(settings):
    scripted.WIDE = MODEL_BYTES // 4
    return scripted.ScriptedSite(settings)


if __name__ == "__main__":
    from neurofed.servers import until_stopped
    from neurofed_node.server import serve
    from neurofed_node.settings import SiteSettings

    data, invitation = Path(sys.argv[1]), sys.argv[2]
    (data / "script.json").write_text('{"scans": 10, "adds": 1}')
    heavy = SiteSettings(data=data, state=data / "state", labels=(), min_subjects=5)
    until_stopped(serve(heavy, invitation, performer="support.heavy:heavy_site"))
