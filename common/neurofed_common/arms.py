"""The models that one run trains: the federated one, and those that it is compared with, on the same splits."""

import math
from typing import Literal, NamedTuple

from neurofed_common.plan import Plan
from neurofed_common.plan_parts import Comparison, Training
from neurofed_common.strategies import Averaging

POOL = "all sites pooled"  # the member of a local federation that holds every site's training people
SUMMED = "(all sites)"  # stands in for a site wherever secure aggregation gives only a sum
_FINE_TUNING_SHARE = 0.2  # of the rounds, and of the learning rate


class Arm(NamedTuple):
    kind: Literal["federated"] | Comparison
    site: str | None
    plan: Plan  # as this arm trains

    @property
    def trainers(self) -> tuple[str, ...]:
        return (self.site,) if self.site else self.plan.training_sites

    @property
    def testers(self) -> tuple[str, ...]:
        return self.trainers if self.kind == "fine-tuned" else self.plan.sites or ()

    @property
    def name(self) -> str:
        names = {"single": f"{self.site} alone", "fine-tuned": f"fine-tuned at {self.site}"}
        return names.get(self.kind, self.kind)


def _variant(kind: Comparison, plan: Plan) -> Plan:
    """A strategy is for several sites, and only a model that starts from the federated one keeps its local layers."""
    plan, recipe = plan.model_copy(update={"strategy": Averaging()}), plan.training
    if kind == "demographics":
        ridge = {"model": "ridge", "rounds": 5, "init": None, "transfer": None, "training": Training()}
        return plan.model_copy(update=ridge)
    if kind == "fine-tuned":
        gentle = recipe.model_copy(
            update={"learning_rate": _FINE_TUNING_SHARE * recipe.learning_rate, "freeze_after": 0}
        )
        return plan.model_copy(update={"rounds": math.ceil(_FINE_TUNING_SHARE * plan.rounds), "training": gentle})
    if recipe.batch_norm == "local":
        alone = recipe.model_copy(update={"batch_norm": "shared", "centre_labels": "federation"})
        return plan.model_copy(update={"training": alone})
    return plan


def arms_of(plan: Plan) -> list[Arm]:
    """`plan` names its sites, as it does once it is submitted."""
    arms = [Arm("federated", None, plan)]
    for kind in plan.compare:
        sites = {"pooled": (POOL,), "demographics": (None,)}.get(kind, plan.training_sites)
        arms += [Arm(kind, site, _variant(kind, plan)) for site in sites]
    return arms
