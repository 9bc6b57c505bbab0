"""The one primitive: send a task and some tensors to sites, get back a weighted mean and a few scalars."""

import asyncio
import time
from collections.abc import Collection, Mapping
from pathlib import Path

from neurofed_common.arms import POOL
from neurofed_common.plan import parse_plan
from neurofed_common.tensors import Tensors
from neurofed_common.v1.run_pb2 import Run
from neurofed_common.v1.task_pb2 import Result, Task
from neurofed_coordinator.average import weighted_mean
from neurofed_coordinator.sites import Sites
from neurofed_coordinator.step import Step


class Federation:
    """The sites of one run. Workflows are written against `ask` and `mean`, and know nothing of the wire."""

    def __init__(self, run: Run, sites: Sites, spools: Path) -> None:
        self.run = run
        self.plan = parse_plan(run.plan)
        self.members = [*run.sites, *([POOL] if "pooled" in self.plan.compare else [])]
        self.step: Step | None = None
        self.advanced_at = time.time()  # when the run started, resumed or last finished a round
        self._sites = sites
        self._spools = spools

    async def ask(self, tasks: Mapping[str, Task], model: Tensors | None) -> dict[str, Result]:
        """The scalars of each site that has a task."""
        return (await self._complete(tasks, model, ())).results

    async def mean(
        self, tasks: Mapping[str, Task], model: Tensors | None, weights: Mapping[str, int]
    ) -> tuple[Tensors, dict[str, Result]]:
        """The weighted mean of the tensors from the sites in `weights`, and the scalars of all that have a task."""
        step = await self._complete(tasks, model, weights)
        updates = [(step.update(site).path, weights[site]) for site in sorted(weights)]

        def fold() -> Tensors:
            mean = weighted_mean(step.update(min(weights)).layout, updates)
            for path, _ in updates:
                path.unlink(missing_ok=True)
            return mean

        return await asyncio.to_thread(fold), step.results

    async def _complete(self, tasks: Mapping[str, Task], model: Tensors | None, senders: Collection[str]) -> Step:
        step = self.step = Step(self.run, self.plan, tasks, model, senders, self._sites, self._spools)
        self._sites.wake()
        try:
            await step.finished()
        finally:
            self.step = None
        return step
