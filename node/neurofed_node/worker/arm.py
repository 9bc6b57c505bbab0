"""One of a run's models at this site: its first weights, its rounds, and its scores."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from neurofed_common.arms import arms_of
from neurofed_common.errors import SiteError
from neurofed_common.files import replacing
from neurofed_common.model_card import MODEL_FILE, ModelCard
from neurofed_common.tensors import TensorError, Tensors
from neurofed_common.v1.task_pb2 import FAILURE_MODEL_MISMATCH, Result
from neurofed_common.weights import load_weights, save_weights
from neurofed_node import outputs, release
from neurofed_node.datasets.cohort import Cohort, Example
from neurofed_node.outputs import Floats
from neurofed_node.settings import SiteSettings
from neurofed_node.stewardship.budget import Budget
from neurofed_node.stewardship.policy import Policy
from neurofed_node.training.learner import Learner, build_learner
from neurofed_node.training.resamples import train_through_resamples
from neurofed_node.training.ridge import Ridge
from neurofed_node.worker.job import Job

if TYPE_CHECKING:
    from neurofed_node.training.trainer import Trainer

log = logging.getLogger(__name__)

_SPREADS = {"age": 15, "sex": 0.5}  # about, so that one penalty suits both


def _on_demographics(job: Job, cohort: Cohort) -> Ridge:
    """Where one is unknown, the site's mean stands in."""
    table = np.array([example.demographics for example in cohort.examples], float)
    means = np.nansum(table, 0) / np.isfinite(table).sum(0).clip(1)
    table = np.where(np.isnan(table), means, table) / [_SPREADS[column.name] for column in job.plan.demographics]
    rows = dict(zip((example.tensor for example in cohort.examples), table, strict=True))
    return Ridge(job.plan.labels, table.shape[1], rows.__getitem__)


def _private(job: Job, cohort: Cohort, site: SiteSettings) -> Learner:
    from neurofed_node.training.private import PrivateTrainer

    return PrivateTrainer(
        job.plan,
        math.comb(len(cohort.prepared.regions), 2),
        {example.tensor: example.person for example in cohort.examples},
        lambda planned, steps: Budget(site.state).charge(job.run_id, planned, steps, Policy.load(site.policy)),
    )


