"""The demo: age from scans or from connectomes, across three synthetic sites, on this machine."""

import logging
from pathlib import Path
from typing import Any

from neurofed import defaults
from neurofed.atlas.maps import fit
from neurofed.defaults import StrPath
from neurofed.local_federation import local
from neurofed.results import RunResult
from neurofed.run_folder import earlier_result, require_free
from neurofed.synthetic.connectomes import SyntheticPeople

log = logging.getLogger(__name__)

PEOPLE_PER_SITE = 60
PLAN = {
    "name": "synthetic-brain-age",
    "input": {"modality": "T1w", "preprocess": "none", "voxel_mm": 5, "shape": [32, 40, 32]},
    "label": "age",
    "model": "sfcn",
    "rounds": 30,
}
ATLASES = {"coarse": 21, "medium": 38, "fine": 55}  # each is a site too
CONNECTOMES_PER_SITE = 250
CONNECTOME_PLAN = {"name": "synthetic-connectomes", "label": "age", "model": "ridge", "compare": "single"}


def demo_sites(out: StrPath = defaults.DEMO_OUT, *, connectomes: bool = False) -> dict[str, Path]:
    """Write three synthetic sites into `out`/synthetic-sites, and return their folders by name.

    With `connectomes`, each has its own atlas, and `reference` beside them has people in all three.
    """
    folder, size = Path(out, "synthetic-sites"), CONNECTOMES_PER_SITE if connectomes else PEOPLE_PER_SITE
    log.info("Generating three synthetic sites of %d people each.", size)
    if not connectomes:
        from neurofed.synthetic.sites import write_sites  # nilearn is slow to import

        return write_sites(folder, size)
    people = SyntheticPeople()
    people.write(folder / "reference", range(100), ATLASES)
    return {
        name: people.write(folder / name, range(index * size, (index + 1) * size), {name: regions})
        for index, (name, regions) in enumerate(ATLASES.items(), start=1)
    }


def demo(
    out: StrPath = defaults.DEMO_OUT, *, connectomes: bool = False, overwrite: bool = False, progress: bool = True
) -> RunResult:
    """Train across three synthetic sites. `out` gets the run's files, and the sites in synthetic-sites/."""
    overwrite = overwrite or earlier_result(Path(out)).get("name") in (PLAN["name"], CONNECTOME_PLAN["name"])
    require_free(Path(out), overwrite)
    folder, sites = Path(out, "synthetic-sites"), demo_sites(out, connectomes=connectomes)
    how: dict[str, Any] = {"out": out, "cache": folder / "state", "overwrite": overwrite, "progress": progress}
    if not connectomes:
        return local(PLAN, sites, labels="age,sex", **how)
    maps = {source: str(folder / f"{source}-to-medium.map") for source in ("coarse", "fine")}
    for source, path in maps.items():
        fit(folder / "reference", source=source, target="medium", out=path)
    return local(
        CONNECTOME_PLAN | {"input": {"modality": "connectome", "atlas": "medium", "maps": [*maps.values()]}},
        sites,
        **how,
    )
