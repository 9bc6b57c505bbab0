"""A run's tasks, done on this site's scans."""

import logging

from neurofed_common.allocator import tune_for_training
from neurofed_common.errors import SiteError
from neurofed_common.plan_parts import Connectomes
from neurofed_common.tensors import Tensors
from neurofed_common.v1 import node_pb2, task_pb2
from neurofed_common.v1.task_pb2 import Result
from neurofed_node import machine, release
from neurofed_node.datasets.cohort import Cohort, people_in
from neurofed_node.inputs.connectomes import atlases_in
from neurofed_node.recruitment import frozen_cohort, usable_dataset
from neurofed_node.settings import SiteSettings
from neurofed_node.stewardship.policy import Policy
from neurofed_node.worker.arm import ArmAtSite
from neurofed_node.worker.harmoniser import Harmoniser
from neurofed_node.worker.job import Job

log = logging.getLogger(__name__)

# From torch's CUDA and CPU allocators, cuDNN and cuBLAS, and C++.
_NO_MEMORY = "out of memory", "allocate memory", "ALLOC_FAILED", "ALLOCATION_FAILED", "bad_alloc"


class Site:
    """Keeps the cohort and the present arm's model warm."""

    def __init__(self, settings: SiteSettings) -> None:
        tune_for_training()
        self._settings, self._threads = settings, settings.threads or machine.cores()
        self._cohort: Cohort | None = None
        self._arm: ArmAtSite | None = None
        self._harmoniser: Harmoniser | None = None
        self._run_id = ""
        self._on_gpu = False
        if not settings.lazy_torch:
            self._start_torch()

    def _start_torch(self) -> None:
        import torch

        from neurofed_node.training.precision import Compute

        if self._settings.threads:
            torch.set_num_threads(self._settings.threads)
        log.info("Ready to train on %s.", compute := Compute.best())
        self._on_gpu = compute.on_gpu

    def gauges(self) -> node_pb2.Heartbeat:
        if not self._on_gpu:
            return node_pb2.Heartbeat(device=node_pb2.DEVICE_CPU)
        from neurofed_node.worker.gpu import read_gpu

        return node_pb2.Heartbeat(device=node_pb2.DEVICE_CUDA, gpu=read_gpu())

    def perform(self, job: Job) -> tuple[Result, Tensors | None]:
        try:
            return self._perform(job)
        except RuntimeError as error:
            if any(sign in str(error) for sign in _NO_MEMORY):
                raise MemoryError(str(error)) from error
            raise

    def _perform(self, job: Job) -> tuple[Result, Tensors | None]:
        task, site = job.task, self._settings
        if task.HasField("survey") and isinstance(job.plan.input, Connectomes):
            return Result(atlases=atlases_in(usable_dataset(site), job.plan.input, site.min_subjects)), None
        if not self._cohort or job.run_id != self._run_id:
            self._cohort, self._arm, self._run_id = frozen_cohort(site, job, self._threads), None, job.run_id
            self._harmoniser = None
        if site.policy:
            Policy.load(site.policy).require_enough(people_in(self._cohort.examples))
        if task.HasField("prepare"):
            return Result(cohort=release.describe(self._cohort, job.plan, site.min_subjects)), None
        if task.HasField("harmonise") and job.plan.harmonise:
            self._harmoniser = self._harmoniser or Harmoniser(job, self._cohort, site)
            return Result(), self._harmoniser.answer(job)
        self._harmoniser = None
        # First weights come from the seed alone: a trained network leaves only as the answer to Train.
        if task.HasField("initialise") or not self._arm or self._arm.index != task.arm:
            self._arm = None  # first, so that two are not on the GPU at once
            self._arm = ArmAtSite(job, self._cohort, site)
        match task.WhichOneof("kind"):
            case "initialise":
                return self._arm.initialise(job)
            case "train" if job.model:
                return self._arm.train(job, job.model)
            case "validate" if job.model:
                return self._arm.validate(job, job.model), None
            case "test" if job.model:
                return self._arm.test(job, job.model), None
        raise SiteError(task_pb2.FAILURE_PLAN_NOT_UNDERSTOOD, "The task is unknown to this release. Upgrade NeuroFed.")
