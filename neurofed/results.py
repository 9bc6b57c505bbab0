"""A run's outcome, as `result.json` holds it and the Python API returns it."""

from importlib.metadata import version
from typing import Self

from pydantic import BaseModel

from neurofed_common import scores
from neurofed_common.runs import is_synthetic, status_word
from neurofed_common.v1.run_pb2 import Run
from neurofed_common.v1.task_pb2 import Count, Score


class Size(BaseModel):
    people: int
    scans: int

    @classmethod
    def of(cls, count: Count) -> Self | None:
        return cls(people=count.people, scans=count.scans) if count.scans else None


class Figures(BaseModel):
    """In the label's units. `n` counts scans. `baseline_mae` is the error of guessing the training mean."""

    n: int
    people: int
    mae: float
    baseline_mae: float
    pearson_r: float | None

    @classmethod
    def of(cls, score: Score | None) -> Self | None:
        if score is None:
            return None
        r = scores.pearson_r(score)
        return cls(
            n=score.count.scans,
            people=score.count.people,
            mae=float(f"{score.mae:.5g}"),
            baseline_mae=float(f"{score.baseline_mae:.5g}"),
            pearson_r=None if r is None else round(r, 3),
        )


class Parts(BaseModel):
    """None where a part has too few people for the site to say anything of it."""

    train: Size | None
    validation: Size | None
    test: Size | None


class SiteResult(BaseModel):
    synthetic: bool
    cohort: Parts
    test: Figures | None


class Traffic(BaseModel):
    bytes_up: int
    bytes_down: int


class RunResult(BaseModel):
    format: int = 1
    neurofed: str
    run: str
    name: str
    status: str
    error: str | None
    synthetic: bool
    rounds: int
    best_round: int
    test: Figures | None
    sites: dict[str, SiteResult]
    traffic: Traffic


def summarise(run: Run) -> RunResult:
    return RunResult(
        neurofed=version("neurofed"),
        run=run.id,
        name=run.name,
        status=status_word(run),
        error=run.error or None,
        synthetic=is_synthetic(run),
        rounds=run.finished_rounds,
        best_round=run.best_round,
        test=Figures.of(scores.pooled(run.tests.values())),
        sites={
            site: SiteResult(
                synthetic=cohort.synthetic,
                cohort=Parts(
                    train=Size.of(cohort.train), validation=Size.of(cohort.validation), test=Size.of(cohort.test)
                ),
                test=Figures.of(run.tests.get(site)),
            )
            for site, cohort in sorted(run.cohorts.items())
        },
        traffic=Traffic(bytes_up=run.bytes_up, bytes_down=run.bytes_down),
    )
