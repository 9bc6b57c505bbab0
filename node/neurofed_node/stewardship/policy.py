"""What a site's steward allows. The file is read again before each task, so a change takes effect at once."""

import re
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError

from neurofed_common.errors import NeuroFedError, SiteError
from neurofed_common.plan import Plan, describe_problems
from neurofed_common.plan_parts import CONTRASTS, Connectomes, Section, Text
from neurofed_common.text import read_yaml
from neurofed_common.v1 import task_pb2

Kind = Literal["train", "test", "transfer", "alone"]


def _listed(*known: str) -> BeforeValidator:
    """`a, b` is a list too, since no name has a comma. With `known` words, each must be one of them, in any case."""
    spellings = {word.casefold(): word for word in known}

    def words(given: Any) -> Any:
        typed = [word.strip() for word in given.split(",")] if isinstance(given, str) else given
        for word in typed if known and isinstance(typed, list) else ():
            if str(word).casefold() not in spellings:
                raise ValueError(f"unknown word {word!r:.60}. Choose from: {', '.join(known)}.")
        return [spellings[word.casefold()] for word in typed] if known and isinstance(typed, list) else typed

    return BeforeValidator(words)


def _day(given: Any) -> date:
    try:
        return date.fromisoformat(str(given))
    except ValueError:
        raise ValueError(f"write the day as YYYY-MM-DD, and not as {given!r:.60}.") from None


def _fingerprint(given: str) -> str:
    if not re.fullmatch("[0-9a-f]{32}", given.lower()):
        raise ValueError("a fingerprint has 32 digits and letters from a to f. Copy it from that node's log.")
    return given


def kinds_of_task(plan: Plan, site: str) -> set[Kind]:
    if site in plan.test_sites:
        return {"test"}
    averaged = plan.min_sites or round(plan.training.averaged_share * len(plan.training_sites))
    asked: dict[Kind, bool] = {
        "train": True,
        "test": True,
        "transfer": bool(plan.init),
        "alone": averaged <= 1 or bool({"single", "fine-tuned"}.intersection(plan.compare)),
    }
    return {kind for kind, is_asked in asked.items() if is_asked}


def _beyond(asked: list[str], allowed: tuple[str, ...] | None) -> str:
    known = {name.casefold() for name in (asked if allowed is None else allowed)}
    return ", ".join(name for name in asked if name.casefold() not in known)


class Policy(Section):
    """A key that is left out sets no limit."""

    format: int = Field(default=1, ge=1, le=1)
    researchers: Annotated[tuple[Text, ...], _listed()] | None = None
    labels: Annotated[tuple[Text, ...], _listed()] | None = None
    inputs: Annotated[tuple[str, ...], _listed(*CONTRASTS, "connectome")] | None = None
    tasks: Annotated[tuple[Kind, ...], _listed(*get_args(Kind))] | None = None
    until: Annotated[date, BeforeValidator(_day)] | None = None
    min_cohort: int = Field(default=0, ge=0)
    max_rounds: int | None = Field(default=None, ge=1)
    max_model_mb: float = Field(default=2000, gt=0)
    approve: Annotated[Literal["when needed", "always"], BeforeValidator(lambda given: str(given).casefold())] = (
        "when needed"
    )
    secure_aggregation: bool = False
    peers: dict[Text, Annotated[str, AfterValidator(_fingerprint)]] | None = None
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
        unmasked = (self.secure_aggregation or self.peers is not None) and not plan.privacy.secure_aggregation
        for broken, code, reason in (
            (expired, task_pb2.FAILURE_POLICY_EXPIRED, f"ended on {self.until}"),
            (_beyond([researcher], self.researchers), task_pb2.FAILURE_POLICY_RESEARCHER, f"omits {researcher!r}"),
            *((names, task_pb2.FAILURE_POLICY_TASK, f"omits {names} from `{key}`") for key, names in unwanted.items()),
            (plan.rounds > (self.max_rounds or plan.rounds), task_pb2.FAILURE_POLICY_TASK, "allows fewer rounds"),
            (unmasked, task_pb2.FAILURE_MASKS_REQUIRED, "requires secure aggregation"),
            (self.epsilon and not plan.privacy.epsilon, task_pb2.FAILURE_NOISE_REQUIRED, "requires `privacy.epsilon`"),
        ):
            if broken:
                raise SiteError(code, f"Refused a plan: the site's policy {reason}.")

    def require_enough(self, people: int) -> None:
        if people < self.min_cohort:
            raise SiteError(
                task_pb2.FAILURE_COHORT_TOO_SMALL,
                f"Refused a cohort of {people}: the policy's `min_cohort` is {self.min_cohort}.",
            )

    def require_small_enough(self, model_bytes: int) -> None:
        if model_bytes > self.max_model_mb * 1e6:
            raise SiteError(
                task_pb2.FAILURE_MODEL_TOO_LARGE,
                f"Refused a model of {model_bytes / 1e6:,.0f} MB: `max_model_mb` is {self.max_model_mb:g}.",
            )
