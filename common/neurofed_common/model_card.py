"""What a model's file says of itself, beside its weights."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from neurofed_common.errors import NeuroFedError
from neurofed_common.plan import Plan
from neurofed_common.preprocessing import Prepared
from neurofed_common.v1.task_pb2 import LabelScale

MODEL_FILE = "model.safetensors"


class ModelCard(BaseModel, frozen=True):
    run: str
    plan: Plan
    # A number's prediction is its output × label_sd + label_mean. With several labels, each has its own.
    label_mean: float | list[float]
    label_sd: float | list[float]
    preprocessing: Prepared
    synthetic: bool
    trained_at: list[str]  # with the sites of the weights that it started from
    split_seed: int | None = None  # in a local federation
    own: bool = False  # one site made it for itself

    @classmethod
    def of(cls, plan: Plan, scales: Sequence[LabelScale], earlier_sites: Iterable[str] = (), **rest: Any) -> Self:
        means, sds = [scale.offset for scale in scales], [scale.factor or 1 for scale in scales]
        mean, sd = (values[0] if len(values) == 1 else values for values in (means, sds))
        sites = sorted({*plan.training_sites, *earlier_sites})
        return cls(plan=plan, label_mean=mean, label_sd=sd, trained_at=sites, **rest)

    @classmethod
    def from_notes(cls, notes: dict[str, Any], source: object) -> Self:
        if "plan" not in notes:
            raise NeuroFedError(f"{source} is not a finished model. Get the run's model with `neurofed fetch`.")
        try:
            return cls.model_validate(notes)
        except ValidationError as error:
            raise NeuroFedError(
                f"This release cannot use {source}: {error.errors()[0]['msg']}. Upgrade NeuroFed."
            ) from None

    @property
    def notes(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    @property
    def scales(self) -> list[LabelScale]:
        means, sds = (values if isinstance(values, list) else [values] for values in (self.label_mean, self.label_sd))
        return [LabelScale(offset=mean, factor=sd) for mean, sd in zip(means, sds, strict=True)]
