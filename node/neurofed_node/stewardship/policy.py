"""What a site's steward allows. The file is read again before each task, so a change takes effect at once."""

from datetime import UTC, date, datetime
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError

from neurofed_common.errors import NeuroFedError, SiteError
from neurofed_common.plan import Plan, describe_problems
from neurofed_common.plan_parts import Connectomes, Contrast, Section, Text, Texts, as_list
from neurofed_common.text import read_yaml
from neurofed_common.v1 import task_pb2

Kind = Literal["train", "test", "transfer", "alone"]
Fingerprint = Annotated[str, Field(pattern="^[0-9a-fA-F]{32}$")]


def kinds_of_task(plan: Plan, site: str) -> set[Kind]:
    if site in plan.test_sites:
        return {"test"}
    asked: dict[Kind, bool] = {
        "train": True,
        "test": True,
        "transfer": bool(plan.init),
        "alone": plan.training_sites == (site,) or bool({"single", "fine-tuned"}.intersection(plan.compare)),
    }
    return {kind for kind, is_asked in asked.items() if is_asked}


def _beyond(asked: list[str], allowed: tuple[str, ...] | None) -> str:
    known = {name.casefold() for name in (asked if allowed is None else allowed)}
    return ", ".join(name for name in asked if name.casefold() not in known)


class Policy(Section):
    """A key that is left out sets no limit."""

    format: Annotated[Literal[1], BeforeValidator(int)] = 1
    researchers: Texts | None = None
    labels: Texts | None = None
    inputs: Annotated[tuple[Contrast | Literal["connectome"], ...], BeforeValidator(as_list)] | None = None
    tasks: Annotated[tuple[Kind, ...], BeforeValidator(as_list)] | None = None
    until: date | None = None
    min_cohort: int = Field(default=0, ge=0)
    max_model_mb: float = Field(default=2000, gt=0)
    approve: Literal["when needed", "always"] = "when needed"
    secure_aggregation: bool = False
    peers: dict[Text, Fingerprint] | None = None
    epsilon: float | None = Field(default=None, gt=0)
    delta: float = Field(default=1e-5, ge=1e-12, le=1e-3)

    @classmethod
    def load(cls, path: Path | None) -> Self:
        try:
            return cls.model_validate(read_yaml(path, blanks=False)) if path else cls()
        except ValidationError as error:
            message = f"{path} is not valid:{describe_problems(error)}"
        except NeuroFedError as error:
            message = str(error)
        raise SiteError(task_pb2.FAILURE_POLICY_UNREADABLE, message)

    def require_allows(self, plan: Plan, site: str, researcher: str) -> None:
        inputs = ["connectome"] if isinstance(plan.input, Connectomes) else list(map(str, plan.input.modality))
        unwanted = {
            "labels": _beyond(plan.columns, self.labels),
            "inputs": _beyond(inputs, self.inputs),
            "tasks": _beyond(sorted(kinds_of_task(plan, site)), self.tasks),
        }
        expired = self.until and datetime.now(UTC).astimezone().date() > self.until
        unmasked = (self.secure_aggregation or self.peers) and not plan.privacy.secure_aggregation
        for broken, code, reason in (
            (expired, task_pb2.FAILURE_POLICY_EXPIRED, f"ended on {self.until}"),
            (_beyond([researcher], self.researchers), task_pb2.FAILURE_POLICY_RESEARCHER, f"omits {researcher!r}"),
            *((names, task_pb2.FAILURE_POLICY_TASK, f"omits {names} from `{key}`") for key, names in unwanted.items()),
            (unmasked, task_pb2.FAILURE_MASKS_REQUIRED, "requires secure aggregation"),
            (self.epsilon and not plan.privacy.epsilon, task_pb2.FAILURE_NOISE_REQUIRED, "requires `privacy.epsilon`"),
        ):
            if broken:
                raise SiteError(code, f"Refused a plan: the site's policy {reason}.")

    def require_small_enough(self, model_bytes: int) -> None:
        if model_bytes > self.max_model_mb * 1e6:
            raise SiteError(
                task_pb2.FAILURE_MODEL_TOO_LARGE,
                f"Refused a model of {model_bytes / 1e6:,.0f} MB: `max_model_mb` is {self.max_model_mb:g}.",
            )
