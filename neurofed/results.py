"""A run's outcome, as `result.json` holds it and the Python API returns it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel

from neurofed import statistics
from neurofed_common import scores
from neurofed_common.arms import SUMMED, arms_of
from neurofed_common.errors import cause
from neurofed_common.plan import Plan, parse_plan
from neurofed_common.plan_parts import Label
from neurofed_common.preprocessing import Prepared
from neurofed_common.runs import is_synthetic, status_word
from neurofed_common.v1.run_pb2 import Round, Run
from neurofed_common.v1.task_pb2 import Count, Score, Scores

Figure = Annotated[float, AfterValidator(lambda value: float(f"{value:.5g}"))]
Ratio = Annotated[float, AfterValidator(lambda value: round(value, 3))]
Chance = Annotated[float, AfterValidator(lambda value: float(f"{value:.2g}"))]


class Size(BaseModel):
    people: int
    scans: int

    @classmethod
    def of(cls, count: Count) -> Self | None:
        return cls(people=count.people, scans=count.scans) if count.scans else None


class Bias(BaseModel):
    """The gap is the prediction less the label."""

    mean: Figure
    sd: Figure
    r: Ratio | None  # with the label
    p: Chance | None

    @classmethod
    def of(cls, score: Score, corrected_by: Score | None = None) -> Self:
        gap = statistics.gap(score, corrected_by)
        r = statistics.correlation(gap.covariance, gap.variance, score.label_variance)
        return cls(mean=gap.mean, sd=math.sqrt(gap.variance), r=r, p=statistics.p_of_r(r, score.count.people))


class Difference(BaseModel):
    """This model's error less another's, on the same people."""

    mean: Figure
    interval: tuple[Figure, Figure]
    p: Chance | None


class Figures(BaseModel):
    """One label. `n` counts scans. A number has the first group of figures, and classes the second."""

    n: int
    people: int
    mae: Figure | None = None
    mae_interval: tuple[Figure, Figure] | None = None
    baseline_mae: Figure | None = None
    pearson_r: Ratio | None = None
    pearson_p: Chance | None = None
    gap: Bias | None = None
    corrected_gap: Bias | None = None

    cross_entropy: Figure | None = None
    auc_n: int | None = None  # the scans that the next three cover: a site with a small class withholds them
    auc: Ratio | None = None
    balanced_accuracy: Ratio | None = None
    recall: dict[str, Ratio] | None = None

    difference: Difference | None = None  # from the baseline, or for a comparison from the federated model

    @property
    def error(self) -> float:
        return self.mae or self.cross_entropy or 0

    @classmethod
    def of(cls, label: Label, score: Score | None, validation: Score | None, rival_error: float | None) -> Self | None:
        if score is None:
            return None
        people, figures = score.count.people, dict[str, Any]()
        if rival_error is not None:
            spread = score.error - rival_error, score.difference_variance, people
            figures["difference"] = Difference(
                mean=spread[0], interval=statistics.interval(*spread), p=statistics.p_of_mean(*spread)
            )
        if label.classes:
            figures |= _of_classes(label, score)
        else:
            figures |= {
                "mae": score.error,
                "mae_interval": statistics.interval(score.error, score.error_variance, people),
                "baseline_mae": score.baseline_error,
                "pearson_r": (r := statistics.pearson_r(score)),
                "pearson_p": statistics.p_of_r(r, people),
                "gap": Bias.of(score),
                "corrected_gap": Bias.of(score, validation) if validation and validation.label_variance else None,
            }
        return cls(n=score.count.scans, people=people, **figures)


def _of_classes(label: Label, score: Score) -> dict[str, Any]:
    present = {name: one for name, one in zip(label.class_names, score.classes, strict=False) if one.scans}
    figures: dict[str, Any] = {
        "cross_entropy": score.error,
        "recall": {n: c.recall for n, c in present.items()} or None,
    }
    if len(present) > 1:
        figures["auc_n"] = sum(one.scans for one in present.values())
        figures["auc"] = sum(one.auc for one in present.values()) / len(present)
        figures["balanced_accuracy"] = sum(one.recall for one in present.values()) / len(present)
    return figures


class Tested(BaseModel):
    """None where too few people would be covered."""

    test: Figures | None  # of the first label
    labels: dict[str, Figures | None]


class Parts(BaseModel):
    """None where a part has too few people for the site to say anything of it."""

    train: Size | None
    validation: Size | None
    test: Size | None


class SiteResult(Tested):
    synthetic: bool
    held_out: bool
    cohort: Parts


class Absence(BaseModel):
    """A site that the run went on without, for one reason."""

    site: str
    reason: str
    rounds: list[int]  # of the federated model
    test: bool


class Protections(BaseModel):
    secure_aggregation: bool
    epsilon: dict[str, Ratio]  # spent in this run, by site
    delta: float | None


class Comparison(Tested):
    rounds: int
    best_round: int
    sites: dict[str, Tested]


class Traffic(BaseModel):
    bytes_up: int
    bytes_down: int


class RunResult(Tested):
    format: int = 1
    neurofed: str
    run: str
    name: str
    status: str
    error: str | None
    synthetic: bool
    rounds: int
    best_round: int
    split_seed: int | None  # in a local federation
    preprocessing: Prepared | None
    sites: dict[str, SiteResult]
    comparisons: dict[str, Comparison]
    traffic: Traffic
    absences: list[Absence] = []
    privacy: Protections | None = None
    audit_heads: dict[str, str] = {}  # each site's log, as of its last answer


class _Arm:
    def __init__(self, plan: Plan, run: Run, index: int, rounds: Iterable[Round]) -> None:
        self._labels, self._index, self._federated, self.fit = plan.labels, index, run.fits[0].tests, run.fits[index]
        best = (past for past in rounds if (past.arm, past.number) == (index, self.fit.best_round))
        self._validation: Mapping[str, Scores] = next(best, Round()).validation

    def tested(self, sites: Iterable[str]) -> dict[str, Any]:
        sites, figures = list(sites), {}
        for index, label in enumerate(self._labels):

            def over(released: Mapping[str, Scores], names: Iterable[str], index: int = index) -> Score | None:
                return scores.pooled(released[site].labels[index] for site in names if site in released)

            score, federated = over(self.fit.tests, sites), over(self._federated, sites)
            rival = None if not score or not federated else federated.error if self._index else score.baseline_error
            figures[label.name] = Figures.of(label, score, over(self._validation, self._validation), rival)
        return {"test": figures[self._labels[0].name], "labels": figures}


def _absences(run: Run, rounds: Sequence[Round]) -> list[Absence]:
    untested = set(run.fits[0].untested.items())
    missed: dict[tuple[str, Any], list[int]] = {key: [] for key in untested}
    for finished in rounds:
        for key in finished.absent.items() if not finished.arm else ():
            missed.setdefault(key, []).append(finished.number)
    return [
        Absence(site=site, reason=cause(why), rounds=numbers, test=(site, why) in untested)
        for (site, why), numbers in sorted(missed.items())
    ]


def _protections(plan: Plan, rounds: Sequence[Round]) -> Protections | None:
    privacy, spent = plan.privacy, {site: epsilon for past in rounds for site, epsilon in sorted(past.epsilon.items())}
    if not (privacy.secure_aggregation or privacy.epsilon):
        return None
    delta = privacy.delta if privacy.epsilon else None
    return Protections(secure_aggregation=privacy.secure_aggregation, epsilon=spent, delta=delta)


def summarise(run: Run, rounds: Sequence[Round]) -> RunResult:
    plan, comparisons = parse_plan(run.plan), {}
    for index, arm in list(enumerate(arms_of(plan)))[1:]:
        if (other := _Arm(plan, run, index, rounds)).fit.tested:
            comparisons[arm.name] = Comparison(
                rounds=other.fit.finished_rounds,
                best_round=other.fit.best_round,
                sites={site: Tested(**other.tested([site])) for site in arm.testers},
                **other.tested([*arm.testers, SUMMED]),
            )
    federated = _Arm(plan, run, 0, rounds)
    return RunResult(
        neurofed=version("neurofed"),
        run=run.id,
        name=run.name,
        status=status_word(run),
        error=run.error or None,
        synthetic=is_synthetic(run),
        rounds=federated.fit.finished_rounds,
        best_round=federated.fit.best_round,
        split_seed=run.split_seed if run.HasField("split_seed") else None,
        preprocessing=next((Prepared.of(cohort.preprocessing) for cohort in run.cohorts.values()), None),
        sites={
            site: SiteResult(
                synthetic=cohort.synthetic,
                held_out=site in plan.test_sites,
                cohort=Parts(
                    train=Size.of(cohort.train), validation=Size.of(cohort.validation), test=Size.of(cohort.test)
                ),
                **federated.tested([site]),
            )
            for site, cohort in sorted(run.cohorts.items())
        },
        comparisons=comparisons,
        traffic=Traffic(bytes_up=run.bytes_up, bytes_down=run.bytes_down),
        absences=_absences(run, rounds),
        privacy=_protections(plan, rounds),
        audit_heads=dict(sorted(run.audit_heads.items())),
        **federated.tested([*run.sites, SUMMED]),
    )
