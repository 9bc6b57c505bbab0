"""One of a run's models at this site: its first weights, its rounds, and its scores."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from neurofed_common import extras, scores
from neurofed_common.arms import arms_of
from neurofed_common.errors import SiteError
from neurofed_common.files import replacing
from neurofed_common.model_card import MODEL_FILE, ModelCard
from neurofed_common.tensors import TensorError, Tensors
from neurofed_common.v1.task_pb2 import FAILURE_MODEL_MISMATCH, FAILURE_ROUND_TOO_SMALL, LabelScale, Result
from neurofed_common.weights import load_weights, save_weights
from neurofed_node import outputs, release
from neurofed_node.datasets.cohort import Cohort, Example, people_in
from neurofed_node.outputs import Floats
from neurofed_node.settings import SiteSettings
from neurofed_node.stewardship.budget import Budget
from neurofed_node.stewardship.policy import Policy
from neurofed_node.training.learner import Learner, build_learner
from neurofed_node.training.resamples import train_through_resamples
from neurofed_node.training.ridge import Ridge
from neurofed_node.worker import harmoniser
from neurofed_node.worker.job import Job
from neurofed_node.worker.site_strategy import SiteStrategy

if TYPE_CHECKING:
    from neurofed_node.training.trainer import Trainer

log = logging.getLogger(__name__)

_SPREADS = {"age": 15, "sex": 0.5}  # about, so that one penalty suits both


def _on_demographics(job: Job, cohort: Cohort) -> Ridge:
    """Where one is unknown, the site's mean stands in."""
    table = np.array([example.demographics[: len(job.plan.age_and_sex)] for example in cohort.examples], float)
    means = np.nansum(table, 0) / np.isfinite(table).sum(0).clip(1)
    table = np.where(np.isnan(table), means, table) / [_SPREADS[column.name] for column in job.plan.age_and_sex]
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
            self._trainer.halvings, self._trainer.admit = job.halvings, self._require_enough_people
        if self._plan.harmonise and self._arm.kind != "demographics":
            self._learner.substitute(harmoniser.harmonised(job, cohort, site))
        self._strategy = SiteStrategy(self._plan, self._trainer, job.folder, self.index) if self._trainer else None
        self._moments_round: int | None = 0  # None while they belong to no finished round
        if self._plan.transfer == "shallow" and not job.task.HasField("initialise"):
            self._learner.start_from(load_weights(self._frozen).tensors, keep_head=False)

    def _require_enough_people(self, scans: set[Path]) -> None:
        if (people := people_in(e for e in self._cohort.examples if e.tensor in scans)) < self._site.min_subjects:
            raise SiteError(FAILURE_ROUND_TOO_SMALL, f"Refused a round whose steps would reach only {people} people.")

    def initialise(self, job: Job) -> tuple[Result, Tensors]:
        if job.model:
            self._learner.start_from(job.model, job.task.initialise.keep_head)
            if self._plan.transfer == "shallow":
                save_weights(self._frozen, job.model)
        weights = self._strategy.first_weights() if self._strategy else self._learner.weights()
        trained = self._trainer.parameters() if self._trainer else {}
        return Result(parameters=[i for i, spec in enumerate(weights.layout.specs) if spec.name in trained]), weights

    def _scales(self, job: Job) -> Sequence[LabelScale]:
        """Where labels are centred at the site, the guess that the model must beat is the site's mean too."""
        if self._plan.training.centre_labels != "site":
            return job.task.scales
        own = release.describe(self._cohort, self._plan, self._site.min_subjects).labels
        scales = scores.centred(job.task.scales, own)
        for scale, summary in zip(scales, own, strict=True):
            if summary.count.scans:
                scale.mean = summary.mean
        return scales

    def _load(self, model: Tensors, after_round: int) -> None:
        try:
            self._learner.load(self._strategy.own_model(model, after_round) if self._strategy else model)
        except TensorError as error:
            raise SiteError(FAILURE_MODEL_MISMATCH, f"The model does not fit: {error}.") from None

    def train(self, job: Job, model: Tensors) -> tuple[Result, Tensors]:
        task, scales, plan, result = job.task.train, self._scales(job), self._plan, Result()
        self._load(model, task.round - 1)
        self._recall_moments(task.round)
        examples = self._cohort.part("train")
        inputs = [example.tensor for example in examples]
        targets = outputs.targets([example.labels for example in examples], scales)
        starting_loss = self._strategy.begin(model, task.round, inputs, targets) if self._strategy else 0
        if plan.training.resamples:
            examples = self._cohort.part("train", "validation")
            losses, errors = train_through_resamples(self._learner, plan, examples, task, scales, job.progress)
            result.scores.CopyFrom(release.resampled(examples, errors, scales, self._site.min_subjects))
        else:
            losses = self._learner.train(inputs, targets, task.round, task.learning_rate, job.progress)
        self._keep_moments(task.round)
        result.training.CopyFrom(release.training(len(self._cohort.part("train")), losses, plan, scales))
        result.training.starting_loss = release.rounded(starting_loss, 0.1)
        result.epsilon = getattr(self._learner, "epsilon", 0)
        outcome = f"an ε of {result.epsilon:.3g}" if result.epsilon else f"an error of {result.training.error:g}"
        log.info(
            "Trained round %d on %d scans, with %s.", task.round, len(examples), outcome, extra={"round": task.round}
        )
        return result, self._strategy.finish(model, task) if self._strategy else self._learner.weights()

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

    def _predict(self, job: Job, examples: Sequence[Example], scales: Sequence[LabelScale]) -> list[Floats]:
        raw = self._learner.predict([example.tensor for example in examples], job.progress)
        return outputs.predictions(raw, self._plan.labels, scales)

    def validate(self, job: Job, model: Tensors) -> Result:
        if not (examples := self._cohort.part("validation")):
            return Result()
        self._load(model, job.task.validate.round)
        predicted = self._predict(job, examples, scales := self._scales(job))
        return Result(scores=release.scores(examples, predicted, scales, self._site.min_subjects))

    def test(self, job: Job, model: Tensors) -> Result:
        """Also writes the site's own report, which stays here."""
        scales, report = self._scales(job), self._site.report_folder(job.run_id)
        self._load(model, job.task.test.round)
        if self._arm.kind == "fine-tuned":
            self._keep_model(job, scales, report / "fine-tuned")
        elif self._plan.training.batch_norm == "local" and self._cohort.part("train"):
            self._keep_model(job, scales, report / "own-model")
        if examples := self._cohort.part("test"):
            with replacing(self._folder / f"test-{self.index}.npz") as draft:
                np.savez(draft, *self._predict(job, examples, scales))
        files = {arm.name: self._folder / f"test-{index}.npz" for index, arm in enumerate(self._arms)}
        by_arm = {name: list(np.load(file).values()) for name, file in files.items() if file.exists()}
        if not self._site.in_series:
            from neurofed_node.report.site_report import write_site_report  # matplotlib is slow to import

            write_site_report(report, job.run_id, job.plan, self._cohort, by_arm)
        if not examples:
            return Result()
        own, rivals = by_arm[self._arm.name], by_arm.get("federated") if self.index else None
        return Result(scores=release.scores(examples, own, scales, self._site.min_subjects, rivals=rivals, final=True))

    def _keep_model(self, job: Job, scales: Sequence[LabelScale], folder: Path) -> None:
        whole = self._learner.weights()
        if self._plan.transfer == "shallow":
            whole = extras.without(load_weights(self._frozen).tensors).overlaid(whole)
        if self._plan.harmonise:
            whole = extras.joined(
                whole, extras.COMBAT, load_weights(self._folder / harmoniser.OWN_FILE).tensors.arrays()
            )
        facts: dict[str, Any] = {"preprocessing": self._cohort.prepared, "split_seed": self._site.split_seed}
        card = ModelCard.of(job.plan, scales, run=job.run_id, synthetic=self._cohort.synthetic, own=True, **facts)
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(exist_ok=True)
        save_weights(folder / MODEL_FILE, whole, card.notes)
