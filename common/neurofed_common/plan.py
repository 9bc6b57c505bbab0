"""The plan: what a researcher asks the federation to train."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    field_serializer,
    model_validator,
)

from neurofed_common.errors import NeuroFedError
from neurofed_common.grid import STANDARD, Grid
from neurofed_common.networks import FOR_CONNECTOMES, MAX_RIDGE_ROUNDS, PLUGIN, SMALLEST_SIDE, model_name
from neurofed_common.regions import ATLAS_NAME
from neurofed_common.text import read_yaml, suggest

MAX_CLASSES = 50


def _as_list(given: Any) -> Any:
    """One value stands for a list of one."""
    return given if isinstance(given, list | tuple | Mapping) else [given]


def _alone(values: tuple[str, ...]) -> str | tuple[str, ...]:
    return values[0] if len(values) == 1 else values


Text = Annotated[str, Field(min_length=1, max_length=100, pattern=r"^[^\x00-\x1f\x7f-\x9f]*$")]
Texts = Annotated[tuple[Text, ...], BeforeValidator(_as_list, json_schema_input_type=Text | tuple[Text, ...])]
FileName = Annotated[str, Field(min_length=1, max_length=4096)]
Comparison = Literal["pooled", "single", "demographics", "fine-tuned"]
Contrast = Literal["T1w", "T2w", "FLAIR"]
CONTRASTS = get_args(Contrast)
Side = Annotated[int, Field(ge=16, le=320)]


class _Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        coerce_numbers_to_str=True,
        frozen=True,
        allow_inf_nan=False,
        str_strip_whitespace=True,
        use_attribute_docstrings=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, Mapping) else ():
            if key not in cls.model_fields:
                if cls is Plan and key in Training.model_fields | Input.model_fields | Connectomes.model_fields:
                    raise ValueError(
                        f'"{key}" belongs under `{"training" if key in Training.model_fields else "input"}`.'
                    )
                raise ValueError(f'unknown key "{key}". {suggest(str(key), cls.model_fields)}')
        return given


class Input(_Section):
    """Which scans to use, and the grid that they are resampled to."""

    modality: Annotated[
        tuple[Contrast, ...], BeforeValidator(_as_list, json_schema_input_type=Contrast | tuple[Contrast, ...])
    ] = Field(min_length=1, max_length=3)
    """One contrast, or a list of them, which become the network's channels."""
    preprocess: Literal["mni", "none"] = "mni"
    """`mni` extracts the brain, removes the bias field, and registers it to MNI152. `none` takes scans as they are."""
    voxel_mm: float = Field(default=STANDARD.voxel_mm, ge=0.5, le=12)
    """The voxel size. If only `shape` is given, it is set so that the longest side spans 182 mm."""
    shape: tuple[Side, Side, Side] = STANDARD.shape
    """Voxels from left to right, back to front and bottom to top. If only `voxel_mm` is given, each spans 182 mm."""

    @model_validator(mode="wrap")
    @classmethod
    def _keep_the_brain_in_view(cls, given: Any, validate: Any) -> Any:
        typed = validate(given)
        known = typed.model_dump(include=typed.model_fields_set)
        return validate(known | Grid.of(known.get("voxel_mm"), known.get("shape"))._asdict())

    _one_modality_alone = field_serializer("modality")(_alone)

    @property
    def grid(self) -> Grid:
        return Grid(self.voxel_mm, self.shape)


class Connectomes(_Section):
    """Which connectomes to use, and the atlas that they are brought to."""

    modality: Literal["connectome"]
    atlas: str = Field(pattern=f"^{ATLAS_NAME}$")
    """The model's atlas, as in the files' names."""
    maps: Annotated[tuple[FileName, ...], BeforeValidator(_as_list)] = Field(default=(), max_length=32)
    """A map to it from each other atlas that a site has."""
    kind: Literal["functional", "structural"] = "functional"
    features: Literal["log", "correlation"] = "log"
    """`log` takes the edges of a functional connectome's matrix logarithm. `correlation` takes them as they are."""


