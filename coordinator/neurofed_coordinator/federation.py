"""The one primitive: send a task and some tensors to sites, get back a weighted mean and a few scalars."""

import asyncio
import math
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from neurofed_common.arms import POOL, SUMMED, arms_of
from neurofed_common.errors import NeuroFedError, SiteError
from neurofed_common.files import empty_folder
from neurofed_common.fixed_point import masked_layout
from neurofed_common.plan import parse_plan
from neurofed_common.steps import codec_for, is_masked
from neurofed_common.tensors import Array, Layout, TensorError, Tensors
from neurofed_common.v1.run_pb2 import Run
from neurofed_common.v1.task_pb2 import FAILURE_KEY_LOST, Failure, Masking, Result, Task
from neurofed_coordinator import secure_sum
from neurofed_coordinator.average import weighted_mean
from neurofed_coordinator.plausible import require_plausible
from neurofed_coordinator.sites import Sites
from neurofed_coordinator.step import Quorum, Shortcut, Step, Wanted

Tasks = Mapping[str, Task]
Results = dict[str, Result]

_KEY_ATTEMPTS = 3


class Update(NamedTuple):
    """One site's tensors, checked, in a file."""

    path: Path
    weight: int
    result: Result


Fold = Callable[[Layout, Sequence[Update]], Tensors]  # the updates are in the order of the sites' names


def _average(layout: Layout, updates: Sequence[Update]) -> Tensors:
    return weighted_mean(layout, [(update.path, update.weight) for update in updates])


