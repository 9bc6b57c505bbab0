"""One round's updates, made into the next model by the plan's strategy."""

import asyncio
from collections.abc import Mapping, Sequence

import numpy as np

from neurofed_common.errors import NeuroFedError
from neurofed_common.plan import Plan
from neurofed_common.tensors import Layout, TensorError, Tensors
from neurofed_coordinator import federation as primitive
from neurofed_coordinator.federation import Federation, Results, Tasks
from neurofed_coordinator.run_store import Checkpoint
from neurofed_coordinator.strategies import Arrays, FoldingStrategy, Strategy, Update, strategy_for


def require_usable(plan: Plan) -> None:
    """What only the coordinator can know of a plugin, before any site is put to work."""
    if isinstance(strategy_for(plan.strategy), FoldingStrategy) and plan.privacy.secure_aggregation:
        raise NeuroFedError(
            f"{plan.strategy.name} needs each site's own update, which secure aggregation hides. Choose one of the two."
        )


def _trained(model: Tensors, parameters: Sequence[int]) -> Arrays:
    arrays = list(model.arrays().items())
    return dict(arrays[place] for place in parameters if place < len(arrays))


def advanced(strategy: Strategy, now: Checkpoint, mean: Tensors, parameters: Sequence[int]) -> Checkpoint:
    """The strategy's step sees no buffer. Momentum could make a variance negative, or a counter a fraction."""
    if type(strategy) is Strategy:
        return Checkpoint(mean, {})
    now.model.layout.require_same(mean.layout)
    averaged = _trained(mean, parameters)
    with np.errstate(all="ignore"):
        state, weights = strategy.step(now.state, _trained(now.model, parameters), averaged)
        cast = {name: np.asarray(weights[name], array.dtype) for name, array in averaged.items()}
    model = Tensors.pack(mean.arrays() | cast)
    now.model.layout.require_same(model.layout)
    model.require_finite()
    # As a checkpoint would give it back, so that a restart changes nothing.
    return Checkpoint(model, Tensors.pack({name: np.asarray(value) for name, value in state.items()}).arrays())


async def aggregate(
    federation: Federation, plan: Plan, tasks: Tasks, now: Checkpoint, weights: Mapping[str, int]
) -> tuple[Checkpoint, Results]:
    """`plan` is the arm's."""
    strategy, parameters = strategy_for(plan.strategy), federation.run.fits[next(iter(tasks.values())).arm].parameters
    if isinstance(strategy, FoldingStrategy):

        def fold(layout: Layout, sent: Sequence[primitive.Update]) -> Tensors:
            updates = [Update(one.path, layout, one.weight, one.result.training.starting_loss) for one in sent]
            return strategy.fold(_trained(now.model, parameters), updates)

        mean, results = await federation.mean(tasks, now.model, weights, fold)
    else:
        mean, results = await federation.mean(tasks, now.model, weights)
    try:
        return await asyncio.to_thread(advanced, strategy, now, mean, parameters), results
    except TensorError as error:
        raise NeuroFedError(
            f"The strategy {plan.strategy.name} made an unusable model: {error}. The model is as it was before. "
            "Check the strategy's settings."
        ) from None
