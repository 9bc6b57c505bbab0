"""The plan: what a researcher asks the federation to train."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    field_serializer,
    model_validator,
)

from neurofed_common.errors import NeuroFedError
from neurofed_common.networks import FOR_CONNECTOMES, MAX_RIDGE_ROUNDS, PLUGIN, SMALLEST_SIDE, model_name
from neurofed_common.plan_parts import (
    DEMOGRAPHICS,
    MLP_DEFAULTS,
    PROTOCOLS,
    Comparison,
    Condition,
    Connectomes,
    Duration,
    FileName,
    Harmonisation,
    Input,
    Label,
    Privacy,
    Range,
    Section,
    Spellings,
    Text,
    Texts,
    Training,
    alone,
    as_list,
    kind_of_input,
)
from neurofed_common.strategies import DEFAULTS, ROBUST_SITES, TAGS, Averaging, StrategySettings, name_of
from neurofed_common.text import read_yaml

FEWEST_MASKED_SITES = 3  # of two, each could subtract its own part from the sum

_SHALLOW_EPOCHS = 10  # its features are computed once, so these cost little


def _as_method(given: Any) -> Any:
    return {"method": given.casefold()} if isinstance(given, str) else given


def _as_width(given: Any) -> Any:
    """`8`, `8 bit` and `8-Bits` all mean `8bit`."""
    typed = str(given).strip().casefold()
    return f"{found[1]}bit" if (found := re.fullmatch(r"(\d+)([- ]?bits?)?", typed)) else typed


class Plan(Section):
    """A NeuroFed plan."""

    format: Literal[1] = 1
    """The version of the plan's format."""
    name: Text
    input: Annotated[
        Annotated[Input, Tag("scans")] | Annotated[Connectomes, Tag("connectomes")], Discriminator(kind_of_input)
    ]
    label: Texts = Field(min_length=1, max_length=200)
    """The column to predict, or a list of them. Every site must offer each."""
    classes: dict[Text, Spellings] = Field(default={})
    """The classes of each label that is not a number. `control|HC|0` is one class with three spellings."""
    model: Annotated[Text, AfterValidator(model_name)]
    rounds: int = Field(default=100, ge=1, le=10_000)
    """The most rounds to train. For ridge, 5 unless given."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Sets the first weights, the order of scans and the augmentation. It never changes the split."""
    strategy: StrategySettings = Averaging()
    """How the sites' updates become one model: a name, or a name with settings, as in {name: fedprox, mu: 0.1}."""
    harmonise: Annotated[
        Harmonisation | None,
        BeforeValidator(_as_method, json_schema_input_type=Literal["combat"] | Harmonisation | None),
    ] = None
    """`combat`, for connectomes, `morphometry` and `ridge`."""
    sites: Annotated[Texts, Field(min_length=1, max_length=1000)] | None = None
    """The sites that take part. By default, all that have joined when the run is submitted."""
    min_sites: int | None = Field(default=None, ge=1, le=1000)
    """Go on without a site that is lost, late or faulty, while this many train. By default, all are waited for."""
    round_deadline: Duration | None = None
    """With `min_sites`, how long a round waits for a slow site, as in `10 min`. By default, while it is online."""
    test_sites: Texts = ()
    """Sites that never train. All their people are test people."""
    where: dict[Text, Condition] = Field(default={})
    """Only the people whose column has this value, one of these values, or a value within {min, max}."""
    init: FileName | None = None
    """Start from a run's folder, a run's id, or a file of weights."""
    transfer: Literal["shallow", "deep"] | None = None
    """With `init`: train only the last layer, or everything, which is the default."""
    compare: Annotated[
        tuple[Comparison, ...], BeforeValidator(as_list, json_schema_input_type=Comparison | tuple[Comparison, ...])
    ] = ()
    """Other models to train and test on the same splits."""
    protocol: Literal["neurofed", "flightcase"] = "neurofed"
    """Sets the defaults under `training`."""
    training: Training = Training()
    privacy: Privacy = Privacy()
    compression: Annotated[Literal["none", "16bit", "8bit"], BeforeValidator(_as_width)] = "none"
    """For slow links: each round's changes travel in so many bits, in both directions."""

    @model_validator(mode="before")
    @classmethod
    def _fill_defaults(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        given = {"transfer": "deep"} | dict(given) if given.get("init") else dict(given)
        if given.get("format") == "1":
            given["format"] = 1
        if str(given.get("model")).casefold() == "ridge":
            given.setdefault("rounds", 5)
        if isinstance(given.get("classes"), list | tuple) and len(labels := as_list(given.get("label", ()))) == 1:
            given["classes"] = {str(next(iter(labels))): given["classes"]}
        if isinstance(training := given.get("training", {}), Mapping):
            for_model = MLP_DEFAULTS if str(given.get("model")).casefold() == "mlp" else {}
            defaults = for_model | PROTOCOLS.get(str(given.get("protocol")), {})
            defaults |= DEFAULTS.get(name_of(given.get("strategy")), {})
            noised = isinstance(privacy := given.get("privacy"), Mapping) and privacy.get("epsilon")
            if given.get("transfer") == "shallow" and not (
                noised or "resamples" in defaults or training.keys() & {"epochs", "steps"}
            ):
                defaults |= {"epochs": _SHALLOW_EPOCHS, "steps": None}
            given["training"] = defaults | ({"steps": None} if "epochs" in training else {}) | dict(training)
        return given

    _one_label_alone = field_serializer("label")(alone)

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        names = {name.casefold() for name in self.label}
        spellings = [
            [text.casefold() for texts in label.classes for text in texts] for label in self.labels + self.covariates
        ]
        if isinstance(self.input, Connectomes):
            if self.model not in FOR_CONNECTOMES and not self.model.startswith(PLUGIN):
                raise ValueError(f"{self.model} is for scans. For connectomes, use {' or '.join(FOR_CONNECTOMES)}.")
        elif self.model == "mlp":
            raise ValueError("mlp is for connectomes. Choose another `model`.")
        elif min(self.input.shape) < (side := SMALLEST_SIDE.get(self.model, 0)):
            raise ValueError(
                f"{self.model} needs at least {side} voxels a side, but `input.shape` is {list(self.input.shape)}. "
                "Use a finer grid."
            )
        problems = {
            "`label` names a column twice.": len(names) < len(self.label),
            "`classes` names a column that is not in `label`.": not set(self.classes) <= set(self.label),
            "`classes` has an empty spelling, or the same one twice.": any(
                "" in texts or len(set(texts)) < len(texts) for texts in spellings
            ),
            "`where` takes a range as {min: 30, max: 65}, and not with < or >.": any(
                re.match(r"[<>]=?\s*-?\d", value)
                for values in self.where.values()
                if not isinstance(values, Range)
                for value in values
            ),
            "`compare` names a comparison twice.": len(set(self.compare)) < len(self.compare),
            "`transfer` needs `init`: the run or the weights to start from.": bool(self.transfer and not self.init),
            "Every site is in `test_sites`, so none would train.": bool(self.sites and not self.training_sites),
            f"ridge takes at most {MAX_RIDGE_ROUNDS} rounds, and no `init` or `protocol`.": self.model == "ridge"
            and bool(self.rounds > MAX_RIDGE_ROUNDS or self.init or self.training.resamples),
            "`compare: demographics` has nothing to go on when both age and sex are labels.": (
                "demographics" in self.compare and not self.age_and_sex
            ),
        }
        problems |= self._roster_problems() | self._privacy_problems()
        for problem, found in (problems | self._strategy_problems() | self._combat_problems()).items():
            if found:
                raise ValueError(problem)
        return self

    def _roster_problems(self) -> dict[str, bool]:
        count = len(self.training_sites)
        return {
            "`round_deadline` needs `min_sites`: how many sites are enough.": bool(
                self.round_deadline and not self.min_sites
            ),
            f"`min_sites` is {self.min_sites}, but only {count} would train.": 0 < count < (self.min_sites or 0),
            "`min_sites` cannot go with `training.averaged_share`, which draws the sites itself.": bool(
                self.min_sites and self.training.averaged_share < 1
            ),
        }

    def _privacy_problems(self) -> dict[str, bool]:
        masked, noised, recipe = self.privacy.secure_aggregation, bool(self.privacy.epsilon), self.training
        return {
            f"Secure aggregation needs {FEWEST_MASKED_SITES} or more sites.": masked
            and 0 < len(self.sites or ()) < FEWEST_MASKED_SITES,
            "Secure aggregation cannot go with `min_sites`: a sum that lacks one site gives that site away.": masked
            and bool(self.min_sites),
            "Secure aggregation hides each site's own model and errors, so it cannot go with `test_sites`, "
            "`training.resamples`, `training.averaged_share`, or any `compare` but demographics.": masked
            and bool(
                self.test_sites or recipe.resamples or recipe.averaged_share < 1 or {*self.compare} - {"demographics"}
            ),
            "Secure aggregation needs 32 bits for each weight, so it cannot go with `compression`.": masked
            and self.compression != "none",
            "`privacy.epsilon` protects `model: mlp` and `transfer: shallow`, and no other training.": noised
            and not (self.model == "mlp" or self.transfer == "shallow"),
            "`privacy.epsilon` covers one model, so it cannot go with `compare` or `training.resamples`.": noised
            and bool(self.compare or recipe.resamples),
        }

    def _strategy_problems(self) -> dict[str, bool]:
        name, recipe, sites = self.strategy.name, self.training, len(self.training_sites) or 1000
        robust, fewest = name in ("median", "trimmed-mean"), self.min_sites or round(recipe.averaged_share * sites)
        own_norm = f"`batch_norm: {recipe.batch_norm}` ({'FedBN' if recipe.batch_norm == 'local' else 'FixBN'})"
        return {
            f"ridge takes no gradient steps, so it cannot use {name}. Use fedavg, median or trimmed-mean.": (
                self.model == "ridge" and not (robust or name == "fedavg")
            ),
            f"{name} needs {ROBUST_SITES} or more sites in each round, and this plan could have {fewest}. "
            "Add sites, or raise `min_sites` or `training.averaged_share`.": robust and fewest < ROBUST_SITES,
            f"{name} needs each site's own update, which secure aggregation hides. Choose one of the two.": (
                self.privacy.secure_aggregation and (robust or name == "qfedavg")
            ),
            "qfedavg needs each site's training loss, which `privacy.epsilon` does not cover. Choose one of the two.": (
                name == "qfedavg" and bool(self.privacy.epsilon)
            ),
            "scaffold needs one model and one update from every site that trains. "
            "Leave out `training.resamples`, `training.averaged_share` and `protocol`.": name == "scaffold"
            and bool(recipe.resamples or recipe.averaged_share < 1),
            f"{name} means another `training.batch_norm` than {recipe.batch_norm}. Leave that key out.": (
                DEFAULTS.get(name, {}).get("batch_norm", recipe.batch_norm) != recipe.batch_norm
            ),
            f"{own_norm} has no layers to act on: morphometry and ridge have none, and `transfer: shallow` and "
            "`privacy.epsilon` train none. Leave it out.": recipe.batch_norm != "shared"
            and bool(self.model in ("morphometry", "ridge") or self.transfer == "shallow" or self.privacy.epsilon),
            "`training.centre_labels: site` needs `training.batch_norm: local`.": (
                recipe.centre_labels == "site" and recipe.batch_norm != "local"
            ),
        }

    def _combat_problems(self) -> dict[str, bool]:
        if not self.harmonise:
            return {}
        kept, described = [column.name.casefold() for column in self.covariates], self.labels + self.age_and_sex
        return {
            f"ComBat adjusts a table of features, and {self.model} takes whole scans. "
            "Use morphometry or ridge, or leave out `harmonise`.": not (
                isinstance(self.input, Connectomes) or self.model in ("morphometry", "ridge")
            ),
            "`harmonise` cannot go with `transfer: shallow`, whose frozen layers know other features. Use `deep`.": (
                self.transfer == "shallow"
            ),
            "`harmonise` sends each site's own means and variances, in the open and with no noise, "
            "so it cannot go with `privacy`.": bool(self.privacy.secure_aggregation or self.privacy.epsilon),
            "`harmonise` needs two or more training sites.": len(self.training_sites) == 1,
            "`harmonise.keep` names a column twice.": len(set(kept)) < len(kept),
            "`harmonise.classes` is for the columns in `harmonise.keep`, other than the labels, age and sex.": not (
                {*self.harmonise.classes} <= {column.name for column in self.covariates if column not in described}
            ),
        }

    @property
    def labels(self) -> list[Label]:
        return [Label.of(name, self.classes) for name in self.label]

    @property
    def age_and_sex(self) -> list[Label]:
        """Unless they are being predicted."""
        return [column for column in DEMOGRAPHICS if column.name not in map(str.casefold, self.label)]

    @property
    def covariates(self) -> list[Label]:
        """The columns whose effects ComBat keeps."""
        if not self.harmonise or self.harmonise.keep is None:
            return self.labels if self.harmonise else []
        known = {column.name.casefold(): column for column in self.labels + self.age_and_sex}
        return [known.get(name.casefold()) or Label.of(name, self.harmonise.classes) for name in self.harmonise.keep]

    @property
    def demographics(self) -> list[Label]:
        """The columns that a site reads beside the labels: age and sex, and then any others that ComBat keeps."""
        return [*dict.fromkeys(column for column in self.age_and_sex + self.covariates if column not in self.labels)]

    @property
    def frozen_from(self) -> int:
        """The first round in which BatchNorm's statistics are fixed, or 0 if they never are."""
        return int(self.training.freeze_after * self.rounds) + 1 if self.training.batch_norm == "frozen" else 0

    @property
    def columns(self) -> list[str]:
        """Those that every site must offer."""
        compared = [column.name for column in self.age_and_sex if "demographics" in self.compare]
        return list(dict.fromkeys([*self.label, *self.where, *compared, *(kept.name for kept in self.covariates)]))

    @property
    def measures_mae(self) -> bool:
        """Whether the error that training follows is one label's, in its units, and not a mean of several losses."""
        return len(self.label) == 1 and not self.classes

    @property
    def maps(self) -> tuple[str, ...]:
        return self.input.maps if isinstance(self.input, Connectomes) else ()

    def with_files(self, rename: Callable[[str], str]) -> Self:
        maps = {"input": self.input.model_copy(update={"maps": tuple(map(rename, self.maps))})} if self.maps else {}
        return self.model_copy(update={"init": self.init and rename(self.init), **maps})

    @property
    def files(self) -> list[str]:
        """The files that travel with the plan."""
        return [*self.maps, *filter(None, [self.init])]

    @property
    def training_sites(self) -> tuple[str, ...]:
        return tuple(site for site in self.sites or () if site not in self.test_sites)


def _describe(problem: Mapping[str, Any]) -> str:
    where = ".".join(
        str(part) for part in problem["loc"] if part not in (0, "scans", "connectomes", "range", "values", *TAGS)
    )
    given = str(problem["input"])[:60]
    match problem["type"]:
        case "missing":
            return f"{where}: this is required. Add it."
        case "value_error":
            what = str(problem["ctx"]["error"])
        case "model_type":
            what = f"expected keys and values, as in {{key: value}}, but got {given!r}."
        case "tuple_type":
            what = f"expected a list, as in [a, b, c], but got {given!r}."
        case "string_pattern_mismatch":
            what = f"expected one line of text, but got {given!r}."
        case _:
            what = f"{problem['msg'].replace('Input should', 'this should')}, but got {given!r}."
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", "?", f"{where}: {what}" if where else what)


def describe_problems(error: ValidationError) -> str:
    """Each on a new line."""
    return "".join(f"\n  {_describe(problem)}" for problem in error.errors()[:10])


def parse_plan(content: Mapping[str, Any] | str, source: str = "The plan") -> Plan:
    """Validate a mapping, or the JSON that travels between parties."""
    try:
        return Plan.model_validate_json(content) if isinstance(content, str) else Plan.model_validate(content)
    except ValidationError as error:
        raise NeuroFedError(f"{source} is not valid:{describe_problems(error)}") from None


def parse_input(content: Mapping[str, Any]) -> Input:
    try:
        return Input.model_validate(content)
    except ValidationError as error:
        raise NeuroFedError(_describe(error.errors()[0])) from None


def load_plan(path: Path) -> Plan:
    """Read a plan from a YAML file. The files that it names are found from its own folder."""

    def found(name: str) -> str:
        # Unlike Path's methods, these never raise, whatever the name. One that is not found may be a run's id.
        beside = path.parent / os.path.expanduser(name)  # noqa: PTH111
        return str(beside.absolute()) if os.path.exists(beside) or beside.suffix else name  # noqa: PTH110

    return parse_plan(read_yaml(path), str(path)).with_files(found)
