"""Finding the scans in a BIDS folder."""

import json
import logging
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from bids.layout import Config, parse_file_entities

from neurofed_common.errors import NeuroFedError, SiteError
from neurofed_common.text import read_text
from neurofed_common.v1.task_pb2 import FAILURE_SCANS_UNREADABLE

log = logging.getLogger(__name__)

SYNTHETIC_KEYWORD = "synthetic"
_MAX_SIDECAR_BYTES = 16 * 2**20


class Scan(NamedTuple):
    person: str  # as in the folder's name: sub-01
    session: str | None  # ses-1
    path: Path

    def __str__(self) -> str:
        return f"{self.person} {self.session}" if self.session else self.person


def _candidates(root: Path, suffix: str) -> Iterator[Scan]:
    # Only these folders are listed. An index of the whole dataset would crawl sourcedata/, and
    # stop at one malformed sidecar.
    for person in sorted(root.glob("sub-*")):
        if person.is_dir() and not os.access(person, os.R_OK | os.X_OK):
            log.warning("Skipped %s: this user may not read its folder.", person.name)
            continue
        for anat in (person / "anat", *sorted(person.glob("ses-*/anat"))):
            session = None if anat.parent == person else anat.parent.name
            for path in sorted(anat.glob(f"sub-*_{suffix}.nii*")):
                if path.name.endswith((".nii", ".nii.gz")):
                    yield Scan(person.name, session, path)


def find_scans(root: Path, suffix: str = "T1w") -> list[Scan]:
    """One scan for each session: of several, the one with the fewest entities in its name, then the first by name."""
    if not root.is_dir() or not os.access(root, os.R_OK | os.X_OK):
        raise SiteError(FAILURE_SCANS_UNREADABLE, f"{root} is not a folder that this user can read. Check the path.")
    known = Config.load("bids").entities | Config.load("derivatives").entities
    by_space: defaultdict[str | None, list[Scan]] = defaultdict(list)
    for scan in _candidates(root, suffix):
        entities = parse_file_entities(scan.path.name, [known["space"], known["part"]])
        if entities.get("part", "mag") == "mag":
            by_space[entities.get("space")].append(scan)
    if not by_space:
        raise SiteError(
            FAILURE_SCANS_UNREADABLE,
            f"{root} has no {suffix} scans. "
            f"Give the top of a BIDS folder, which holds sub-01/anat/sub-01_{suffix}.nii.gz.",
        )
    if None not in by_space and len(by_space) > 1:
        spaces = ", ".join(sorted(map(str, by_space)))
        raise SiteError(
            FAILURE_SCANS_UNREADABLE, f"{root} has scans in several spaces ({spaces}). Give a folder with one."
        )
    # Native and template space are never mixed.
    used = by_space.get(None) or next(iter(by_space.values()))
    chosen: dict[tuple[str, str | None], Scan] = {}
    for scan in sorted(used, key=lambda scan: (scan.path.name.count("_"), scan.path.name)):
        chosen.setdefault((scan.person, scan.session), scan)
    for person in sorted({scan.person for scans in by_space.values() for scan in scans} - {key[0] for key in chosen}):
        log.warning("Skipped %s: the only scan is in a template's space, and the others are native.", person)
    return sorted(chosen.values(), key=str)


def read_sidecar(path: Path) -> dict[str, Any]:
    """A JSON file's keys, or none if there is no such file."""
    if not path.exists():
        return {}
    try:
        content = json.loads(read_text(path, _MAX_SIDECAR_BYTES).strip() or "{}")
    except json.JSONDecodeError as error:
        raise NeuroFedError(f"{path}, line {error.lineno} is not valid JSON: {error.msg}. Correct it.") from None
    return content if isinstance(content, dict) else {}


def is_synthetic(root: Path) -> bool:
    """Whether the dataset's description has the keyword that the demo cohort carries."""
    try:
        keywords = read_sidecar(root / "dataset_description.json").get("Keywords")
    except NeuroFedError:
        return False
    return isinstance(keywords, list) and SYNTHETIC_KEYWORD in keywords
