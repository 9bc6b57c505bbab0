"""The one primitive: send a task and some tensors to sites, get back a weighted mean and a few scalars."""

import asyncio
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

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
        self.step: Step | None = None
        self.advanced_at = time.time()  # when the run started, resumed or last finished a round
        self._sites = sites
        self._spools = spools

    async def ask(self, task: Task, model: Tensors | None = None) -> dict[str, Result]:
        """Every site's scalars."""
        return (await self._complete(task, model, self.run.sites, None)).results

    async def mean(
        self, task: Task, model: Tensors | None, weights: Mapping[str, int]
    ) -> tuple[Tensors, dict[str, Result]]:
        """The weighted mean of the tensors from the sites in `weights`, and their scalars."""
        step = await self._complete(task, model, weights, self._spools)
        updates = [(step.update(site).path, weights[site]) for site in sorted(weights)]

        def fold() -> Tensors:
            mean = weighted_mean(step.update(min(weights)).layout, updates)
            for path, _ in updates:
                path.unlink(missing_ok=True)
            return mean

        return await asyncio.to_thread(fold), step.results

    async def _complete(self, task: Task, model: Tensors | None, names: Iterable[str], spools: Path | None) -> Step:
        step = self.step = Step(self.run, task, model, names, self._sites, spools)
        self._sites.wake()
        try:
            await step.finished()
        finally:
            self.step = None
        return step
