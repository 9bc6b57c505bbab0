"""Dealing people at random into sites with one atlas each, as folders that real nodes can serve."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from neurofed_common.errors import NeuroFedError
from neurofed_common.plan_parts import Label
from neurofed_node.connectomes.files import ConnectomeFiles
from neurofed_node.datasets.bids import Scan
from neurofed_node.datasets.dataset import DESCRIPTION_FILE, SYNTHETIC_KEYWORD, Dataset
from neurofed_node.datasets.labels import LabelTables
from neurofed_node.datasets.selection import read_column
from neurofed_node.prediction_table import Cell, write_table
from neurofed_node.settings import SiteSettings

LABEL_COLUMN = "label"


class Person(NamedTuple):
    """One session of theirs."""

    name: str
    files: dict[str, list[Path]]  # by atlas, without case
    label: float | None


def gather(datasets: Sequence[Dataset], site: SiteSettings, label: Label) -> list[Person]:
    people: dict[str, Person] = {}
    for dataset in datasets:
        (files := ConnectomeFiles(dataset)).require_some()
        scans = sorted({scan for found in files.by_atlas.values() for scan in found}, key=str)
        labels = read_column(LabelTables(dataset.label_root, scans), site, label, scans).values
        for scan in sorted(scans, key=lambda scan: scan in labels):  # so that a session with the label stands
            if scan.person in people and not next(iter(people[scan.person].files.values()))[0].is_relative_to(
                dataset.root
            ):
                raise NeuroFedError(f"{scan.person} is in two of the folders. Give each person once.")
            own = {name: found[scan] for name, found in files.by_atlas.items() if scan in found}
            people[scan.person] = Person(scan.person, own, labels.get(scan))
    return sorted(people.values(), key=lambda person: person.name)


def deal(people: Sequence[Person], atlases: Sequence[str], seed: int) -> dict[str, str]:
    """Each person's site, which is one of their atlases. The sites come out as even as those allow."""
    rng, sizes, sites = np.random.default_rng(seed), Counter[str](), {}
    for person in sorted((people[index] for index in rng.permutation(len(people))), key=lambda one: len(one.files)):
        if choices := [atlas for atlas in atlases if atlas in person.files]:
            sites[person.name] = site = min(choices, key=sizes.__getitem__)
            sizes[site] += 1
    return sites


def write_folder(
    root: Path,
    people: Sequence[Person],
    atlases: Collection[str],
    columns: Mapping[str, Sequence[Cell]],
    synthetic: bool,
) -> Dataset:
    """Links to these people's files in these atlases."""
    for person in people:
        (folder := root / person.name / "func").mkdir(parents=True)
        for path in (path for atlas in atlases for path in person.files.get(atlas, ())):
            (folder / path.name).symlink_to(path.absolute())
    write_table(root / "participants.tsv", [Scan(person.name) for person in people], columns)
    (root / DESCRIPTION_FILE).write_text(f'{{"Keywords": ["{SYNTHETIC_KEYWORD * synthetic}"]}}')
    return Dataset(root)
