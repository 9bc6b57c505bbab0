"""Whom earlier runs' figures have covered. Two means over groups that differ by one person give that person's value."""

import json
import secrets
from collections.abc import Iterator
from pathlib import Path

from blake3 import blake3
from pydantic import BaseModel, Field

from neurofed_common.errors import require_format
from neurofed_common.files import write_private
from neurofed_common.plan import Plan
from neurofed_node.datasets.cohort import Cohort

FORMAT = 2
_LOOKALIKE = "Its conditions differ from an earlier run's, yet pick nearly the same people. That can show a value."


class _Record(BaseModel):
    format: int = FORMAT
    salt: str = Field(default_factory=lambda: secrets.token_hex(16))
    people: list[str] = []  # salted digests, so that the ledger names nobody who has withdrawn
    groups: dict[str, set[str]] = {}  # for each column, in hex, with a bit for each of `people`
    cohorts: dict[str, set[str]] = {}  # likewise, for each plan's conditions


def _groups(cohort: Cohort, plan: Plan, min_subjects: int) -> Iterator[tuple[str, set[str]]]:
    """Each column with each group of people that a figure of it covers: a part, or all the parts that are released."""
    rows = [(example.part, example.person, example.labels + example.demographics) for example in cohort.examples]
    by_part = plan.labels + plan.covariates + (plan.age_and_sex if "demographics" in plan.compare else [])
    for index, column in enumerate(plan.labels + plan.demographics):
        parts = [
            {person for part, person, values in rows if part == wanted and values[index] is not None}
            for wanted in ("train", "validation", "test")
        ]
        if released := [people for people in parts if len(people) >= min_subjects]:
            groups = [*(released if column in by_part else ()), set[str]().union(*released)]
            yield from ((column.name.casefold(), people) for people in groups)


class Ledger:
    """With one cohort, which is not entered yet."""

    def __init__(self, path: Path, cohort: Cohort, plan: Plan, min_subjects: int) -> None:
        self._path, self._min_subjects = path, min_subjects
        self._record = record = _Record.model_validate_json(path.read_bytes()) if path.exists() else _Record()
        require_format(path, record.format, FORMAT)
        self._people = sorted({example.person for example in cohort.examples})
        marks = {person: blake3(f"{record.salt} {person}".encode()).hexdigest(8) for person in self._people}
        record.people += sorted(set(marks.values()).difference(record.people))
        places = {mark: place for place, mark in enumerate(record.people)}
        bits = {person: 1 << places[mark] for person, mark in marks.items()}
        groups = (
            (column, sum(map(bits.__getitem__, people))) for column, people in _groups(cohort, plan, min_subjects)
        )
        self._new = {(column, group) for column, group in groups if f"{group:x}" not in record.groups.get(column, ())}
        self._cohort = sum(bits.values())
        self._conditions = json.dumps(plan.model_dump(mode="json", include={"where"})["where"], sort_keys=True)
        self._is_new = f"{self._cohort:x}" not in record.cohorts.get(self._conditions, ())
        self.has_new_conditions = bool(plan.where) and self._is_new

    @property
    def digest(self) -> str:
        return blake3(" ".join(self._people).encode()).hexdigest(16)

    def _has_lookalike(self) -> bool:
        """That two ranges of age pick the very same people says that nobody lies between them."""
        others = (cohorts for conditions, cohorts in self._record.cohorts.items() if conditions != self._conditions)
        gaps = ((self._cohort ^ int(earlier, 16)).bit_count() for cohorts in others for earlier in cohorts)
        return self._is_new and any(gap < self._min_subjects for gap in gaps)

    def exposure(self) -> str | None:
        """Why this cohort needs the steward's approval, if it does."""
        gaps = (
            ((group ^ int(earlier, 16)).bit_count(), column)
            for column, group in self._new
            for earlier in self._record.groups.get(column, ())
        )
        people, column = min(gaps, default=(self._min_subjects, ""))
        if people >= self._min_subjects:
            return _LOOKALIKE if self._has_lookalike() else None
        return (
            f'Its figures for "{column}" would cover a group that differs from an earlier run\'s by {people} '
            f"{'person' if people == 1 else 'people'}. Subtracting the two could show their values."
        )

    def enter(self) -> None:
        for column, group in self._new:
            self._record.groups.setdefault(column, set()).add(f"{group:x}")
        self._record.cohorts.setdefault(self._conditions, set()).add(f"{self._cohort:x}")
        if self._new or self._is_new:
            write_private(self._path, self._record.model_dump_json().encode())
