"""Whether a round of training could have made an update. One finite but absurd value would ruin the average."""

import math
from collections.abc import Collection

import numpy as np

from neurofed_common.fixed_point import BLOCK
from neurofed_common.plan import Plan
from neurofed_common.tensors import VARIANCES, Array, TensorError, Tensors
from neurofed_common.v1.task_pb2 import Task

# One step of Adam moves a weight by at most (1 − β₁) / √((1 − β₂)(1 − β₁²/β₂)) = 7.3 learning rates.
_RATES_A_STEP = 10
_UNTRAINED_FACTOR = 1e6  # statistics and ridge's weights have no such law, and may grow this much in a round


def _furthest(before: Array, after: Array) -> float:
    """NaN if `after` has one."""
    before, after, reach = before.reshape(-1), after.reshape(-1), []
    wide = before.dtype if before.dtype.kind == "f" else np.float64
    with np.errstate(over="ignore", invalid="ignore"):
        for first in range(0, len(before), BLOCK):
            change = np.subtract(after[first : first + BLOCK], before[first : first + BLOCK], dtype=wide)
            reach.append(np.abs(change, out=change).max())
    return float(reach[0] if len(reach) == 1 else np.max(reach))


def require_plausible(
    plan: Plan, task: Task, scans: int, parameters: Collection[int], model: Tensors, update: Tensors
) -> None:
    """`plan` is the arm's, `scans` the most that the site trains on, and `parameters` as in the Fit."""
    recipe = plan.training
    steps = (recipe.steps or recipe.epochs * math.ceil(scans / recipe.batch_size)) * (recipe.resamples or 1)
    travel = task.train.learning_rate * steps
    labels = max([1, *((abs(s.mean - s.offset) + s.sd) / s.factor for s in task.scales if s.factor)])
    for index, ((name, before), after) in enumerate(zip(model.arrays().items(), update.arrays().values(), strict=True)):
        moved, trained = _furthest(before, after), index in parameters
        limit = _RATES_A_STEP * travel if trained else _UNTRAINED_FACTOR * labels
        if not moved <= limit:  # seldom, so the weights' own size is not read for nothing
            update.require_finite()
            size = float(np.abs(before).max())
            limit += size * (recipe.weight_decay * travel + 1e-3 if trained else _UNTRAINED_FACTOR)
            if moved > limit:
                raise TensorError(f'tensor "{name}" moved by {moved:.3g}, where a round allows {limit:.3g}')
        if name.endswith(VARIANCES) and not trained and after.min() < min(0, before.min()):
            raise TensorError(f'tensor "{name}" has a negative variance')
