"""What a reader made of each scan. One bad scan never stops a site, and none is dropped without a reason."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from neurofed_node.datasets.bids import Scan

log = logging.getLogger(__name__)

Value = TypeVar("Value")


@dataclass(frozen=True)
class Excluded:
    subject: str
    session: str | None
    reason: str


@dataclass
class Findings(Generic[Value]):
    values: dict[Scan, Value] = field(default_factory=dict)
    skipped: dict[Scan, str] = field(default_factory=dict)  # each completes "Skipped sub-01: ..."
    notes: dict[Scan, str] = field(default_factory=dict)  # how a value was interpreted

    def note(self, scan: Scan, note: str | None) -> None:
        if note:
            self.notes[scan] = f"{self.notes[scan]}; {note}" if scan in self.notes else note

    def after(self, earlier: "Findings[Any]") -> "Findings[Value]":
        """These findings, on scans that an earlier reader passed on, with what that one said."""
        joined = Findings(self.values, earlier.skipped | self.skipped)
        for scan in self.values:
            joined.note(scan, earlier.notes.get(scan))
            joined.note(scan, self.notes.get(scan))
        return joined

    @property
    def excluded(self) -> list[Excluded]:
        return [Excluded(*scan, self.skipped[scan]) for scan in sorted(self.skipped, key=str)]

    def apart_from(self, expected: Collection[Scan]) -> "Findings[Value]":
        """Without those whom the plan itself leaves out."""
        return Findings(
            self.values, {scan: why for scan, why in self.skipped.items() if scan not in expected}, self.notes
        )

    @property
    def mostly_skipped(self) -> str | None:
        """A warning, if one is due."""
        if len(self.skipped) <= len(self.values):
            return None
        return f"Most scans were skipped: only {len(self.values)} of {len(self.values) + len(self.skipped)} are usable."

    def log(self) -> None:
        for verb, reasons in (("Skipped", self.skipped), ("Kept", self.notes)):
            for scan in sorted(reasons, key=str):
                log.warning("%s %s: %s.", verb, scan, reasons[scan])
        if self.mostly_skipped:
            log.error("%s", self.mostly_skipped)
