"""A run's tasks, done on this site's scans."""

import logging
from collections.abc import Sequence
from pathlib import Path

import torch

from neurofed_common.allocator import tune_for_training
from neurofed_common.errors import SiteError
from neurofed_common.tensors import TensorError, Tensors
from neurofed_common.v1 import node_pb2, task_pb2
from neurofed_common.v1.task_pb2 import LabelScale, Result
from neurofed_common.weights import load_weights, save_weights
from neurofed_node import release
from neurofed_node.datasets.cohort import Cohort, Example, frozen_cohort
from neurofed_node.datasets.splits import Part
from neurofed_node.settings import SiteSettings
from neurofed_node.training.precision import Compute
from neurofed_node.training.trainer import Trainer
from neurofed_node.worker.gpu import read_gpu
from neurofed_node.worker.job import Job

log = logging.getLogger(__name__)


class Site:
    """Keeps the cohort and the network warm. A worker process serves one run, so neither goes stale."""

    def __init__(self, settings: SiteSettings) -> None:
        tune_for_training()
        if settings.threads:
            torch.set_num_threads(settings.threads)
        compute = Compute.best()
        log.info("Ready to train on %s.", compute)
        self._on_gpu = compute.on_gpu
        self._settings = settings
        self._warm: tuple[Cohort, Trainer] | None = None
        self._moments_round = 0

    def gauges(self) -> node_pb2.Heartbeat:
        if not self._on_gpu:
            return node_pb2.Heartbeat(device=node_pb2.DEVICE_CPU)
        return node_pb2.Heartbeat(device=node_pb2.DEVICE_CUDA, gpu=read_gpu())

    def perform(self, job: Job) -> tuple[Result, Tensors | None]:
        try:
            return self._perform(job)
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or "allocate memory" in str(error):
                raise MemoryError(str(error)) from error
            raise

    def _perform(self, job: Job) -> tuple[Result, Tensors | None]:
        if not self._warm:
            threads = torch.get_num_threads()
            cohort = frozen_cohort(job.folder / "cohort.json", self._settings, job.plan, threads, job.progress)
            self._warm = cohort, Trainer(job.plan)
        cohort, trainer = self._warm
        if job.model:
            try:
                trainer.load(job.model)
            except TensorError as error:
                raise SiteError(task_pb2.FAILURE_MODEL_MISMATCH, f"The model does not fit: {error}.") from None

        def score(part: Part, scale: LabelScale) -> Result:
            if not (examples := cohort.part(part)):
                return Result()
            outputs = trainer.predict(self._volumes(examples), job.progress)
            return Result(score=release.score(examples, outputs, scale, self._settings.min_subjects))

        match job.task.WhichOneof("kind"):
            case "prepare":
                return Result(cohort=release.describe(cohort, self._settings.min_subjects)), None
            case "initialise":  # from the seed alone: a trained network leaves only as the answer to Train
                return Result(), (Trainer(job.plan) if self._moments_round else trainer).weights()
            case "train" if job.model:
                return self._train(job, cohort.part("train"), trainer), trainer.weights()
            case "validate" if job.model:
                return score("validation", job.task.validate.scale), None
            case "test" if job.model:
                return score("test", job.task.test.scale), None
        raise SiteError(task_pb2.FAILURE_PLAN_NOT_UNDERSTOOD, "The task is unknown to this release. Upgrade NeuroFed.")

    def _volumes(self, examples: Sequence[Example]) -> list[Path]:
        return [self._settings.state / example.volume for example in examples]

    def _train(self, job: Job, examples: Sequence[Example], trainer: Trainer) -> Result:
        task = job.task.train
        before, after = (job.folder / f"moments-{number}.safetensors" for number in (task.round - 1, task.round))
        if self._moments_round != task.round - 1:
            try:
                trainer.load_moments(load_weights(before)[0])
            except (FileNotFoundError, TensorError):
                log.warning("The optimiser's state from round %d is lost, so it starts afresh.", task.round - 1)
        targets = [(example.label - task.scale.mean) / task.scale.sd for example in examples]
        loss = trainer.train(self._volumes(examples), targets, task.round, task.learning_rate, job.progress)
        self._moments_round = task.round
        # The earlier file stays, in case this process dies before its answer is recorded.
        for stale in set(job.folder.glob("moments-*")) - {before}:
            stale.unlink()
        save_weights(after, trainer.moments(), sync=False)
        training = release.training(examples, loss, task.scale)
        log.info(
            "Trained round %d on %d scans, with an error of %g.",
            task.round,
            training.scans,
            training.mae,
            extra={"round": task.round},
        )
        return Result(training=training)
