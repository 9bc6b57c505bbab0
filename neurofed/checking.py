"""What a node would make of a BIDS folder. It writes nothing, and needs no coordinator."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.json_format import MessageToDict

from neurofed import defaults
from neurofed.defaults import StrPath
from neurofed.site_cache import site_cache
from neurofed_common.errors import NeuroFedError
from neurofed_common.plan import Plan, load_plan, parse_plan
from neurofed_common.plan_parts import Label
from neurofed_common.preprocessing import Prepared
from neurofed_node import release
from neurofed_node.connectomes.atlas_map import AtlasMap
from neurofed_node.datasets.bids import parse_selection
from neurofed_node.datasets.cohort import Cohort, Example, people_in, people_lost
from neurofed_node.datasets.dataset import Dataset
from neurofed_node.datasets.findings import Excluded
from neurofed_node.datasets.labels import LabelTables
from neurofed_node.datasets.selection import demographics, spelt_classes
from neurofed_node.datasets.selection import select as select_people
from neurofed_node.datasets.splits import split
from neurofed_node.inputs import default_input, open_inputs
from neurofed_node.recruitment import without_rare_labels
from neurofed_node.settings import LabelSource, SiteSettings, parse_labels
from neurofed_node.stewardship.withdrawals import withdrawn

_BINS = 10


@dataclass(frozen=True)
class Distribution:
    """Of one label, over the scans that would be used."""

    name: str
    n: int
    mean: float | None  # these four are None for classes
    sd: float | None
    min: float | None
    max: float | None
    counts: dict[str, int]  # in each class, or each of ten ranges


@dataclass(frozen=True)
class Check:
    subjects: int  # who would be used
    scans: int
    label: Distribution  # the first
    labels: list[Distribution]
    excluded: list[Excluded]
    notes: list[Excluded]  # on scans that are kept
    problems: list[str]  # with the site as a whole
    usable: bool  # there are enough people to train on
    preprocessing: Prepared
    raw: bool  # the node would preprocess the scans, and leave out any that fail quality control
    decoded: bool  # every voxel was read, and not only each file's header and size
    leaves: dict[str, Any]  # the whole of the node's answer when a run starts


def _distribution(label: Label, column: Iterable[float | None]) -> Distribution:
    values = np.array([value for value in column if value is not None])
    if label.classes or not len(values):
        counts = {name: int((values == index).sum()) for index, name in enumerate(label.class_names)}
        return Distribution(label.name, len(values), None, None, None, None, counts)
    heights, edges = np.histogram(values, _BINS if np.ptp(values) else 1)
    counts = {f"{low:.4g} to {high:.4g}": int(n) for low, high, n in zip(edges, edges[1:], heights, strict=False)}
    return Distribution(label.name, len(values), *(float(f(values)) for f in (np.mean, np.std, np.min, np.max)), counts)  # type: ignore[call-arg, arg-type]


def _plan_for(tables: LabelTables, sources: Sequence[LabelSource]) -> Plan:
    keys = {"label": [source.name for source in sources], "classes": spelt_classes(tables, sources)}
    return parse_plan({"name": "check", "input": {"modality": "T1w"}, "model": "ridge", **keys})


def check(
    data: StrPath,
    *,
    label: str | Iterable[str] = "",
    plan: StrPath | None = None,
    select: str = "",
    state: StrPath | None = None,
    thorough: bool = False,
    min_subjects: int = defaults.MIN_SUBJECTS,
    missing_values: Iterable[float] = (),
    real_values: Iterable[float] = (),
) -> Check:
    """Who would be used, who is skipped and why, and what would leave. `label` is as a node's `labels`.

    With a node's `state`, the split is that node's, and so are the verdicts on scans that it has preprocessed.
    """
    wanted = load_plan(Path(plan)) if plan else None
    if not label and not wanted:
        raise NeuroFedError("Name the column to check, as in --label age, or give --plan.")
    sources = parse_labels(label or (wanted.columns if wanted else ()), missing_values, real_values)
    site = SiteSettings(
        data=Path(data), state=Path(state or site_cache(data)), labels=sources, min_subjects=min_subjects
    )
    dataset = Dataset(site.data, parse_selection(select), withdrawn(site.state))
    reading = wanted.input if wanted else default_input(dataset)
    scans = open_inputs(dataset, reading, [AtlasMap.load(Path(name)) for name in (wanted.maps if wanted else ())])
    tables = LabelTables(dataset.label_root, scans.found.values)
    wanted = wanted or _plan_for(tables, sources)
    eligible, labelled = select_people(tables, site, wanted.labels, wanted.where, scans.found)
    usable, decoded = scans.inspect(labelled.values, site.store, thorough)
    usable = usable.after(labelled)

    parts = split(dataset.people, site.state / "splits.json", min_subjects, 0, record_it=False)
    others = demographics(tables, site, wanted, usable.values)
    examples = [
        Example(person=scan.person, part=parts[scan.person], labels=labelled.values[scan], demographics=others[scan])
        for scan in usable.values
    ]
    cohort = Cohort(
        synthetic=dataset.is_synthetic,
        prepared=scans.prepared,
        examples=without_rare_labels(examples, min_subjects),
        lost=people_lost([scans.found, eligible, labelled, usable]),
    )
    enough = people_in(cohort.part("train")) >= min_subjects
    too_few = (
        f"A node needs {min_subjects} people to train on, after the split. Correct the skipped ones, or add people."
    )
    distributions = [_distribution(one, (e.labels[i] for e in examples)) for i, one in enumerate(wanted.labels)]
    faulty = usable.apart_from(eligible.skipped.keys() - scans.found.skipped.keys())
    empty = [
        f'Nobody is in the class "{name}".'
        for d in distributions
        if d.mean is None
        for name, n in d.counts.items()
        if not n
    ]
    return Check(
        subjects=people_in(examples),
        scans=len(examples),
        label=distributions[0],
        labels=distributions,
        excluded=usable.excluded,
        notes=[Excluded(*scan, note) for scan, note in usable.notes.items()],
        problems=[*filter(None, [faulty.mostly_skipped, None if enough else too_few]), *empty],
        usable=enough,
        preprocessing=scans.prepared,
        raw=scans.preprocesses,
        decoded=decoded,
        leaves=MessageToDict(release.describe(cohort, wanted, min_subjects), preserving_proto_field_name=True),
    )
