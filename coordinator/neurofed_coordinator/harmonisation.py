"""Federated ComBat, before round 1: two means over the training sites, and then each site's own adjustment."""

import asyncio
from collections.abc import Mapping, Sequence

import numpy as np

from neurofed_common import combat
from neurofed_common.errors import NeuroFedError
from neurofed_common.tensors import Array, Layout, Tensors
from neurofed_common.v1.task_pb2 import Cohort, Task
from neurofed_coordinator.federation import Federation, Update
from neurofed_coordinator.run_store import RunStore


def _task(stage: Task.Harmonise.Stage.ValueType) -> Task:
    return Task(harmonise=Task.Harmonise(stage=stage))


def _with_room(arrays: Mapping[str, Array], *names: str) -> Tensors:
    """An answer has the layout of its question, which so has zeros for what is asked."""
    width = (arrays["mean"] if "mean" in arrays else arrays["slopes"]).shape[-1]
    return Tensors.pack({**arrays, **{name: np.zeros(width) for name in names}})


async def _effects(federation: Federation, scans: Mapping[str, int]) -> dict[str, Array]:
    tasks = dict.fromkeys(scans, _task(Task.Harmonise.STAGE_COVARIATES))
    moments = (await federation.mean(tasks, None, scans))[0].arrays()
    owners = combat.owners(federation.plan.covariates)
    varying = {owner for owner, spread in zip(owners, moments["gram"].diagonal(), strict=True) if spread > 0}
    for constant in (owner for owner in owners if owner not in varying):
        raise NeuroFedError(
            f'ComBat cannot tell the effect of "{constant.name}" from that of the sites: at no site does it vary '
            "among enough training people. List the columns to keep in `harmonise.keep`, without it."
        )
    return combat.effects_from(moments)._asdict()


async def harmonise(federation: Federation, store: RunStore, cohorts: Mapping[str, Cohort]) -> list[str]:
    """Returns the sites that are ready to train and test."""
    plan = federation.plan
    scans = {site: cohort.train.scans for site, cohort in sorted(cohorts.items()) if site not in plan.test_sites}
    effects = await _effects(federation, scans) if plan.covariates else {}
    question = _with_room(effects, "mean", "variance") if effects else None
    tasks = dict.fromkeys(scans, _task(Task.Harmonise.STAGE_RESIDUALS))
    reference = (await federation.mean(tasks, question, scans))[0].arrays() | effects

    def side_by_side(layout: Layout, updates: Sequence[Update]) -> Tensors:
        sites = [Tensors.from_file(layout, update.path).arrays() for update in updates]
        return Tensors.pack({name: np.stack([site[name] for site in sites]) for name in combat.Adjustment._fields})

    tasks = dict.fromkeys(cohorts, _task(Task.Harmonise.STAGE_ADJUSTMENT))
    question = _with_room(reference, *combat.Adjustment._fields)
    adjustments, results = await federation.mean(tasks, question, scans, side_by_side)
    for name, rows in adjustments.arrays().items():
        reference |= {f"{site}/{name}": row for site, row in zip(sorted(scans.keys() & results), rows, strict=True)}
    await asyncio.to_thread(store.save_combat, federation.run.id, Tensors.pack(reference))
    return sorted(results)


async def harmonise_latecomer(federation: Federation, store: RunStore, site: str) -> None:
    """It adjusts to the others' reference, and keeps its adjustment to itself."""
    fitted = await asyncio.to_thread(store.load_combat, federation.run.id)
    reference = {name: array for name, array in fitted.arrays().items() if "/" not in name}
    question = _with_room(reference, *combat.Adjustment._fields)
    await federation.ask({site: _task(Task.Harmonise.STAGE_ADJUSTMENT)}, question)
