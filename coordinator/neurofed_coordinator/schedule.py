"""Decisions between rounds. Each follows from the plan and the history alone, so a restart repeats it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from neurofed_common.plan import Plan

WARMUP_SHARE = 0.05
PLATEAU_ROUNDS = 3
PLATEAU_FACTOR = 0.5


@dataclass(frozen=True)
class Progress:
    """What the validation errors so far mean for the rounds to come."""

    rounds: int = 0
    best_round: int = 0
    best_error: float = math.inf
    plateaus: int = 0

    def after(self, error: float | None) -> Self:
        """One round on. When no site releases a validation error, the latest model counts as the best."""
        number = self.rounds + 1
        if error is None or error < self.best_error:
            return type(self)(number, number, math.inf if error is None else error, self.plateaus)
        on_plateau = (number - self.best_round) % PLATEAU_ROUNDS == 0
        return type(self)(number, self.best_round, self.best_error, self.plateaus + on_plateau)

    def finished(self, plan: Plan) -> bool:
        return self.rounds >= plan.rounds or self.rounds - self.best_round >= plan.training.patience

    def learning_rate(self, plan: Plan) -> float:
        """For the next round."""
        peak = plan.training.learning_rate
        match plan.training.schedule:
            case "constant":
                return peak
            case "plateau":
                return peak * PLATEAU_FACTOR**self.plateaus
            case "cosine":
                warmup = int(WARMUP_SHARE * plan.rounds)
                if self.rounds < warmup:
                    return peak * (self.rounds + 1) / (warmup + 1)
                return peak * (1 + math.cos(math.pi * (self.rounds - warmup) / (plan.rounds - warmup))) / 2


def replay(errors: Sequence[float | None]) -> Progress:
    progress = Progress()
    for error in errors:
        progress = progress.after(error)
    return progress