def _kind_of_input(given: Any) -> str:
    modality = given.get("modality") if isinstance(given, Mapping) else getattr(given, "modality", None)
    return "connectomes" if modality == "connectome" else "scans"


class Training(_Section):
    """How each site trains. The loss is a number's absolute error, or the cross-entropy of classes."""

    batch_size: int = Field(default=10, ge=2, le=1024)
    """The most scans in one step."""
    epochs: int = Field(default=1, ge=1, le=1000)
    """Passes over a site's training scans in each round."""
    steps: int | None = Field(default=None, ge=1, le=100_000)
    """Steps in each round, in place of `epochs`. For mlp, 5 unless either is given."""
    learning_rate: float = Field(default=1e-3, gt=0, le=1)
    """The schedule's peak."""
    schedule: Literal["cosine", "plateau", "constant"] = "cosine"
    """`cosine` warms up, then decays. `plateau` lowers the rate whenever the validation error stops falling."""
    plateau_rounds: int = Field(default=3, ge=1)
    plateau_factor: float = Field(default=0.5, gt=0, le=1)
    weight_decay: float = Field(default=0.01, ge=0, le=1)
    patience: int = Field(default=30, ge=1)
    """Stop after this many rounds with no better validation error."""
    augment: bool = True
    """Flip left and right, shift by up to 4 mm or one voxel, and vary the contrast."""
    shuffle: bool = True
    standardise_labels: bool = True
    keep_optimiser: bool = True
    """Carry AdamW's moments from round to round."""
    batch_statistics: Literal["measured", "running"] = "measured"
    """`measured` takes BatchNorm's statistics afresh after training. `running` sends its running averages."""
    resamples: int = Field(default=0, ge=0, le=20)
    """Train through this many 75/25 draws of the training and validation people, and average the snapshots."""
    averaged_share: float = Field(default=1, gt=0, le=1)
    """The share of the sites, drawn anew each round, whose models are averaged."""
    weighting: Literal["size", "equal"] = "size"
    """Whether a site counts by its number of training scans."""
    head: Literal["auto", "keep", "new"] = "auto"
    """What becomes of the last layer of `init`. `auto` keeps it only if it predicts the same labels."""
    precision: Literal["auto", "float32"] = "auto"
    """`auto` uses mixed precision where the hardware has it."""

    def scans_a_round(self, scans: int) -> int:
        """About how many pass through the network, at a site with this many training scans."""
        return (self.steps * min(scans, self.batch_size) if self.steps else self.epochs * scans) * (self.resamples or 1)


_MLP: dict[str, Any] = {"steps": 5, "batch_size": 32}
PROTOCOLS: dict[str, dict[str, Any]] = {
    "flightcase": {
        "schedule": "plateau",
        "weight_decay": 0,
        "patience": 20,
        "augment": False,
        "shuffle": False,
        "standardise_labels": False,
        "keep_optimiser": False,
        "batch_statistics": "running",
        "resamples": 5,
        "averaged_share": 0.667,
        "head": "keep",
    }
}


class Range(_Section):
    """Both ends are included."""

    min: float | None = None
    max: float | None = None

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("`min` is above `max`.")
        return self


Condition = Annotated[
    Annotated[Range, Tag("range")] | Annotated[Texts, Field(min_length=1), Tag("values")],
    Discriminator(lambda given: "range" if isinstance(given, Mapping | Range) else "values"),
]


class Label(NamedTuple):
    name: str
    classes: tuple[tuple[str, ...], ...] = ()  # each with its spellings, the first of which names it

    @property
    def outputs(self) -> int:
        return len(self.classes) or 1

    @property
    def class_names(self) -> list[str]:
        return [spellings[0] for spellings in self.classes]


DEMOGRAPHICS = Label("age"), Label("sex", (("female",), ("male",)))


