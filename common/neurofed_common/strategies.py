"""The strategies that a plan can name, with their settings. The coordinator has their rules."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Discriminator, Field, Tag

from neurofed_common.networks import PLUGIN
from neurofed_common.plan_parts import Section, Text
from neurofed_common.text import suggest

Decay = Annotated[float, Field(ge=0, lt=1)]

ROBUST_SITES = 3  # with fewer, no majority can outvote one


class Averaging(Section):
    """The weighted mean of the sites' weights. `fedbn` and `fixbn` also set `training.batch_norm`."""

    name: Literal["fedavg", "fedbn", "fixbn"] = "fedavg"


class Proximal(Section):
    """Each site's weights are pulled back towards the shared ones."""

    name: Literal["fedprox"] = "fedprox"
    mu: float = Field(default=0.01, ge=0, le=1000)
    """The strength of the pull."""


class Momentum(Section):
    """The coordinator adds momentum to the mean update."""

    name: Literal["fedavgm"] = "fedavgm"
    momentum: Decay = 0.5
    learning_rate: float = Field(default=1, gt=0, le=10)
    """The coordinator's own."""


class Adaptive(Section):
    """The coordinator feeds the mean update to Adam or Yogi."""

    name: Literal["fedadam", "fedyogi"] = "fedadam"
    learning_rate: float = Field(default=0.01, gt=0, le=10)
    """The coordinator's own."""
    beta1: Decay = 0.5
    beta2: Decay = 0.99
    tau: float = Field(default=0.001, ge=1e-12, le=1)
    """Updates that are smaller than this are not scaled up."""


class Controlled(Section):
    """Each site's gradients are corrected by how far they lie from the federation's."""

    name: Literal["scaffold"] = "scaffold"


class Fair(Section):
    """A site counts for more, the higher its loss."""

    name: Literal["qfedavg"] = "qfedavg"
    q: float = Field(default=1, ge=0, le=20)
    """The power of the loss. 0 is FedAvg."""
    lipschitz: float = Field(default=0.01, gt=0, le=1e6)
    """The larger it is, the shorter each round's step."""


class Median(Section):
    """Each weight's median over the sites."""

    name: Literal["median"] = "median"


class Trimmed(Section):
    """Each weight's mean over the sites, without the highest and lowest."""

    name: Literal["trimmed-mean"] = "trimmed-mean"
    trim: float = Field(default=0.2, gt=0, lt=0.5)
    """The share of the sites that is left out at each end, rounded down, and at least one."""


class Plugin(BaseModel):
    """A strategy that is installed at the coordinator. Any other keys are its settings."""

    model_config = ConfigDict(extra="allow", frozen=True, allow_inf_nan=False)
    __pydantic_extra__: dict[str, bool | int | float | Text] = Field(init=False)

    name: Text = Field(pattern=rf"^{PLUGIN}[\w.-]+$")


_KINDS = {
    name: kind.__name__
    for kind in (Averaging, Proximal, Momentum, Adaptive, Controlled, Fair, Median, Trimmed)
    for name in get_args(kind.model_fields["name"].annotation)
}
TAGS = {*_KINDS.values(), "Plugin"}
DEFAULTS = {
    "fedbn": {"batch_norm": "local", "centre_labels": "site"},
    "fixbn": {"batch_norm": "frozen"},
}  # of `training`


def name_of(given: Any) -> str:
    """`FedProx` and `{name: fedprox}` both mean `fedprox`, and `q-FedAvg` means `qfedavg`."""
    typed = str(given.get("name", "") if isinstance(given, Mapping) else getattr(given, "name", given)).strip()
    spellings: dict[str, str] = {name.replace("-", ""): name for name in _KINDS}
    return spellings.get(re.sub("[-_ ]", "", typed.casefold()), typed)


def _with_settings(given: Any) -> Any:
    if isinstance(given, BaseModel):
        return given
    if not (name := name_of(given)) or isinstance(given, list | tuple):
        raise ValueError("expected one name, or a name with settings, as in {name: fedprox, mu: 0.1}.")
    if name not in _KINDS and not re.fullmatch(rf"{PLUGIN}[\w.-]+", name):
        raise ValueError(f'unknown strategy "{name[:60]}". {suggest(name, _KINDS)} A lab\'s own is {PLUGIN}NAME.')
    return {**(given if isinstance(given, Mapping) else {}), "name": name}


_Settings = Annotated[
    Annotated[Averaging, Tag("Averaging")]
    | Annotated[Proximal, Tag("Proximal")]
    | Annotated[Momentum, Tag("Momentum")]
    | Annotated[Adaptive, Tag("Adaptive")]
    | Annotated[Controlled, Tag("Controlled")]
    | Annotated[Fair, Tag("Fair")]
    | Annotated[Median, Tag("Median")]
    | Annotated[Trimmed, Tag("Trimmed")]
    | Annotated[Plugin, Tag("Plugin")],
    Discriminator(lambda given: _KINDS.get(name_of(given), "Plugin")),
]
_Name = Annotated[str, Field(pattern=rf"^({'|'.join(_KINDS)}|{PLUGIN}[\w.-]+)$")]
StrategySettings = Annotated[_Settings, BeforeValidator(_with_settings, json_schema_input_type=_Name | _Settings)]
