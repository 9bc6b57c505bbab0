"""The models that one run trains: the federated one, and those that it is compared with, on the same splits."""

import math
from typing import Literal, NamedTuple

from neurofed_common.plan import Plan
from neurofed_common.plan_parts import Comparison, Training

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
    if kind == "demographics":
        ridge = {"model": "ridge", "rounds": 5, "init": None, "transfer": None, "training": Training()}
        return plan.model_copy(update=ridge)
    if kind == "fine-tuned":
        gentle = plan.training.model_copy(update={"learning_rate": _FINE_TUNING_SHARE * plan.training.learning_rate})
        return plan.model_copy(update={"rounds": math.ceil(_FINE_TUNING_SHARE * plan.rounds), "training": gentle})
    return plan


def arms_of(plan: Plan) -> list[Arm]:
    """`plan` names its sites, as it does once it is submitted."""
    arms = [Arm("federated", None, plan)]
    for kind in plan.compare:
        sites = {"pooled": (POOL,), "demographics": (None,)}.get(kind, plan.training_sites)
        arms += [Arm(kind, site, _variant(kind, plan)) for site in sites]
    return arms
