"""The plan: what a researcher asks the federation to train."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from neurofed_common.errors import NeuroFedError
from neurofed_common.text import read_yaml, suggest

FIELD_OF_VIEW_MM = 182  # the default grid's 130 voxels of 1.4 mm, which hold an adult brain
MIN_SIDE = {"densenet121": 32, "sfcn": 16}  # each network halves its input this far

Text = Annotated[str, Field(min_length=1, max_length=100, pattern=r"^[^\x00-\x1f\x7f-\x9f]*$")]
Side = Annotated[int, Field(ge=16, le=320)]


class _Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, str_strip_whitespace=True, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, Mapping) else ():
            if key not in cls.model_fields:
                if cls is Plan and key in Training.model_fields | Input.model_fields:
                    raise ValueError(f'"{key}" belongs under `{"input" if key in Input.model_fields else "training"}`.')
                raise ValueError(f'unknown key "{key}". {suggest(str(key), cls.model_fields)}')
        return given


class Input(_Section):
    """Which scans to use, and the grid that they are resampled to."""

    modality: Literal["T1w"]
    voxel_mm: float = Field(default=1.4, ge=0.5, le=12)
    """The voxel size. If only `shape` is given, it is set so that the longest side spans 182 mm."""
    shape: tuple[Side, Side, Side] = (130, 130, 130)
    """Voxels from left to right, back to front and bottom to top. If only `voxel_mm` is given, each spans 182 mm."""

    @model_validator(mode="wrap")
    @classmethod
    def _keep_the_brain_in_view(cls, given: Any, validate: Any) -> Any:
        grid = validate(given)
        if grid.model_fields_set >= {"voxel_mm", "shape"}:
            return grid
        if "shape" in grid.model_fields_set:
            return validate(grid.model_dump() | {"voxel_mm": round(FIELD_OF_VIEW_MM / max(grid.shape), 3)})
        return validate(grid.model_dump() | {"shape": (math.ceil(round(FIELD_OF_VIEW_MM / grid.voxel_mm, 6)),) * 3})


class Training(_Section):
    """How each site trains: AdamW on the absolute error of the standardised label."""

    batch_size: int = Field(default=10, ge=2, le=1024)
    """The most scans in one step."""
    epochs: int = Field(default=1, ge=1, le=1000)
    """Passes over a site's training scans in each round."""
    learning_rate: float = Field(default=1e-3, gt=0, le=1)
    """The schedule's peak."""
    schedule: Literal["cosine", "plateau", "constant"] = "cosine"
    """`cosine` warms up, then decays. `plateau` halves the rate after 3 rounds with no better validation error."""
    weight_decay: float = Field(default=0.01, ge=0, le=1)
    patience: int = Field(default=30, ge=1)
    """Stop after this many rounds with no better validation error."""
    augment: bool = True
    """Flip left and right, shift by up to 4 mm or one voxel, and vary the contrast."""
    precision: Literal["auto", "float32"] = "auto"
    """`auto` uses mixed precision where the hardware has it."""


class Plan(_Section):
    """A NeuroFed plan."""

    format: Literal[1] = 1
    """The version of the plan's format."""
    name: Text
    input: Input
    label: Text
    """The column to predict. Every site must offer it."""
    model: Literal["densenet121", "sfcn"]
    rounds: int = Field(default=100, ge=1, le=10_000)
    """The most rounds to train."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Sets the first weights, the order of scans and the augmentation. It never changes the split."""
    strategy: Literal["fedavg"] = "fedavg"
    sites: tuple[Text, ...] | None = Field(default=None, min_length=1, max_length=1000)
    """The sites that take part. By default, all that have joined when the run is submitted."""
    training: Training = Training()

    @field_validator("format", mode="before")
    @classmethod
    def _format_as_typed(cls, given: Any) -> Any:
        return 1 if given == "1" else given

    @model_validator(mode="after")
    def _check_grid(self) -> Self:
        if min(self.input.shape) < MIN_SIDE[self.model]:
            raise ValueError(
                f"{self.model} needs at least {MIN_SIDE[self.model]} voxels a side, but `input.shape` is "
                f"{list(self.input.shape)}. Use a finer grid."
            )
        return self


def _describe(problem: Mapping[str, Any]) -> str:
    where = ".".join(str(part) for part in problem["loc"])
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


def load_plan(path: Path) -> Plan:
    """Read a plan from a YAML file."""
    return parse_plan(read_yaml(path), str(path))
