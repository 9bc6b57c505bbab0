"""A site's part in ComBat. What it sends are sums over its training people, in which none may stand out."""

import logging
from pathlib import Path

import numpy as np

from neurofed_common import combat
from neurofed_common.combat import Floats
from neurofed_common.errors import SiteError
from neurofed_common.files import replacing
from neurofed_common.tensors import Array, Tensors
from neurofed_common.v1.task_pb2 import FAILURE_MODEL_MISMATCH, FAILURE_QUERY_REFUSED, Task
from neurofed_common.weights import save_weights
from neurofed_node.datasets.cohort import Cohort, column_of, people_of
from neurofed_node.release import People
from neurofed_node.settings import SiteSettings
from neurofed_node.training.learner import build_learner
from neurofed_node.worker.job import Job

log = logging.getLogger(__name__)

OWN_FILE = "combat.safetensors"  # the reference and this site's adjustment, for the models that it keeps
_FILE = "harmonised.npy"  # a row for each of the cohort's scans
_LEVERAGE = 2  # times a person's share in a mean of the fewest people


def hides_everyone(values: Floats, design: Floats, people: People, min_subjects: int) -> bool:
    """Whether sums weighted by a covariate, beside the others in `design`, single nobody out.

    With one woman at a site, the women's sum would be her scan. So would a sum that leans on one very old man.
    """
    known = np.isfinite(values)
    if len(np.unique(people[known])) < min_subjects:
        return False
    distinct, counts = np.unique(values[known], return_counts=True)
    if 0 < len(np.unique(people[known & (values != distinct[counts.argmax()])])) < min_subjects:
        return False
    centred = combat.centred(design)
    centred /= np.linalg.norm(centred, axis=0).clip(1e-150)
    leverages = np.bincount(people, (centred * np.linalg.pinv(centred, 1e-10).T).sum(1) + 1 / len(people))
    return bool(leverages.max() <= _LEVERAGE / min_subjects + 1e-9)


class Harmoniser:
    def __init__(self, job: Job, cohort: Cohort, site: SiteSettings) -> None:
        plan, examples = job.plan, cohort.examples
        self._features = build_learner(plan, cohort.prepared).features([e.tensor for e in examples]).astype(float)
        training = np.array([example.part == "train" for example in examples])
        self._held_out = not training.any()  # such a site is a new one, and its labels are unseen
        self._rows = training | self._held_out
        people = people_of([example for example, used in zip(examples, self._rows, strict=True) if used])
        self._fitted, self._applied = np.empty((len(people), 0)), np.empty((len(examples), 0))
        self._withheld: list[int] = []
        for covariate in plan.covariates:
            values = column_of(examples, (plan.labels + plan.demographics).index(covariate))
            columns, is_label = combat.columns(covariate, values), covariate in plan.labels
            own = columns[self._rows]
            if self._held_out:
                own = own * np.nan if is_label else own
            elif not all(
                hides_everyone(column, np.hstack([self._fitted, own]), people, site.min_subjects)
                for column in (values[training], *own.T)
            ):
                log.warning('Too few people stand out in "%s", so ComBat has only its mean here.', covariate.name)
                own = np.broadcast_to(combat.means_of(own), own.shape)
                self._withheld += range(self._fitted.shape[1], self._fitted.shape[1] + own.shape[1])
            self._fitted = np.hstack([self._fitted, own])
            self._applied = np.hstack([self._applied, columns * np.nan if is_label else columns])
        self._hidden = [index for index, owner in enumerate(combat.owners(plan.covariates)) if owner in plan.labels]

    def answer(self, job: Job) -> Tensors:
        features, given = self._features[self._rows], job.model.arrays() if job.model else {}
        if self._held_out and job.task.harmonise.stage != Task.Harmonise.STAGE_ADJUSTMENT:
            raise SiteError(FAILURE_QUERY_REFUSED, "Refused a task: ComBat is not fitted on test people.")
        if job.task.harmonise.stage == Task.Harmonise.STAGE_COVARIATES:
            released = self._fitted.copy()
            released[:, self._withheld] = np.nan
            return Tensors.pack(combat.covariate_moments(features, released))
        reference = combat.Reference.of({"mean": features[0] * 0, "variance": features[0] * 0} | given)
        if reference.effects.slopes.shape != (self._fitted.shape[1], features.shape[1]):
            raise SiteError(FAILURE_MODEL_MISMATCH, "ComBat's reference is for other features or covariates.")
        if job.task.harmonise.stage == Task.Harmonise.STAGE_RESIDUALS:
            return Tensors.pack(given | combat.residual_moments(features, self._fitted, reference.effects))
        adjustment = combat.estimate(features, self._fitted, reference, self._hidden)
        own = {f"/{name}": array for name, array in adjustment._asdict().items()}  # of no named site
        save_weights(job.folder / OWN_FILE, Tensors.pack({n: a for n, a in given.items() if f"/{n}" not in own} | own))
        with replacing(job.folder / _FILE) as draft:
            np.save(draft, adjustment.apply(self._features, self._applied, reference.effects).astype(np.float32))
        return Tensors.pack(given if self._held_out else given | adjustment._asdict())


def harmonised(job: Job, cohort: Cohort, site: SiteSettings) -> dict[Path, Array]:
    """Each scan's features. The pool of a local federation takes those of its members."""
    rows: dict[Path, Array] = {}
    for state in site.pool or [site.state]:
        folder = state / job.folder.relative_to(site.state)
        own = Cohort.load(folder / "cohort.json", state) if site.pool else cohort
        rows |= zip((example.tensor for example in own.examples), np.load(folder / _FILE), strict=True)
    return rows
