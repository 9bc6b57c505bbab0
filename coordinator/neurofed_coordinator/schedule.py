"""Decisions between rounds. Each follows from the plan and the history alone, so a restart repeats it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from blake3 import blake3

from neurofed_common import scores
from neurofed_common.arms import Arm
from neurofed_common.plan import Plan
from neurofed_common.v1.run_pb2 import Round
from neurofed_common.v1.task_pb2 import LabelScale, Scores

WARMUP_SHARE = 0.05


@dataclass(frozen=True)
class Progress:
    """What the validation errors so far mean for the rounds to come."""

    plan: Plan
    rounds: int = 0
    best_round: int = 0
    best_error: float = math.inf
    plateaus: int = 0

    def after(self, error: float | None) -> Self:
        """One round on. When no site releases a validation error, the latest model counts as the best."""
        number = self.rounds + 1
        if error is None or error < self.best_error:
            return type(self)(self.plan, number, number, math.inf if error is None else error, self.plateaus)
        on_plateau = (number - self.best_round) % self.plan.training.plateau_rounds == 0
        return type(self)(self.plan, number, self.best_round, self.best_error, self.plateaus + on_plateau)

    @property
    def finished(self) -> bool:
        waited = self.rounds - max(self.best_round, self.plan.frozen_from - 1)  # FixBN must get to its second half
        return self.rounds >= self.plan.rounds or waited >= self.plan.training.patience

    @property
    def learning_rate(self) -> float:
        """For the next round."""
        recipe, rounds = self.plan.training, self.plan.rounds
        match recipe.schedule:
            case "constant":
                return recipe.learning_rate
            case "plateau":
                return recipe.learning_rate * recipe.plateau_factor**self.plateaus
            case "cosine":
                warmup = int(WARMUP_SHARE * rounds)
                if self.rounds < warmup:
                    return recipe.learning_rate * (self.rounds + 1) / (warmup + 1)
                return recipe.learning_rate * (1 + math.cos(math.pi * (self.rounds - warmup) / (rounds - warmup))) / 2


class Schedule:
    """One arm's progress. With resamples, each site's rate follows the errors of its own models."""

    def __init__(self, arm: Arm, scales: Sequence[LabelScale]) -> None:
        self.arm, self._scales = arm, scales
        self.progress = Progress(arm.plan)
        self._latest: dict[str, Scores] = {}
        self._own = dict.fromkeys(arm.trainers if arm.plan.training.resamples else (), self.progress)

    def record(self, finished: Round) -> None:
        """A site that was left out counts with its last scores, or losing the hardest site would look like progress."""
        if finished.validation.keys() - self._latest.keys():  # errors without the newcomer are no yardstick
            self.progress = replace(self.progress, best_error=math.inf)
        self._latest |= finished.validation
        finished = Round(validation=self._latest, judges=finished.judges)

        def error(site: str | None) -> float | None:
            return scores.value(scores.validation_error(finished, self._scales, site))

        self.progress = self.progress.after(error(None))
        self._own = {site: progress.after(error(site)) for site, progress in self._own.items()}

    @property
    def finished(self) -> bool:
        return self.progress.finished

    def learning_rates(self) -> dict[str, float]:
        return {site: self._own.get(site, self.progress).learning_rate for site in self.arm.trainers}

    def averaged_sites(self) -> list[str]:
        """Drawn from the plan's seed and the round."""
        plan, sites = self.arm.plan, self.arm.trainers
        drawn = sorted(sites, key=lambda site: blake3(f"{plan.seed} {self.progress.rounds} {site}".encode()).digest())
        return sorted(drawn[: max(1, round(plan.training.averaged_share * len(sites)))])
