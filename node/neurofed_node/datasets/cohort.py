"""The scans that a site uses in one run. They are fixed at its start, whatever happens to the dataset."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from neurofed_common.errors import require_format
from neurofed_common.files import write_private
from neurofed_common.preprocessing import Prepared
from neurofed_node.datasets.findings import Excluded, Findings
from neurofed_node.datasets.selection import Values
from neurofed_node.datasets.splits import Part

FORMAT = 2
STAGES = ("no_scan", "filtered", "no_label", "unusable_scan")


class Example(BaseModel, frozen=True):
    person: str
    session: str | None = None
    part: Part
    labels: Values
    demographics: Values = []
    tensor: Path = Path()  # in the file, from the node's state folder


def people_in(examples: Iterable[Example]) -> int:
    return len({example.person for example in examples})


def people_of(examples: Sequence[Example]) -> NDArray[np.int64]:
    """A number for each scan's person."""
    return np.unique([example.person for example in examples], return_inverse=True)[1]


def column_of(examples: Sequence[Example], index: int) -> NDArray[np.float64]:
    """One of the labels, or after them of the demographics, with NaN for a gap."""
    return np.array([(example.labels + example.demographics)[index] for example in examples], float)


def people_lost(stages: Sequence[Findings[Any]]) -> dict[str, int]:
    """How many people each stage left with no scan."""
    left = [{scan.person for scan in stage.values} for stage in stages]
    before = [left[0] | {scan.person for scan in stages[0].skipped}, *left]
    return {name: len(had - has) for name, had, has in zip(STAGES, before, left, strict=False)}


class Cohort(BaseModel, frozen=True):
    format: int = FORMAT
    synthetic: bool
    prepared: Prepared
    examples: list[Example]
    excluded: list[Excluded] = []
    lost: Mapping[str, int] = dict.fromkeys(STAGES, 0)

    def part(self, *parts: Part) -> list[Example]:
        return [example for example in self.examples if example.part in parts]

    def save(self, path: Path) -> None:
        write_private(path, self.model_dump_json().encode())

    @classmethod
    def load(cls, path: Path, state: Path) -> Self:
        cohort = cls.model_validate_json(path.read_bytes())
        require_format(path, cohort.format, FORMAT)
        examples = [example.model_copy(update={"tensor": state / example.tensor}) for example in cohort.examples]
        return cohort.model_copy(update={"examples": examples})
