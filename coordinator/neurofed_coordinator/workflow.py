"""Federated training by the plan's strategy, from cohorts to the final tests."""

import asyncio
import logging
import time
from collections.abc import Iterable, Mapping

from neurofed_common import extras, scores
from neurofed_common.arms import SUMMED, Arm, arms_of
from neurofed_common.tensors import Tensors
from neurofed_common.v1.run_pb2 import Round, Run
from neurofed_common.v1.task_pb2 import FAILURE_OFFLINE, Failure, LabelScale, Result, Scores, Task
from neurofed_coordinator.aggregation import aggregate, require_usable
from neurofed_coordinator.federation import Federation
from neurofed_coordinator.preparation import catch_up, initial_task, prepare
from neurofed_coordinator.run_store import Checkpoint, RunStore
from neurofed_coordinator.schedule import Schedule

log = logging.getLogger(__name__)


async def train(federation: Federation, store: RunStore) -> None:
    """Take a run to its end, from the start or from its last finished round."""
    run = federation.run
    require_usable(federation.plan)
    if not run.cohorts:
        await prepare(federation, store)
    latecomers = {
        site: asyncio.create_task(catch_up(federation, store, site)) for site in run.sites if site not in run.cohorts
    }
    try:
        for index, arm in enumerate(arms_of(federation.plan)):
            if not run.fits[index].tested:
                if arm.site in latecomers and (failure := await latecomers[arm.site]):
                    raise failure
                await _test(federation, store, index, arm, await _fit(federation, store, index, arm))
    finally:
        for waiting in latecomers.values():
            waiting.cancel()


def _prepared(federation: Federation, sites: Iterable[str]) -> list[str]:
    return [site for site in sites if site in federation.run.cohorts or site not in federation.run.sites]


def _absent(
    federation: Federation, sites: Iterable[str], results: Mapping[str, Result]
) -> dict[str, Failure.ValueType]:
    return {site: federation.absences.get(site, FAILURE_OFFLINE) for site in sites if site not in results}


def _released(results: Mapping[str, Result]) -> dict[str, Scores]:
    return {site: result.scores for site, result in results.items() if result.HasField("scores")}


def _scales(run: Run, arm: Arm) -> list[LabelScale]:
    """A site that is alone would centre its labels on its own mean. A network is slow to learn a large offset."""
    if arm.kind != "single" or not arm.plan.training.standardise_labels or run.origin.head:
        return list(run.scales)
    return scores.centred(run.scales, run.cohorts[arm.trainers[0]].labels)


async def _test(federation: Federation, store: RunStore, index: int, arm: Arm, best: Tensors) -> None:
    run, fit = federation.run, federation.run.fits[index]
    task = Task(test=Task.Test(round=fit.best_round), arm=index, scales=_scales(run, arm))
    results = await federation.ask(dict.fromkeys(_prepared(federation, arm.testers), task), best)
    for site, released in _released(results).items():
        fit.tests[site].CopyFrom(released)
    fit.untested.update(_absent(federation, arm.testers, results))
    fit.tested = True
    store.save(run)


async def _first_weights(federation: Federation, store: RunStore, index: int, arm: Arm) -> Tensors:
    """The coordinator has no torch, so a site builds the network. The others check it against their own."""
    run = federation.run
    if arm.kind == "fine-tuned":
        federated = (await asyncio.to_thread(store.resume, run.id, 0, run.fits[0].best_round)).model
        trained, model = {federated.layout.specs[place] for place in run.fits[0].parameters}, extras.without(federated)
        run.fits[index].parameters[:] = [place for place, spec in enumerate(model.layout.specs) if spec in trained]
        return model
    task, init = Task(initialise=Task.Initialise(), arm=index), None
    if arm.plan.init:
        task, init = await initial_task(federation, store, index)
    # Where any site may be lost, all are asked, and the first to have answered is taken.
    builders = _prepared(federation, arm.trainers)[: None if arm.plan.min_sites else 1]
    model, results = await federation.mean(
        dict.fromkeys(builders, task),
        init,
        dict.fromkeys(builders, 1),
        lambda layout, updates: Tensors.from_file(layout, updates[0].path),
    )
    run.fits[index].parameters[:] = results[min(results)].parameters
    return model


