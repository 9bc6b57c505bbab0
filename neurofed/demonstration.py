"""The demo: brain age across three synthetic sites, on this machine."""

import logging
from pathlib import Path

from neurofed import defaults
from neurofed.defaults import StrPath
from neurofed.local_federation import local
from neurofed.results import RunResult
from neurofed.run_folder import earlier_result, require_free
from neurofed.synthetic.sites import write_sites

log = logging.getLogger(__name__)

PEOPLE_PER_SITE = 60
PLAN = {
    "name": "synthetic-brain-age",
    "input": {"modality": "T1w", "preprocess": "none", "voxel_mm": 5, "shape": [32, 40, 32]},
    "label": "age",
    "model": "sfcn",
    "rounds": 30,
}


def demo_sites(out: StrPath = defaults.DEMO_OUT) -> dict[str, Path]:
    """Write the three synthetic sites into `out`/synthetic-sites, and return their folders by name."""
    log.info("Generating three synthetic sites of %d people each.", PEOPLE_PER_SITE)
    return write_sites(Path(out, "synthetic-sites"), PEOPLE_PER_SITE)


def demo(out: StrPath = defaults.DEMO_OUT, *, overwrite: bool = False, progress: bool = True) -> RunResult:
    """Train across three synthetic sites. `out` gets the run's files, and the sites in synthetic-sites/."""
    overwrite = overwrite or earlier_result(Path(out)).get("name") == PLAN["name"]
    require_free(Path(out), overwrite)
    return local(
        PLAN,
        demo_sites(out),
        out=out,
        labels="age,sex",
        cache=Path(out, "synthetic-sites", "state"),
        overwrite=overwrite,
        progress=progress,
    )
