"""The sections of a plan, and the kinds of value in it."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    field_serializer,
    model_validator,
)

from neurofed_common.durations import seconds
from neurofed_common.grid import STANDARD, Grid
from neurofed_common.regions import ATLAS_NAME
from neurofed_common.text import suggest

MAX_CLASSES = 50


def as_list(given: Any) -> Any:
    """One value stands for a list of one."""
    return given if isinstance(given, list | tuple | Mapping) else [given]


def alone(values: tuple[str, ...]) -> str | tuple[str, ...]:
    return values[0] if len(values) == 1 else values


Text = Annotated[str, Field(min_length=1, max_length=100, pattern=r"^[^\x00-\x1f\x7f-\x9f]*$")]
Texts = Annotated[tuple[Text, ...], BeforeValidator(as_list, json_schema_input_type=Text | tuple[Text, ...])]
FileName = Annotated[str, Field(min_length=1, max_length=4096)]
Comparison = Literal["pooled", "single", "demographics", "fine-tuned"]
Contrast = Literal["T1w", "T2w", "FLAIR"]
CONTRASTS = get_args(Contrast)
Duration = Annotated[float, Field(gt=0), BeforeValidator(seconds, json_schema_input_type=float | str)]
Side = Annotated[int, Field(ge=16, le=320)]


class Section(BaseModel):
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
                if (
                    "training" in cls.model_fields
                    and key in Training.model_fields | Input.model_fields | Connectomes.model_fields
                ):
                    raise ValueError(
                        f'"{key}" belongs under `{"training" if key in Training.model_fields else "input"}`.'
                    )
                raise ValueError(f'unknown key "{key}". {suggest(str(key), cls.model_fields)}')
            if cls.model_fields[key].annotation in (int, int | None) and re.fullmatch(r"\d+\.000", str(given[key])):
                raise ValueError(f"`{key}: {given[key]}` could mean two numbers. Write it with digits alone.")
        return given


class Input(Section):
    """Which scans to use, and the grid that they are resampled to."""

    modality: Annotated[
        tuple[Contrast, ...], BeforeValidator(as_list, json_schema_input_type=Contrast | tuple[Contrast, ...])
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

    _one_modality_alone = field_serializer("modality")(alone)

    @property
    def grid(self) -> Grid:
        return Grid(self.voxel_mm, self.shape)


class Connectomes(Section):
    """Which connectomes to use, and the atlas that they are brought to."""

    modality: Literal["connectome"]
    atlas: str = Field(pattern=f"^{ATLAS_NAME}$")
    """The model's atlas, as in the files' names."""
    maps: Annotated[tuple[FileName, ...], BeforeValidator(as_list)] = Field(default=(), max_length=32)
    """A map to it from each other atlas that a site has."""
    kind: Literal["functional", "structural"] = "functional"
    features: Literal["log", "correlation"] = "log"
    """`log` takes the edges of a functional connectome's matrix logarithm. `correlation` takes them as they are."""


def kind_of_input(given: Any) -> str:
    modality = given.get("modality") if isinstance(given, Mapping) else getattr(given, "modality", None)
    return "connectomes" if modality == "connectome" else "scans"


class Training(Section):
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
    batch_norm: Literal["shared", "local", "frozen"] = "shared"
    """With `local`, each site has its own BatchNorm layers (FedBN). `frozen` fixes their statistics (FixBN)."""
    freeze_after: float = Field(default=0.5, ge=0, lt=1)
    """With `batch_norm: frozen`, the share of the rounds that go by first."""
    centre_labels: Literal["federation", "site"] = "federation"
    """With `batch_norm: local`, `site` has the model predict the difference from each site's own mean."""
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


MLP_DEFAULTS: dict[str, Any] = {"steps": 5, "batch_size": 32}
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


class Privacy(Section):
    """Protections beyond those that every run has."""

    secure_aggregation: bool = False
    """The coordinator sees only sums over all the sites, of which there must be three or more."""
    epsilon: float | None = Field(default=None, ge=0.1, le=100)
    """Train with differential privacy by person, and spend this much over all the rounds."""
    delta: float = Field(default=1e-5, ge=1e-12, le=1e-3)
    clip: float = Field(default=1, ge=1e-3, le=1e3)
    """With `epsilon`, the longest gradient that one person adds to a step."""


Spellings = Annotated[Texts, Field(min_length=2, max_length=MAX_CLASSES)]


class Harmonisation(Section):
    """Takes each site's own shift and scale out of every feature."""

    method: Literal["combat"] = "combat"
    keep: Annotated[Texts, Field(max_length=200)] | None = None
    """The columns whose effects are not the sites'. By default, the labels. Every site must offer each."""
    classes: dict[Text, Spellings] = Field(default={})
    """The classes of each kept column that is not a number, a label or `sex`."""


class Range(Section):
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

    @classmethod
    def of(cls, name: str, classes: Mapping[str, tuple[str, ...]]) -> Self:
        return cls(name, tuple(tuple(map(str.strip, text.split("|"))) for text in classes.get(name, ())))


DEMOGRAPHICS = Label("age"), Label("sex", (("female",), ("male",)))