async def _fit(federation: Federation, store: RunStore, index: int, arm: Arm) -> Tensors:
    """Train one arm, and return its best model."""
    run, fit = federation.run, federation.run.fits[index]
    if latest := fit.pending.number or fit.finished_rounds:
        now = await asyncio.to_thread(store.resume, run.id, index, latest)
    else:
        now = Checkpoint(await _first_weights(federation, store, index, arm), {})
    schedule, clock = Schedule(arm, run.scales), time.monotonic()
    for earlier in store.rounds(run.id):
        if earlier.arm == index:
            schedule.record(earlier)

    while not schedule.finished:
        now, finished = await _round(federation, store, now, index, schedule)
        finished.seconds = time.monotonic() - clock  # since the last reading, so that no time goes uncounted
        clock += finished.seconds
        schedule.record(finished)
        fit.finished_rounds, fit.best_round = finished.number, schedule.progress.best_round
        fit.ClearField("pending")
        store.save(run, finished)
        federation.advanced_at = time.time()
        await asyncio.to_thread(store.prune, run)
        done = run.id, finished.number, arm.plan.rounds, f" ({arm.name})" * bool(index)
        log.info("Run %s finished round %d of %d%s.", *done, extra={"run": run.id, "round": finished.number})

    if fit.best_round != fit.finished_rounds:
        del now  # first, so that two are not in memory at once
        now = await asyncio.to_thread(store.resume, run.id, index, fit.best_round)
    return now.model


async def _round(
    federation: Federation, store: RunStore, now: Checkpoint, index: int, schedule: Schedule
) -> tuple[Checkpoint, Round]:
    run, fit, finished = federation.run, federation.run.fits[index], Round()
    if fit.HasField("pending"):
        finished.CopyFrom(fit.pending)
        await _validate(federation, now.model, finished, schedule.arm)
        return now, finished
    now, finished = await _average(federation, now, index, schedule)
    # The checkpoint is written while the sites validate it.
    saving = asyncio.create_task(asyncio.to_thread(store.save_checkpoint, run.id, index, finished.number, now))
    try:
        if federation.plan.min_sites:
            await saving
            fit.pending.CopyFrom(finished)
            store.save(run)
        await _validate(federation, now.model, finished, schedule.arm)
    finally:
        await saving
    return now, finished


async def _average(federation: Federation, now: Checkpoint, index: int, schedule: Schedule) -> tuple[Checkpoint, Round]:
    run, arm, recipe = federation.run, schedule.arm, schedule.arm.plan.training
    number, rates = schedule.progress.rounds + 1, schedule.learning_rates()
    averaged = _prepared(federation, schedule.averaged_sites())
    best, scales = schedule.progress.best_round, _scales(run, arm)
    tasks = {
        site: Task(train=Task.Train(round=number, learning_rate=rates[site], best_round=best), arm=index, scales=scales)
        for site in _prepared(federation, arm.trainers)
    }
    by_size = recipe.weighting == "size" and len(averaged) > 1
    weights = {site: run.cohorts[site].train.scans * run.scan_worth.get(site, 1) if by_size else 1 for site in averaged}
    exact, trained = await aggregate(federation, arm.plan, tasks, now, weights)
    model, residual = await asyncio.to_thread(federation.as_sent, now.model, exact.model, now.residual)
    return Checkpoint(model, exact.state, residual), Round(
        arm=index,
        number=number,
        learning_rate=sum(rates.values()) / len(rates),
        training={site: result.training for site, result in trained.items() if result.HasField("training")},
        validation=_released(trained),
        training_seconds={site: result.seconds for site, result in trained.items() if site != SUMMED},
        judges=averaged if recipe.resamples else (),
        absent=_absent(federation, arm.trainers, trained),
        epsilon={site: result.epsilon for site, result in trained.items() if result.epsilon},
    )


async def _validate(federation: Federation, model: Tensors, finished: Round, arm: Arm) -> None:
    """With resamples, the sites have scored their own models instead."""
    if not arm.plan.training.resamples:
        task = Task(
            validate=Task.Validate(round=finished.number), arm=finished.arm, scales=_scales(federation.run, arm)
        )
        results = await federation.ask(dict.fromkeys(sorted(finished.training_seconds), task), model)
        for site, released in _released(results).items():
            finished.validation[site].CopyFrom(released)
