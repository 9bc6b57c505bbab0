"""The scans that a site uses in one run. They are fixed at its start, whatever happens to the dataset."""

import logging
from collections.abc import Callable
from pathlib import Path

from pydantic import BaseModel

from neurofed_common.errors import NeuroFedError, SiteError, require_format
from neurofed_common.files import write_private
from neurofed_common.plan import Plan
from neurofed_common.v1.task_pb2 import FAILURE_COHORT_TOO_SMALL
from neurofed_node.anatomy.cache import VolumeCache
from neurofed_node.datasets.bids import find_scans, is_synthetic
from neurofed_node.datasets.labels import read_labels
from neurofed_node.datasets.splits import Part, split
from neurofed_node.settings import SiteSettings

log = logging.getLogger(__name__)

FORMAT = 1


class Example(BaseModel, frozen=True):
    person: str
    part: Part
    label: float
    volume: Path  # within the node's state folder


class Cohort(BaseModel, frozen=True):
    format: int = FORMAT
    synthetic: bool
    examples: list[Example]

    def part(self, part: Part) -> list[Example]:
        return [example for example in self.examples if example.part == part]


def frozen_cohort(
    path: Path, site: SiteSettings, plan: Plan, threads: int, progress: Callable[[float], None]
) -> Cohort:
    """The cohort recorded at `path`, which is drawn up if this is the run's first task."""
    label = site.label(plan.label)
    if path.exists():
        cohort = Cohort.model_validate_json(path.read_bytes())
        require_format(path, cohort.format, FORMAT)
        return cohort

    scans = find_scans(site.data, plan.input.modality)
    labels = read_labels(site.data, label, scans)
    for scan, reason in labels.skipped.items():
        log.warning("Skipped %s: %s.", scan, reason)
    for scan, note in labels.notes.items():
        log.warning("Kept %s: %s.", scan, note)
    cache = VolumeCache(site.state / "volumes", plan.input)
    cache.forget_all_but(scans)
    volumes = cache.fill(list(labels.values), threads, progress)
    if len(volumes) < len(scans) / 2:
        log.error("Most of this site's scans were skipped: only %d of %d are usable.", len(volumes), len(scans))

    parts = split({scan.person for scan in volumes}, site.state / "splits.json", site.min_subjects, site.split_seed)
    training_people = list(parts.values()).count("train")
    if training_people < site.min_subjects:
        raise SiteError(
            FAILURE_COHORT_TOO_SMALL,
            f'Only {len(parts)} people have a usable scan and "{label.column}", and {training_people} of them are for '
            f"training. This site needs {site.min_subjects}. Correct the skipped ones, or add people.",
        )
    examples = [
        Example(
            person=scan.person, part=parts[scan.person], label=labels.values[scan], volume=file.relative_to(site.state)
        )
        for scan, file in volumes.items()
    ]
    cohort = Cohort(synthetic=is_synthetic(site.data), examples=examples)
    write_private(path, cohort.model_dump_json().encode())
    log.info("Using %d of %d scans, from %d people.", len(examples), len(scans), len(parts))
    return cohort


def survey(site: SiteSettings) -> None:
    """Find out at once, not at the first run, if the folder has no scans or lacks a label. Reads no image."""
    scans = find_scans(site.data)
    for label in site.labels:
        labels = read_labels(site.data, label, scans)
        if not labels.values:
            scan, reason = next(iter(labels.skipped.items()))
            raise NeuroFedError(
                f'No scan in {site.data} has a number for "{label.column}" ({scan}: {reason}). '
                "Check that the column holds numbers, and that its IDs match the sub- folders."
            )
        log.info('%d of %d scans have a value for "%s".', len(labels.values), len(scans), label.name)
