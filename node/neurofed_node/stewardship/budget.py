"""The privacy that a site has spent, over all its runs, by Opacus's Rényi accountant (Mironov et al. 2019)."""

import functools
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from neurofed_common.errors import SiteError, require_format
from neurofed_common.files import write_private
from neurofed_common.v1.task_pb2 import FAILURE_BUDGET_SPENT
from neurofed_node.stewardship.policy import Policy

FORMAT = 1
_ORDERS = [*(1 + tenth / 10 for tenth in range(1, 100, 2)), *range(11, 64), 80, 96, 128, 192, 256, 512]


class Spending(BaseModel, frozen=True):
    """Steps of the sampled Gaussian mechanism."""

    noise: float  # in units of the clip
    rate: float  # each person's chance to be in a step
    steps: int


class _Record(BaseModel):
    format: int = FORMAT
    runs: dict[str, Spending] = {}


@functools.lru_cache(maxsize=1024)
def _divergences(noise: float, rate: float) -> NDArray[Any]:
    from opacus.accountants.analysis.rdp import compute_rdp  # it imports torch

    return np.asarray(compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=_ORDERS))


def epsilon_of(spendings: Iterable[Spending], delta: float) -> float:
    from opacus.accountants.analysis.rdp import get_privacy_spent

    if not (parts := [one.steps * _divergences(one.noise, one.rate) for one in spendings if one.steps]):
        return 0
    with warnings.catch_warnings(action="ignore"):  # that the best order is the last: the bound holds all the same
        return max(0, float(get_privacy_spent(orders=_ORDERS, rdp=sum(parts), delta=delta)[0]))


def least_noise(epsilon: float, delta: float, rate: float, steps: int) -> float:
    """To within 0.3%."""
    low, high = 0.1, 1e5
    while high / low > 1.003:
        middle = (low * high) ** 0.5
        enough = epsilon_of([Spending(noise=middle, rate=rate, steps=steps)], delta) <= epsilon
        low, high = (low, middle) if enough else (middle, high)
    return high


class Budget:
    def __init__(self, state: Path) -> None:
        self._path = state / "budget.json"

    def runs(self) -> dict[str, Spending]:
        try:
            record = _Record.model_validate_json(self._path.read_bytes()) if self._path.exists() else _Record()
        except ValidationError:
            raise SiteError(FAILURE_BUDGET_SPENT, f"{self._path} is damaged. Restore it from a backup.") from None
        require_format(self._path, record.format, FORMAT)
        return record.runs

    def charge(self, run: str, planned: Spending, steps: int, policy: Policy) -> Spending:
        """Record steps before they are taken, and return the run's total. A run that could not finish never starts."""
        runs = self.runs()
        # A run that was forgotten and began again, with other people, has another rate.
        key = f"{run} {planned.noise:g} {planned.rate:g}"
        spent = planned.model_copy(update={"steps": (runs.pop(key).steps if key in runs else 0) + steps})
        whole = spent if spent.steps > planned.steps else planned
        if policy.epsilon and (total := epsilon_of([*runs.values(), whole], policy.delta)) > policy.epsilon:
            raise SiteError(
                FAILURE_BUDGET_SPENT,
                f"Refused a run that would bring ε to {total:.3g} here. The policy's `epsilon` is {policy.epsilon:g}.",
            )
        write_private(self._path, _Record(runs=runs | {key: spent}).model_dump_json(indent=1).encode())
        return spent
