"""Drawing up a site's cohort for a run: who takes part, in which part, and with which tensor."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from neurofed_common.errors import NeuroFedError, SiteError
from neurofed_common.regions import MapNotes
from neurofed_common.tensors import Tensors
from neurofed_common.v1.task_pb2 import FAILURE_COHORT_TOO_SMALL, FAILURE_RUN_FORGOTTEN
from neurofed_node.connectomes.atlas_map import AtlasMap
from neurofed_node.datasets import numbers
from neurofed_node.datasets.bids import Scan
from neurofed_node.datasets.cohort import Cohort, Example, people_in, people_lost
from neurofed_node.datasets.dataset import Dataset
from neurofed_node.datasets.labels import LabelTables
from neurofed_node.datasets.selection import demographics, select
from neurofed_node.datasets.splits import Part, split
from neurofed_node.inputs import default_input, open_inputs
from neurofed_node.inputs.cache import TensorCache
from neurofed_node.settings import SiteSettings
from neurofed_node.stewardship.approvals import Approvals
from neurofed_node.stewardship.ledger import Ledger
from neurofed_node.stewardship.policy import Policy
from neurofed_node.stewardship.queries import refusal
from neurofed_node.stewardship.withdrawals import withdrawn
from neurofed_node.worker.job import Job

log = logging.getLogger(__name__)

_HELD = "Another plan with a `where` is undecided. Seeing which conditions wait could show one person's value."


def without_rare_labels(examples: Sequence[Example], min_subjects: int) -> list[Example]:
    """A label that too few training people have is not trained on here: its weights would be those people's."""
    training = [example for example in examples if example.part == "train"]
    rare = {
        index
        for index in range(len(training[0].labels) if training else 0)
        if people_in(example for example in training if example.labels[index] is not None) < min_subjects
    }
    kept = []
    for example in examples:
        if rare and example.part == "train":
            labels = [None if index in rare else value for index, value in enumerate(example.labels)]
            example = example.model_copy(update={"labels": labels})
        if any(value is not None for value in example.labels):
            kept.append(example)
    return kept


def _maps(job: Job) -> list[AtlasMap]:
    arrays = job.model.arrays() if job.model else {}
    maps = [
        AtlasMap(
            MapNotes.model_validate_json(notes),
            {name.partition("/")[2]: array for name, array in arrays.items() if name.startswith(f"{index}/")},
        )
        for index, notes in enumerate(job.task.prepare.maps)
    ]
    named = job.request.files[: len(job.plan.maps)] if job.request else None
    digests = tuple(Tensors.pack(one.arrays).digest for one in maps)
    if named is not None and (digests != named or len(maps) != len(job.plan.maps)):
        raise refusal("its maps are not those that came with the plan")
    return maps


def usable_dataset(site: SiteSettings) -> Dataset:
    return Dataset(site.data, site.selection, withdrawn(site.state))


def _recruit(site: SiteSettings, job: Job, threads: int) -> Cohort:
    plan, held_out = job.plan, job.task.prepare.held_out
    for name in plan.columns:
        site.label(name)
    dataset, policy = usable_dataset(site), Policy.load(site.policy)
    scans, cache = (
        open_inputs(dataset, plan.input, _maps(job), job.task.prepare.regions),
        TensorCache(site.state / "volumes"),
    )
    tables = LabelTables(dataset.label_root, scans.found.values)
    eligible, labelled = select(tables, site, plan.labels, plan.where, scans.found)
    others = demographics(tables, site.limited_to(policy.labels), plan, labelled.values)
    cache.forget_all_but(scans.found.values)
    scans.forget_others(site.store)
    tensors = scans.tensors(labelled.values, cache, site.store, threads, job.progress).after(labelled)
    tensors.apart_from(eligible.skipped.keys() - scans.found.skipped.keys()).log()
    if scans.preprocesses:
        log.warning("The contact sheet of these scans is quality.html, under %s.", site.store)

    # Everyone in the folder is split, so that no choice of label or condition moves anybody.
    parts: Mapping[str, Part] = split(dataset.people, site.state / "splits.json", site.min_subjects, site.split_seed)

    def example(scan: Scan, file: Path) -> Example:
        return Example(
            person=scan.person,
            session=scan.session,
            part="test" if held_out else parts[scan.person],
            labels=labelled.values[scan],
            demographics=others[scan],
            tensor=file.relative_to(site.state),
        )

    cohort = Cohort(
        synthetic=dataset.is_synthetic,
        prepared=scans.prepared,
        examples=without_rare_labels([example(*item) for item in tensors.values.items()], site.min_subjects),
        excluded=tensors.excluded,
        lost=people_lost([scans.found, eligible, labelled, tensors]),
    )
    if people_in(cohort.part("test" if held_out else "train")) < site.min_subjects:
        raise SiteError(
            FAILURE_COHORT_TOO_SMALL,
            f"Only {len({scan.person for scan in tensors.values})} people have a usable scan and a label, which leaves "
            f"under {site.min_subjects} to {'test' if held_out else 'train'} on. Correct the skipped, or add people.",
        )
    policy.require_enough(people_in(cohort.examples))
    if job.request:
        ledger, approvals = Ledger(site.state / "ledger.json", cohort, plan, site.min_subjects), Approvals(site.state)
        held = ledger.has_new_conditions and approvals.has_undecided_conditions(job.run_id)
        if reason := ledger.exposure() or (_HELD if held else None):
            approvals.require(job.request.model_copy(update={"reason": reason, "cohort": ledger.digest}), job.run_id)
        ledger.enter()
    log.info("Using %d scans, from %d people.", len(cohort.examples), people_in(cohort.examples))
    return cohort


def frozen_cohort(site: SiteSettings, job: Job, threads: int) -> Cohort:
    """The cohort recorded for this run, which is drawn up if there is none yet."""
    path = job.folder / "cohort.json"
    if site.pool:
        members = [Cohort.load(state / path.relative_to(site.state), state) for state in site.pool]
        examples = [
            example.model_copy(update={"person": f"{index} {example.person}"})
            for index, member in enumerate(members)
            for example in member.part("train", "validation")
        ]
        return members[0].model_copy(update={"examples": examples})
    if not path.exists():
        if job.task.WhichOneof("kind") not in ("prepare", None):
            raise SiteError(FAILURE_RUN_FORGOTTEN, "Refused a task of a run that has no cohort here.")
        _recruit(site, job, threads).save(path)
    return Cohort.load(path, site.state)


def survey(site: SiteSettings) -> None:
    """Find out at once, not at the first run, if the folder has no scans or lacks a label. Reads no image."""
    Policy.load(site.policy)
    dataset = Dataset(site.data, site.selection)
    scans = open_inputs(dataset, default_input(dataset), []).found.values
    tables = LabelTables(dataset.label_root, scans)
    for label in site.labels:
        if not (cells := tables.cells(label)):
            raise NeuroFedError(
                f'No scan in {dataset.root} has a value for "{label.column}". '
                "Check that the column is filled in, and that its IDs match the sub- folders."
            )
        if numbers.are_mostly_numbers(cells):
            log.info('%d of %d scans have "%s".', len(tables.read(label, scans).values), len(scans), label.name)
