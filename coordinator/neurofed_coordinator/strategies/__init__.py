"""How the sites' updates become the next model. FedProx and SCAFFOLD change only what the sites do."""

from importlib.metadata import entry_points

from pydantic import TypeAdapter, ValidationError

from neurofed_common import strategies
from neurofed_common.errors import NeuroFedError
from neurofed_common.networks import PLUGIN
from neurofed_coordinator.strategies.base import Arrays, FoldingStrategy, Strategy, Update
from neurofed_coordinator.strategies.fedavgm import FedAvgM
from neurofed_coordinator.strategies.fedopt import FedOpt
from neurofed_coordinator.strategies.qfedavg import QFedAvg
from neurofed_coordinator.strategies.robust import TrimmedMean

__all__ = ["Arrays", "FoldingStrategy", "Strategy", "Update", "strategy_for"]

PLUGIN_GROUP = "neurofed.strategies"


def _plugin(settings: strategies.Plugin) -> Strategy:
    """Its entry point names a dataclass, whose fields are its settings."""
    name, installed, given = settings.name.removeprefix(PLUGIN), entry_points(group=PLUGIN_GROUP), settings.model_extra
    if name not in installed.names:
        raise NeuroFedError(
            f'No package at the coordinator offers the strategy "{name}" '
            f"(there are: {', '.join(sorted(installed.names)) or 'none'}). Ask its operator to install the lab's."
        )
    kind = installed[name].load()
    if not (isinstance(kind, type) and issubclass(kind, Strategy) and hasattr(kind, "__dataclass_fields__")):
        raise NeuroFedError(f'The plugin "{name}" is not a dataclass that extends Strategy. Tell its author.')
    fields = kind.__dataclass_fields__
    for key in (given or {}).keys() - fields.keys():
        raise NeuroFedError(f'The strategy "{name}" has no setting "{key}". It has: {", ".join(fields) or "none"}.')
    try:
        return TypeAdapter[Strategy](kind).validate_python(given)
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, ("strategy", *problem["loc"])))
        raise NeuroFedError(f'The strategy "{name}" refused the plan\'s `{where}`: {problem["msg"]}.') from None


def strategy_for(settings: strategies.StrategySettings) -> Strategy:
    match settings:
        case strategies.Momentum():
            return FedAvgM(settings)
        case strategies.Adaptive():
            return FedOpt(settings)
        case strategies.Fair():
            return QFedAvg(settings)
        case strategies.Median() | strategies.Trimmed():
            return TrimmedMean(settings)
        case strategies.Plugin():
            return _plugin(settings)
    return Strategy()
