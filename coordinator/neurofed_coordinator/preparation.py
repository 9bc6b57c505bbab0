"""Before round 1: the sites' cohorts, and the labels' scales. With `min_sites`, a site may catch up later."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence

from neurofed_common import scores
from neurofed_common.arms import POOL, SUMMED
from neurofed_common.errors import NeuroFedError, SiteError
from neurofed_common.plan_parts import Connectomes
from neurofed_common.preprocessing import Prepared
from neurofed_common.regions import MapNotes
from neurofed_common.tensors import Tensors
from neurofed_common.v1.task_pb2 import FAILURE_PREPARED_DIFFERENTLY, Cohort, Task
from neurofed_coordinator.atlases import agree_on_regions, scan_worth
from neurofed_coordinator.federation import Federation
from neurofed_coordinator.harmonisation import harmonise, harmonise_latecomer
from neurofed_coordinator.run_store import RunStore

log = logging.getLogger(__name__)


async def prepare(federation: Federation, store: RunStore) -> None:
    run, plan = federation.run, federation.plan
    cohorts = await _recruit(federation, store, run.sites)
    if plan.harmonise:
        cohorts = {site: cohorts[site] for site in await harmonise(federation, store, cohorts)}
    if POOL in federation.members:  # after the others, whose cohorts it joins
        await federation.ask({POOL: Task(prepare=Task.Prepare())}, None)
        await _send_frozen_layers(federation, store, [POOL])
    scales = scores.pooled_scales(plan, [cohorts[site] for site in sorted(cohorts) if site not in plan.test_sites])
    for scale, kept in zip(scales, run.origin.head, strict=False):
        scale.offset, scale.factor = kept.offset, kept.factor
    run.scales.extend(scales)
    for site, cohort in cohorts.items():
        (run.summed if site == SUMMED else run.cohorts[site]).CopyFrom(cohort)
    store.save(run)


async def catch_up(federation: Federation, store: RunStore, site: str) -> NeuroFedError | None:
    """Wait for a site that missed the start, while the rounds go on. Returns what keeps it out, if anything."""
    run = federation.run
    try:
        cohort = (await _recruit(federation, store, [site]))[site]
        if federation.plan.harmonise:
            await harmonise_latecomer(federation, store, site)
    except NeuroFedError as error:
        log.warning("Run %s goes on without a site. %s", run.id, error, extra={"run": run.id, "site": site})
        federation.absences[site] = error.code if isinstance(error, SiteError) else FAILURE_PREPARED_DIFFERENTLY
        return error
    run.cohorts[site].CopyFrom(cohort)  # committed with the next round
    return None


async def initial_task(federation: Federation, store: RunStore, index: int) -> tuple[Task, Tensors]:
    """To build an arm's network from the plan's `init`."""
    run = federation.run
    init = await asyncio.to_thread(store.load_attachment, run.id, len(run.attachments) - 1)
    return Task(initialise=Task.Initialise(keep_head=bool(run.origin.head)), arm=index), init.tensors


async def _send_frozen_layers(federation: Federation, store: RunStore, sites: Sequence[str]) -> Sequence[str]:
    """They travel this once. Returns the sites that are ready."""
    if federation.plan.transfer != "shallow":
        return sites
    task, init = await initial_task(federation, store, 0)
    return list(await federation.ask(dict.fromkeys(sites, task), init))


async def _recruit(federation: Federation, store: RunStore, sites: Sequence[str]) -> dict[str, Cohort]:
    plan, shared, maps = federation.plan, Task.Prepare(), None
    if isinstance(plan.input, Connectomes):
        sites, shared, maps = await _agree_on_atlas(federation, store, plan.input, sites)
    tasks = {site: Task(prepare=shared) for site in sites}
    for site in tasks.keys() & set(plan.test_sites):
        tasks[site].prepare.held_out = True
    cohorts = {site: result.cohort for site, result in (await federation.ask(tasks, maps)).items()}
    answered = {site: cohorts[site] for site in sites if site in cohorts}
    _require_alike({**federation.run.cohorts, **answered})
    ready = {*await _send_frozen_layers(federation, store, list(answered)), SUMMED}
    return {site: cohort for site, cohort in cohorts.items() if site in ready}


async def _agree_on_atlas(
    federation: Federation, store: RunStore, wanted: Connectomes, sites: Sequence[str]
) -> tuple[list[str], Task.Prepare, Tensors | None]:
    """The maps travel as one set of tensors, each under its place in the plan."""
    run = federation.run
    files = [await asyncio.to_thread(store.load_attachment, run.id, index) for index in range(len(wanted.maps))]
    maps = [MapNotes.of(file.notes, name) for file, name in zip(files, wanted.maps, strict=True)]
    answers = await federation.ask(dict.fromkeys(sites, Task(survey=Task.Survey())), None)
    surveys = {site: answers[site].atlases for site in sorted(answers)}
    earlier = next((cohort.preprocessing.regions for cohort in run.cohorts.values()), run.origin.regions)
    regions = agree_on_regions(wanted.atlas, maps, earlier, surveys)
    run.scan_worth.update(scan_worth(wanted.atlas, maps, surveys))
    arrays = {
        f"{index}/{name}": array for index, file in enumerate(files) for name, array in file.tensors.arrays().items()
    }
    task = Task.Prepare(maps=[notes.model_dump_json() for notes in maps], regions=regions)
    return list(surveys), task, Tensors.pack(arrays) if maps else None


def _require_alike(cohorts: Mapping[str, Cohort]) -> None:
    ways = defaultdict(list)
    for site, cohort in sorted(cohorts.items()):
        ways[Prepared.of(cohort.preprocessing)].append(site)
    if len(ways) > 1:
        listed = "; ".join(f"at {', '.join(sites)} they are {way}" for way, sites in ways.items())
        raise NeuroFedError(
            f"The sites' scans were prepared differently: {listed}. "
            "Give every node raw scans, or preprocess them all with one release and one grid."
        )