class ArmAtSite:
    def __init__(self, job: Job, cohort: Cohort, site: SiteSettings) -> None:
        self.index, self._arms = job.task.arm, arms_of(job.plan)
        self._arm, self._cohort, self._site, self._folder = self._arms[self.index], cohort, site, job.folder
        self._plan, self._frozen = self._arm.plan, job.folder / "frozen.safetensors"
        self._learner: Learner
        if self._arm.kind == "demographics":
            self._learner = _on_demographics(job, cohort)
        elif self._plan.privacy.epsilon:
            self._learner = _private(job, cohort, site)
        else:
            self._learner = build_learner(self._plan, cohort.prepared)
        if self._trainer:
            self._trainer.halvings = job.halvings
        self._moments_round: int | None = 0  # None while they belong to no finished round
        if self._plan.transfer == "shallow" and not job.task.HasField("initialise"):
            self._learner.start_from(load_weights(self._frozen).tensors, keep_head=False)

    def initialise(self, job: Job) -> tuple[Result, Tensors]:
        if job.model:
            self._learner.start_from(job.model, job.task.initialise.keep_head)
            if self._plan.transfer == "shallow":
                save_weights(self._frozen, job.model)
        weights, trained = self._learner.weights(), self._trainer.parameter_names() if self._trainer else ()
        return Result(parameters=[i for i, spec in enumerate(weights.layout.specs) if spec.name in trained]), weights

    def _load(self, model: Tensors) -> None:
        try:
            self._learner.load(model)
        except TensorError as error:
            raise SiteError(FAILURE_MODEL_MISMATCH, f"The model does not fit: {error}.") from None

    def train(self, job: Job, model: Tensors) -> tuple[Result, Tensors]:
        task, scales, plan, result = job.task.train, job.task.scales, self._plan, Result()
        self._load(model)
        self._recall_moments(task.round)
        if plan.training.resamples:
            examples = self._cohort.part("train", "validation")
            losses, errors = train_through_resamples(self._learner, plan, examples, task, scales, job.progress)
            result.scores.CopyFrom(release.resampled(examples, errors, scales, self._site.min_subjects))
        else:
            examples = self._cohort.part("train")
            targets = outputs.targets([example.labels for example in examples], scales)
            inputs = [example.tensor for example in examples]
            losses = self._learner.train(inputs, targets, task.round, task.learning_rate, job.progress)
        self._keep_moments(task.round)
        result.training.CopyFrom(release.training(len(self._cohort.part("train")), losses, plan, scales))
        result.epsilon = getattr(self._learner, "epsilon", 0)
        outcome = f"an ε of {result.epsilon:.3g}" if result.epsilon else f"an error of {result.training.error:g}"
        log.info(
            "Trained round %d on %d scans, with %s.", task.round, len(examples), outcome, extra={"round": task.round}
        )
        return result, self._learner.weights()

    @property
    def _trainer(self) -> "Trainer | None":
        return None if isinstance(self._learner, Ridge) else cast("Trainer", self._learner)

    def _moments_file(self, number: int) -> Path:
        return self._folder / f"moments-{self.index}-{number}.safetensors"

    def _earlier_moments(self, number: int) -> Path | None:
        """The latest from before this round. The site may have missed some."""
        rounds = (int(path.stem.rpartition("-")[2]) for path in self._folder.glob(f"moments-{self.index}-*"))
        latest = max((earlier for earlier in rounds if earlier < number), default=0)
        return self._moments_file(latest) if latest else None

    def _recall_moments(self, number: int) -> None:
        held, self._moments_round = self._moments_round, None
        if not self._trainer or (held == number - 1 and self._plan.training.keep_optimiser):
            return
        self._trainer.forget_moments()
        if earlier := self._earlier_moments(number):
            try:
                self._trainer.load_moments(load_weights(earlier).tensors)
            except TensorError:
                log.warning("The optimiser's saved state is damaged, so it starts afresh.")

    def _keep_moments(self, number: int) -> None:
        if self._trainer and self._plan.training.keep_optimiser:
            self._moments_round = number
            # The earlier file stays, in case this process dies before its answer is recorded.
            for stale in set(self._folder.glob("moments-*")) - {self._earlier_moments(number)}:
                stale.unlink()
            save_weights(self._moments_file(number), self._trainer.moments(), sync=False)

    def _predict(self, job: Job, model: Tensors, examples: Sequence[Example]) -> Floats:
        self._load(model)
        return self._learner.predict([example.tensor for example in examples], job.progress)

    def validate(self, job: Job, model: Tensors) -> Result:
        if not (examples := self._cohort.part("validation")):
            return Result()
        predicted = outputs.predictions(self._predict(job, model, examples), self._plan.labels, job.task.scales)
        return Result(scores=release.scores(examples, predicted, job.task.scales, self._site.min_subjects))

    def test(self, job: Job, model: Tensors) -> Result:
        """Also writes the site's own report, which stays here."""
        scales, report = job.task.scales, self._site.report_folder(job.run_id)
        if self._arm.kind == "fine-tuned":
            self._keep_model(job, model, report / "fine-tuned")
        if examples := self._cohort.part("test"):
            with replacing(self._folder / f"test-{self.index}.npy") as draft:
                np.save(draft, self._predict(job, model, examples))
        files = {arm.name: self._folder / f"test-{index}.npy" for index, arm in enumerate(self._arms)}
        by_arm = {
            name: outputs.predictions(np.load(file), self._plan.labels, scales)
            for name, file in files.items()
            if file.exists()
        }
        if not self._site.in_series:
            from neurofed_node.report.site_report import write_site_report  # matplotlib is slow to import

            write_site_report(report, job.run_id, job.plan, self._cohort, by_arm)
        if not examples:
            return Result()
        own, rivals = by_arm[self._arm.name], by_arm.get("federated") if self.index else None
        return Result(scores=release.scores(examples, own, scales, self._site.min_subjects, rivals=rivals, final=True))

    def _keep_model(self, job: Job, model: Tensors, folder: Path) -> None:
        whole = load_weights(self._frozen).tensors.overlaid(model) if self._plan.transfer == "shallow" else model
        facts: dict[str, Any] = {"preprocessing": self._cohort.prepared, "split_seed": self._site.split_seed}
        card = ModelCard.of(job.plan, job.task.scales, run=job.run_id, synthetic=self._cohort.synthetic, **facts)
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(exist_ok=True)
        save_weights(folder / MODEL_FILE, whole, card.notes)
