"""Federated training by FedAvg (McMahan et al. 2017, arXiv:1602.05629), from cohorts to the final test."""

import asyncio
import logging
import time
from collections.abc import Mapping

from neurofed_common import scores
from neurofed_common.errors import NeuroFedError
from neurofed_common.plan import Plan
from neurofed_common.tensors import Tensors
from neurofed_common.v1.run_pb2 import Round
from neurofed_common.v1.task_pb2 import Result, Score, Task
from neurofed_coordinator import schedule
from neurofed_coordinator.federation import Federation
from neurofed_coordinator.run_store import RunStore

log = logging.getLogger(__name__)


async def train(federation: Federation, plan: Plan, store: RunStore) -> None:
    """Take a run to its end, from the start or from its last finished round."""
    run = federation.run
    if run.cohorts:
        model = await asyncio.to_thread(store.load_checkpoint, run.id, run.finished_rounds)
    else:
        model = await _begin(federation, plan, store)

    progress = schedule.replay([scores.validation_mae(earlier) for earlier in store.rounds(run.id)])
    clock = time.monotonic()
    while not progress.finished(plan):
        model, finished = await _round(federation, store, model, progress.rounds + 1, progress.learning_rate(plan))
        finished.seconds = time.monotonic() - clock  # since the last reading, so that no time goes uncounted
        clock += finished.seconds
        progress = progress.after(scores.validation_mae(finished))
        run.finished_rounds, run.best_round = progress.rounds, progress.best_round
        store.save(run, finished)
        federation.advanced_at = time.time()
        await asyncio.to_thread(store.prune, run)
        log.info(
            "Run %s finished round %d of %d.",
            run.id,
            finished.number,
            plan.rounds,
            extra={"run": run.id, "round": finished.number},
        )

    if run.best_round != run.finished_rounds:
        del model  # first, so that two are not in memory at once
        model = await asyncio.to_thread(store.load_checkpoint, run.id, run.best_round)
    for site, score in _released(await federation.ask(Task(test=Task.Test(scale=run.scale)), model)).items():
        run.tests[site].CopyFrom(score)


async def _begin(federation: Federation, plan: Plan, store: RunStore) -> Tensors:
    """Fix the cohorts and the label's scale, and save the first weights as round 0."""
    run = federation.run
    cohorts = {site: result.cohort for site, result in (await federation.ask(Task(prepare=Task.Prepare()))).items()}
    scale = scores.pooled_scale(cohorts.values())
    if not scale.sd:
        raise NeuroFedError(f'Every training scan has the same "{plan.label}". Choose a label that varies.')
    # The coordinator has no torch, so a site builds the network. The others check it against their own.
    model, _ = await federation.mean(Task(initialise=Task.Initialise()), None, {run.sites[0]: 1})
    await asyncio.to_thread(store.save_checkpoint, run.id, 0, model)
    run.scale.CopyFrom(scale)
    for site, cohort in cohorts.items():
        run.cohorts[site].CopyFrom(cohort)
    store.save(run)
    return model


async def _round(
    federation: Federation, store: RunStore, model: Tensors, number: int, learning_rate: float
) -> tuple[Tensors, Round]:
    run = federation.run
    sizes = {site: cohort.train.scans for site, cohort in run.cohorts.items()}
    task = Task(train=Task.Train(round=number, learning_rate=learning_rate, scale=run.scale))
    model, trained = await federation.mean(task, model, sizes)
    # The checkpoint is written while the sites validate it.
    saving = asyncio.create_task(asyncio.to_thread(store.save_checkpoint, run.id, number, model))
    try:
        validated = await federation.ask(Task(validate=Task.Validate(round=number, scale=run.scale)), model)
    finally:
        await saving
    return model, Round(
        number=number,
        learning_rate=learning_rate,
        training={site: result.training for site, result in trained.items()},
        validation=_released(validated),
        training_seconds={site: result.seconds for site, result in trained.items()},
    )


def _released(results: Mapping[str, Result]) -> dict[str, Score]:
    return {site: result.score for site, result in results.items() if result.HasField("score")}
