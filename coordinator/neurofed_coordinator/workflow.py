"""Federated training by FedAvg (McMahan et al. 2017, arXiv:1602.05629), from cohorts to the final tests."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Mapping

from neurofed_common import scores
from neurofed_common.arms import POOL, Arm, arms_of
from neurofed_common.errors import NeuroFedError
from neurofed_common.plan import Plan
from neurofed_common.plan_parts import Connectomes
from neurofed_common.preprocessing import Prepared
from neurofed_common.regions import MapNotes
from neurofed_common.tensors import Tensors
from neurofed_common.v1.run_pb2 import Round
from neurofed_common.v1.task_pb2 import Cohort, Result, Scores, Task
from neurofed_coordinator.atlases import agree_on_regions, scan_worth
from neurofed_coordinator.federation import Federation
from neurofed_coordinator.run_store import RunStore
from neurofed_coordinator.schedule import Schedule

log = logging.getLogger(__name__)


async def train(federation: Federation, plan: Plan, store: RunStore) -> None:
    """Take a run to its end, from the start or from its last finished round."""
    run = federation.run
    if not run.cohorts:
        await _prepare(federation, plan, store)
    for index, arm in enumerate(arms_of(plan)):
        fit = run.fits[index]
        if not fit.tested:
            best = await _fit(federation, store, index, arm)
            tasks = dict.fromkeys(arm.testers, Task(test=Task.Test(), arm=index, scales=run.scales))
            for site, released in _released(await federation.ask(tasks, best)).items():
                fit.tests[site].CopyFrom(released)
            fit.tested = True
            store.save(run)


async def _prepare(federation: Federation, plan: Plan, store: RunStore) -> None:
    """Fix the cohorts and the labels' scales."""
    run = federation.run
    tasks, maps = {site: Task(prepare=Task.Prepare(held_out=site in plan.test_sites)) for site in run.sites}, None
    if isinstance(plan.input, Connectomes):
        shared, maps = await _agree_on_atlas(federation, plan.input, store)
        for task in tasks.values():
            task.prepare.MergeFrom(shared)
    cohorts = {site: result.cohort for site, result in (await federation.ask(tasks, maps)).items()}
    _require_alike(cohorts)
    if POOL in federation.members:  # after the others, whose cohorts it joins
        await federation.ask({POOL: Task(prepare=Task.Prepare())}, None)
    scales = scores.pooled_scales(plan, [cohorts[site] for site in plan.training_sites])
    for scale, kept in zip(scales, run.origin.head, strict=False):
        scale.offset, scale.factor = kept.offset, kept.factor
    run.scales.extend(scales)
    for site, cohort in cohorts.items():
        run.cohorts[site].CopyFrom(cohort)
    store.save(run)


async def _agree_on_atlas(
    federation: Federation, wanted: Connectomes, store: RunStore
) -> tuple[Task.Prepare, Tensors | None]:
    """The maps travel as one set of tensors, each under its place in the plan."""
    run = federation.run
    files = [await asyncio.to_thread(store.load_attachment, run.id, index) for index in range(len(wanted.maps))]
    maps = [MapNotes.of(file.notes, name) for file, name in zip(files, wanted.maps, strict=True)]
    answers = await federation.ask(dict.fromkeys(run.sites, Task(survey=Task.Survey())), None)
    surveys = {site: result.atlases for site, result in answers.items()}
    regions = agree_on_regions(wanted.atlas, maps, run.origin.regions, surveys)
    run.scan_worth.update(scan_worth(wanted.atlas, maps, surveys))
    arrays = {
        f"{index}/{name}": array for index, file in enumerate(files) for name, array in file.tensors.arrays().items()
    }
    return Task.Prepare(maps=[notes.model_dump_json() for notes in maps], regions=regions), Tensors.pack(
        arrays
    ) if maps else None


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


async def _first_weights(federation: Federation, store: RunStore, index: int, arm: Arm) -> Tensors:
    """The coordinator has no torch, so a site builds the network. The others check it against their own."""
    run = federation.run
    if arm.kind == "fine-tuned":
        return await asyncio.to_thread(store.load_checkpoint, run.id, 0, run.fits[0].best_round)
    init = (
        (await asyncio.to_thread(store.load_attachment, run.id, run.attachments - 1)).tensors if arm.plan.init else None
    )
    task, builder = Task(initialise=Task.Initialise(keep_head=bool(run.origin.head)), arm=index), arm.trainers[0]
    # Frozen layers travel this once, so then every site gets them.
    sites = federation.members if arm.plan.transfer == "shallow" and not index else [builder]
    return (await federation.mean(dict.fromkeys(sites, task), init, {builder: 1}))[0]


async def _fit(federation: Federation, store: RunStore, index: int, arm: Arm) -> Tensors:
    """Train one arm, and return its best model."""
    run, fit = federation.run, federation.run.fits[index]
    if fit.finished_rounds:
        model = await asyncio.to_thread(store.load_checkpoint, run.id, index, fit.finished_rounds)
    else:
        model = await _first_weights(federation, store, index, arm)
    schedule, clock = Schedule(arm, run.scales), time.monotonic()
    for earlier in store.rounds(run.id):
        if earlier.arm == index:
            schedule.record(earlier)

    while not schedule.finished:
        model, finished = await _round(federation, store, model, index, schedule)
        finished.seconds = time.monotonic() - clock  # since the last reading, so that no time goes uncounted
        clock += finished.seconds
        schedule.record(finished)
        fit.finished_rounds, fit.best_round = finished.number, schedule.progress.best_round
        store.save(run, finished)
        federation.advanced_at = time.time()
        await asyncio.to_thread(store.prune, run)
        done = run.id, finished.number, arm.plan.rounds, f" ({arm.name})" * bool(index)
        log.info("Run %s finished round %d of %d%s.", *done, extra={"run": run.id, "round": finished.number})

    if fit.best_round != fit.finished_rounds:
        del model  # first, so that two are not in memory at once
        model = await asyncio.to_thread(store.load_checkpoint, run.id, index, fit.best_round)
    return model


async def _round(
    federation: Federation, store: RunStore, model: Tensors, index: int, schedule: Schedule
) -> tuple[Tensors, Round]:
    run, recipe = federation.run, schedule.arm.plan.training
    number, rates, averaged = schedule.progress.rounds + 1, schedule.learning_rates(), schedule.averaged_sites()
    tasks = {
        site: Task(train=Task.Train(round=number, learning_rate=rate), arm=index, scales=run.scales)
        for site, rate in rates.items()
    }
    by_size = recipe.weighting == "size" and len(averaged) > 1
    weights = {site: run.cohorts[site].train.scans * run.scan_worth.get(site, 1) if by_size else 1 for site in averaged}
    model, trained = await federation.mean(tasks, model, weights)
    # The checkpoint is written while the sites validate it.
    saving = asyncio.create_task(asyncio.to_thread(store.save_checkpoint, run.id, index, number, model))
    try:
        task = Task(validate=Task.Validate(round=number), arm=index, scales=run.scales)
        validated = trained if recipe.resamples else await federation.ask(dict.fromkeys(tasks, task), model)
    finally:
        await saving
    return model, Round(
        arm=index,
        number=number,
        learning_rate=sum(rates.values()) / len(rates),
        training={site: result.training for site, result in trained.items()},
        validation=_released(validated),
        training_seconds={site: result.seconds for site, result in trained.items()},
        judges=averaged if recipe.resamples else (),
    )


def _released(results: Mapping[str, Result]) -> dict[str, Scores]:
    return {site: result.scores for site, result in results.items() if result.HasField("scores")}