class Federation:
    """The sites of one run. Workflows are written against `ask` and `mean`, and know nothing of the wire.

    With `min_sites`, a site may be missing from the results, and `absences` says why. With secure aggregation,
    a site's result has only what it says in the open, and the figures are under the name SUMMED.
    """

    def __init__(self, run: Run, sites: Sites, spools: Path) -> None:
        self.run = run
        self.plan = parse_plan(run.plan)
        self.members = [*run.sites, *([POOL] if "pooled" in self.plan.compare else [])]
        self.absences: dict[str, Failure.ValueType] = {}  # the latest reason for each site that has been left out
        self.advanced_at = time.time()  # when the run started, resumed or last finished a round
        self.steps: list[Step] = []  # more than one only while a latecomer prepares
        self._arms = arms_of(self.plan)
        self._sites = sites
        self._spools = spools
        self._shortcut: Shortcut | None = None

    def step_for(self, site: str) -> Step | None:
        return next((step for step in self.steps if site in step.waiting_for), None)

    async def ask(self, tasks: Tasks, model: Tensors | None) -> Results:
        """The scalars of each site that has a task."""
        if is_masked(self.plan, next(iter(tasks.values()))):
            return (await self._masked(tasks, model, tensors=False))[1]
        return (await self._complete(tasks, model, Wanted())).results

    async def mean(
        self, tasks: Tasks, model: Tensors | None, weights: Mapping[str, int], fold: Fold = _average
    ) -> tuple[Tensors, Results]:
        """The weighted mean of the tensors from the sites in `weights`, and the scalars of all that have a task.

        Under masks each site weighs itself, and there is nothing to `fold` but the sum.
        """
        task = next(iter(tasks.values()))
        if is_masked(self.plan, task):
            mean, results = await self._masked(tasks, model, tensors=True)
            assert mean
        elif model and task.HasField("train") and (codec := codec_for(self.plan, model.layout)):
            files = {site: self._spools / f"expanded-{index}" for index, site in enumerate(sorted(weights))}

            def expand(site: str, changes: Tensors) -> None:
                self._check(site, tasks[site], model, update := codec.decode(model, changes))
                files[site].write_bytes(update.payload.data)

            results = (await self._complete(tasks, model, Wanted(weights, codec.layout, expand))).results
            updates = [Update(file, weights[site], results[site]) for site, file in files.items() if site in results]
            mean = await asyncio.to_thread(fold, model.layout, updates)
        else:
            layout = model.layout if model and not task.HasField("initialise") else None
            wanted = Wanted(weights, layout, lambda site, update: self._check(site, tasks[site], model, update))
            results = (step := await self._complete(tasks, model, wanted)).results
            senders = sorted(weights.keys() & results.keys())
            layout = step.update(senders[0]).layout
            if other := next((site for site in senders if step.update(site).layout != layout), None):
                raise NeuroFedError(f'Sites "{senders[0]}" and "{other}" build different networks. Upgrade them alike.')
            updates = [Update(step.update(site).path, weights[site], results[site]) for site in senders]
            mean = await asyncio.to_thread(fold, layout, updates)
        await asyncio.to_thread(empty_folder, self._spools)
        return mean, results

    def as_sent(self, before: Tensors, model: Tensors, residual: Array | None) -> tuple[Tensors, Array | None]:
        """The model as the sites will get it, and what compression has left out of it so far."""
        if not (codec := codec_for(self.plan, model.layout)):
            return model, None
        changes, residual = codec.encode(before, model, residual)
        rounded = codec.decode(before, changes)
        self._shortcut = Shortcut(before.digest, rounded.digest, changes)
        return rounded, residual

    def _check(self, site: str, task: Task, model: Tensors | None, update: Tensors) -> None:
        if not (model and task.HasField("train")):
            return update.require_finite()
        cohorts = [self.run.cohorts[site]] if site in self.run.cohorts else self.run.cohorts.values()
        # With resamples a site trains on validation people too, of whom it may have too few to count.
        scans = sum(2 * cohort.train.scans + cohort.validation.scans for cohort in cohorts)
        parameters = set(self.run.fits[task.arm].parameters)
        return require_plausible(self._arms[task.arm].plan, task, scans, parameters, model, update)

    async def _masked(self, tasks: Tasks, model: Tensors | None, tensors: bool) -> tuple[Tensors | None, Results]:
        for _ in range(_KEY_ATTEMPTS - 1):
            try:
                return await self._try_masked(tasks, model, tensors)
            except SiteError as error:
                if error.code != FAILURE_KEY_LOST:  # as in a power cut. With new keys, the masks are new too
                    raise
        return await self._try_masked(tasks, model, tensors)

    async def _try_masked(self, tasks: Tasks, model: Tensors | None, tensors: bool) -> tuple[Tensors | None, Results]:
        task, results = next(iter(tasks.values())), (await self._complete(tasks, model, Wanted())).results
        keys = [results[site].key for site in self.run.sites]

        async def again(wanted: Wanted, peaks: Sequence[float] = ()) -> Step:
            asked = {site: Task() for site in tasks}
            for site, own in asked.items():
                own.CopyFrom(tasks[site])
                own.masking.CopyFrom(Masking(keys=keys, peaks=peaks, worth=self.run.scan_worth.get(site, 1)))
            return await self._complete(asked, model, wanted)

        count = len(model.layout.specs) if model and tensors else 0
        results[SUMMED], rest = secure_sum.open_figures(self.plan, task, count, (await again(Wanted())).results)
        if not (model and tensors):
            return None, results
        weight, *peaks = rest
        step = await again(Wanted(tasks, masked_layout(model.layout), lambda *_: None), peaks)
        uploads = [step.update(site).path for site in tasks]
        mean = await asyncio.to_thread(secure_sum.open_mean, model, uploads, weight, peaks)
        try:
            self._check(SUMMED, task, model, mean)
        except TensorError as error:
            raise NeuroFedError(
                f"The sum of the sites' updates was refused: {error}. Masks hide whose it was. "
                "The model is as it was before."
            ) from None
        return mean, results

    def _quorum(self, tasks: Tasks, wanted: Wanted) -> Quorum:
        kind, plan = next(iter(tasks.values())).WhichOneof("kind"), self.plan
        if not plan.min_sites or (len(tasks) == 1 and kind != "validate"):
            return Quorum(len(tasks), tasks)
        among = wanted.senders or [site for site in tasks if kind == "test" or site not in plan.test_sites]
        needed = 0 if kind == "validate" else min(plan.min_sites, len(among))
        # A first run may spend hours on preprocessing.
        deadline = None if kind in ("survey", "prepare", "initialise") else plan.round_deadline
        return Quorum(needed, among, deadline or math.inf)

    async def _complete(self, tasks: Tasks, model: Tensors | None, wanted: Wanted) -> Step:
        quorum = self._quorum(tasks, wanted)
        step = Step(self.run, self.plan, tasks, model, wanted, quorum, self._sites, self._spools, self._shortcut)
        self.steps.append(step)
        self._sites.wake(tasks)
        try:
            await step.finished()
        finally:
            self.steps.remove(step)
            self.absences |= step.troubles
        return step