class Plan(_Section):
    """A NeuroFed plan."""

    format: Literal[1] = 1
    """The version of the plan's format."""
    name: Text
    input: Annotated[
        Annotated[Input, Tag("scans")] | Annotated[Connectomes, Tag("connectomes")], Discriminator(_kind_of_input)
    ]
    label: Texts = Field(min_length=1, max_length=200)
    """The column to predict, or a list of them. Every site must offer each."""
    classes: dict[Text, Annotated[Texts, Field(min_length=2, max_length=MAX_CLASSES)]] = {}
    """The classes of each label that is not a number. `control|HC|0` is one class with three spellings."""
    model: Annotated[Text, AfterValidator(model_name)]
    rounds: int = Field(default=100, ge=1, le=10_000)
    """The most rounds to train. For ridge, 5 unless given."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Sets the first weights, the order of scans and the augmentation. It never changes the split."""
    strategy: Literal["fedavg"] = "fedavg"
    sites: Annotated[Texts, Field(min_length=1, max_length=1000)] | None = None
    """The sites that take part. By default, all that have joined when the run is submitted."""
    test_sites: Texts = ()
    """Sites that never train. All their people are test people."""
    where: dict[Text, Condition] = {}
    """Only the people whose column has this value, one of these values, or a value within {min, max}."""
    init: FileName | None = None
    """Start from a run's folder, a run's id, or a file of weights."""
    transfer: Literal["shallow", "deep"] | None = None
    """With `init`: train only the last layer, or everything, which is the default."""
    compare: Annotated[tuple[Comparison, ...], BeforeValidator(_as_list)] = ()
    """Other models to train and test on the same splits."""
    protocol: Literal["neurofed", "flightcase"] = "neurofed"
    """Sets the defaults under `training`."""
    training: Training = Training()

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
        if isinstance(given.get("classes"), list | tuple) and len(labels := _as_list(given.get("label", ()))) == 1:
            given["classes"] = {labels[0]: given["classes"]}
        if isinstance(training := given.get("training", {}), Mapping):
            for_model = _MLP if str(given.get("model")).casefold() == "mlp" else {}
            defaults = for_model | PROTOCOLS.get(str(given.get("protocol")), {})
            given["training"] = defaults | ({"steps": None} if "epochs" in training else {}) | dict(training)
        return given

    _one_label_alone = field_serializer("label")(_alone)

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        names = {name.casefold() for name in self.label}
        spellings = [[text.casefold() for texts in label.classes for text in texts] for label in self.labels]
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
                "demographics" in self.compare and not self.demographics
            ),
        }
        for problem, found in problems.items():
            if found:
                raise ValueError(problem)
        return self

    @property
    def labels(self) -> list[Label]:
        return [
            Label(name, tuple(tuple(map(str.strip, text.split("|"))) for text in self.classes.get(name, ())))
            for name in self.label
        ]

    @property
    def demographics(self) -> list[Label]:
        """Age and sex, unless they are being predicted."""
        return [column for column in DEMOGRAPHICS if column.name not in map(str.casefold, self.label)]

    @property
    def columns(self) -> list[str]:
        """Those that every site must offer."""
        compared = [column.name for column in self.demographics if "demographics" in self.compare]
        return list(dict.fromkeys([*self.label, *self.where, *compared]))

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
    where = ".".join(str(part) for part in problem["loc"] if part not in (0, "scans", "connectomes", "range", "values"))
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
    return f"{where}: {what}" if where else what


def parse_plan(content: Mapping[str, Any] | str, source: str = "The plan") -> Plan:
    """Validate a mapping, or the JSON that travels between parties."""
    try:
        return Plan.model_validate_json(content) if isinstance(content, str) else Plan.model_validate(content)
    except ValidationError as error:
        problems = "".join(f"\n  {_describe(problem)}" for problem in error.errors()[:10])
        raise NeuroFedError(f"{source} is not valid:{problems}") from None


def parse_input(content: Mapping[str, Any]) -> Input:
    try:
        return Input.model_validate(content)
    except ValidationError as error:
        raise NeuroFedError(_describe(error.errors()[0])) from None


def load_plan(path: Path) -> Plan:
    """Read a plan from a YAML file. The files that it names are found from its own folder."""

    def found(name: str) -> str:
        beside = path.parent / Path(name).expanduser()
        return str(beside.absolute()) if beside.exists() or beside.suffix else name  # which may be a run's id

    return parse_plan(read_yaml(path), str(path)).with_files(found)
